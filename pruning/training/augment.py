"""Flips and shifts of images, where the dense model shows that they keep the meaning. They run on the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pruning.data.batch import Batch
from pruning.graph.network import Network
from pruning.tasks.base import Task

Augmentation = Callable[[Tensor, Tensor], Tensor]
"""From images, and from three random numbers in [0, 1) for each."""
_TOLERATED = 0.2


def flip(images: Tensor, draws: Tensor) -> Tensor:
    return torch.where(draws[:, 0, None, None, None] < 0.5, images.flip(-1), images)


def shift(images: Tensor, draws: Tensor) -> Tensor:
    height, width = images.shape[-2:]
    reach = min(height, width) // 8
    windows = F.pad(images, [reach] * 4, mode="reflect").unfold(2, height, 1).unfold(3, width, 1)
    top, left = (draws[:, 1:] * (2 * reach + 1)).long().unbind(1)
    return windows[torch.arange(len(images), device=images.device), :, top, left]


AUGMENTATIONS: dict[str, Augmentation] = {"flip": flip, "shift": shift}


def draw(rows: int, seed: int) -> Tensor:
    return torch.rand(rows, 3, generator=torch.Generator().manual_seed(seed))


def augment(batch: Batch, images: Sequence[int], names: Sequence[str], draws: Tensor) -> Batch:
    inputs = list(batch.inputs)
    for name in names:
        inputs[images[0]] = AUGMENTATIONS[name](inputs[images[0]], draws)
    return replace(batch, inputs=tuple(inputs))


@torch.no_grad()
def harmless_augmentations(dense: Network, task: Task, batch: Batch, images: Sequence[int]) -> list[str]:
    """Those that move the outputs far less than swapping one sample for another does. A mirrored digit is no digit."""
    if len(images) != 1 or not batch.inputs[images[0]].is_floating_point():
        return []
    outputs, draws = dense(*batch.inputs), draw(len(batch.inputs[images[0]]), 0).to(dense.device)
    unrelated = task.whole_divergence(
        [output.roll(1, 0) if output.ndim else output for output in outputs], outputs, batch
    )

    def moves(name: str) -> Tensor:
        return task.whole_divergence(dense(*augment(batch, images, [name], draws).inputs), outputs, batch)

    return [name for name in AUGMENTATIONS if moves(name) < _TOLERATED * unrelated]
