"""Inputs at a second size, to find out whether an axis that is called dynamic really is."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

Place = tuple[int, int]
"""A tensor's position among the inputs, and one of its axes."""


def distinct_axes(tensors: Sequence[Tensor], dynamic: Collection[Place]) -> list[Place]:
    """One for each set that moves together, as the lengths of token ids and their mask do."""
    return list({(axis, tensors[at].shape[axis]): (at, axis) for at, axis in sorted(dynamic, reverse=True)}.values())


def at_other_sizes(
    tensors: Sequence[Tensor], dynamic: Collection[Place], place: Place, *, smaller_first: bool = False
) -> Iterator[list[Tensor]]:
    """Inputs to try until the model accepts one. Doubling and halving come first, since they keep a size divisible."""
    size = tensors[place[0]].shape[place[1]]
    equal = [(at, axis) for at, axis in dynamic if tensors[at].shape[axis] == size]
    aligned = [(at, axis) for at, axis in equal if axis == place[1]]
    sizes = (size // 2, 2 * size) if smaller_first else (2 * size, size // 2)
    # A model may need its images square, or a mask with two axes of the sequence's length.
    for moved in [aligned] if aligned == equal else [aligned, equal]:
        for other in dict.fromkeys(other for other in (*sizes, size + 1, size - 1) if other > 1):
            inputs = [tensor.clone() for tensor in tensors]
            for at, axis in moved:
                inputs[at] = resized(inputs[at], axis, other)
            yield inputs


def resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Cut short or repeated, so that it holds only values that the model accepts."""
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
