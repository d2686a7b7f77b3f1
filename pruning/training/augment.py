"""Flips and shifts of images, where the dense model shows that they keep the meaning."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pruning.data.batch import Batch
from pruning.graph.network import Network
from pruning.tasks.base import Task

Change = Callable[[Tensor, torch.Generator], Tensor]
_TOLERATED = 0.2


def flip(images: Tensor, generator: torch.Generator) -> Tensor:
    chosen = torch.rand(len(images), 1, 1, 1, generator=generator).to(images.device, non_blocking=True) < 0.5
    return torch.where(chosen, images.flip(-1), images)


def shift(images: Tensor, generator: torch.Generator) -> Tensor:
    height, width = images.shape[-2:]
    reach = min(height, width) // 8
    padded = F.pad(images, [reach] * 4, mode="reflect")
    corners = torch.randint(2 * reach + 1, (len(images), 2), generator=generator).tolist()
    return torch.stack([image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)])


CHANGES: dict[str, Change] = {"flip": flip, "shift": shift}


def augment(batch: Batch, images: Sequence[int], changes: Sequence[Change], generator: torch.Generator) -> Batch:
    inputs = list(batch.inputs)
    for change in changes:
        inputs[images[0]] = change(inputs[images[0]], generator)
    return replace(batch, inputs=tuple(inputs))


@torch.no_grad()
def harmless_changes(dense: Network, task: Task, batch: Batch, images: Sequence[int]) -> list[str]:
    """Those that move the outputs far less than swapping one sample for another does. A mirrored digit is no digit."""
    if len(images) != 1 or not batch.inputs[images[0]].is_floating_point():
        return []
    outputs, generator = dense(*batch.inputs), torch.Generator().manual_seed(0)
    unrelated = task.whole_divergence(
        [output.roll(1, 0) if output.ndim else output for output in outputs], outputs, batch
    )

    def moves(change: Change) -> Tensor:
        return task.whole_divergence(dense(*augment(batch, images, [change], generator).inputs), outputs, batch)

    return [name for name, change in CHANGES.items() if moves(change) < _TOLERATED * unrelated]
