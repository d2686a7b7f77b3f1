"""A few rows of data, ready for the model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    inputs: tuple[Tensor, ...]
    """In the order of the model's signature."""
    target: Tensor | None = None
    """The labels in the form that the task scores."""
    mask: Tensor | None = None
    """[rows, tokens]: true for a real token, false for padding, which may be on either side."""
    extents: Tensor | None = None
    """[rows, 2]: each image's height and width without the padding that the batch added."""
    answers: Tensor | None = None
    """[rows, tokens], for conversations: true where the next token belongs to an answer."""

    @property
    def scored(self) -> Tensor | None:
        """[rows, tokens]: the positions whose outputs count."""
        return self.mask if self.answers is None else self.answers

    def tensors(self) -> list[Tensor]:
        return [x for x in (*self.inputs, self.target, self.mask, self.extents, self.answers) if x is not None]

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        others = (self.target, self.mask, self.extents, self.answers)
        return Batch(tuple(map(change, self.inputs)), *(None if x is None else change(x) for x in others))

    def to(self, device: torch.device | str) -> Batch:
        return self.map(lambda tensor: tensor.to(device))
