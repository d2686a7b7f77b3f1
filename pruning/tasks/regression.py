"""Real values for each sample, scored by the root mean squared error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.tasks.base import WORST, Evidence, Items, SummedTask, near_chance
from pruning.tasks.registry import task


@task(rank=50)
@dataclass(frozen=True)
class Regression(SummedTask):
    name = "regression"
    metric_name = "RMSE"
    higher_is_better = False
    needs = "labels that are numbers, in the shape of the model's output"

    output: int
    variance: float
    """The labels' variance, so that the divergence does not depend on their unit."""

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        wanted = _squeezed(evidence.prediction.shape)
        for labels in evidence.labels.values():
            if (
                labels.kind not in ("values", "masks")
                or labels.names is not None
                or _squeezed(labels.first().shape) != wanted
            ):
                return None
        if not evidence.labels:
            return None
        variance = float(evidence.labels["validation"].first().var(0, dtype=np.float64).mean())
        return cls(evidence.output, variance or 1.0)

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor:
        return torch.from_numpy(labels).float()

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        return (outputs[self.output].float() - dense_outputs[self.output].float()).square().mean() / self.variance

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        assert batch.target is not None
        labels = batch.target.reshape(len(batch.target), -1).cpu().double()
        errors = outputs[self.output].detach().reshape(labels.shape).cpu().double() - labels
        squared = errors.square().mean(1).nan_to_num(WORST**2, WORST**2)
        return torch.stack([squared, torch.ones_like(squared), labels.mean(1), labels.square().mean(1)], 1).tolist()

    def score(self, totals: np.ndarray) -> np.ndarray:
        return np.sqrt(totals[..., 0] / totals[..., 1])

    def check_dense(self, dense_items: Items) -> None:
        error, _, mean, square = np.mean(dense_items, 0)
        if 0 < (spread := square - mean**2) <= error:
            score = f"an RMSE of {error**0.5:.3g}, no better than always answering the mean ({spread**0.5:.3g})"
            raise near_chance(score, "Probably the labels or the inputs are scaled otherwise than in training.")


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape[1:] if size != 1]
