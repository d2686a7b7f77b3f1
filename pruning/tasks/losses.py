"""Divergences from the dense model that several tasks share."""

from functools import lru_cache

import torch
from torch import Tensor

WORST = 1e12
"""The error recorded for a candidate whose outputs are not finite, because JSON has no infinity."""


def finite_logits(logits: Tensor) -> Tensor:
    """A model rules out a class with -inf. This value is as unlikely, but can be subtracted from itself."""
    return logits.float().clamp_min(-1e4)


def softened_kl(logits: Tensor, dense_logits: Tensor, temperature: float, axis: int = -1) -> Tensor:
    """KL(dense, pruned) along `axis`, scaled so that its gradient does not depend on the temperature (Hinton 2015)."""
    if logits.shape[axis] == 1:
        logits, dense_logits = (torch.cat([torch.zeros_like(x), x], axis) for x in (logits, dense_logits))
    ours, dense = ((finite_logits(x) / temperature).log_softmax(axis) for x in (logits, dense_logits))
    return (dense.exp() * (dense - ours)).sum(axis) * temperature**2


def are_probabilities(scores: Tensor, axis: int = -1) -> bool:
    scores = scores.float()
    summed = scores.shape[axis] == 1 or bool(((scores.sum(axis) - 1).abs() < 1e-2).all())
    return summed and bool(((scores >= 0) & (scores <= 1)).all())


def as_logits(scores: Tensor, probabilities: bool, axis: int = -1) -> Tensor:
    if not probabilities:
        return scores
    return scores.float().logit(1e-6) if scores.shape[axis] == 1 else (scores.float() + 1e-12).log()


def real_tokens(values: Tensor, mask: Tensor | None) -> Tensor:
    """Drop the padded positions, if `values` has a row for each token."""
    return values[mask] if mask is not None and values.shape[:2] == mask.shape and values.ndim > 2 else values


def token_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """Without the padded positions, if `values` has a value or a row for each token. It never waits for the device."""
    if mask is None or values.shape[:2] != mask.shape:
        return values.mean()
    each = values.reshape(*mask.shape, -1).mean(-1)
    return each.where(mask, 0).sum() / mask.sum().clamp_min(1)


@lru_cache(maxsize=16)
def indices_on(device: torch.device, indices: tuple[int, ...]) -> Tensor:
    """Indexing by a list would copy it to the device in every step, and wait for that."""
    with torch.inference_mode(False):
        return torch.tensor(indices, device=device)


@lru_cache(maxsize=16)
def constants_on(device: torch.device, values: tuple[float, ...]) -> Tensor:
    """As `indices_on`, for real numbers."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)
