"""A few rows of data, ready for the model."""

from __future__ import annotations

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
    """[rows, tokens]: true for a real token, false for padding."""
    extents: Tensor | None = None
    """[rows, 2]: each image's height and width without the padding that the batch added."""

    def to(self, device: torch.device | str) -> Batch:
        others = (None if tensor is None else tensor.to(device) for tensor in (self.target, self.mask, self.extents))
        return Batch(tuple(tensor.to(device) for tensor in self.inputs), *others)
