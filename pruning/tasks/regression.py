"""Real values for each sample, scored by the root mean squared error."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.tasks.base import WORST, Evidence, Items, SummedTask, near_chance
from pruning.tasks.measure_choice import UNLIKE_SCALES, numbers_of
from pruning.tasks.measures import CHANGED_SHARE, ChangedAnswer, Numbers
from pruning.tasks.parts import Tally
from pruning.tasks.registry import task

_SUMS = 4
"""Of each column: the squared error, a count, the label and its square. An item goes on with the predictions."""


@task(rank=50)
@dataclass(frozen=True)
class Regression(SummedTask):
    name = "regression"
    metric_name = "RMSE"
    higher_is_better = False
    needs = "labels that are numbers, in the shape of the model's output"

    numbers: dict[str, Any]
    """The fields of the output's `Numbers`."""
    is_normalised: bool = False
    """Whether the columns are in unlike units, so that each one's error is taken in its labels' standard deviations."""

    def __post_init__(self) -> None:
        vars(self).update(metric_name="normalised RMSE" if self.is_normalised else "RMSE")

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
        numbers = numbers_of(evidence, evidence.output)
        return cls(numbers.model_dump(), max(numbers.scales) > UNLIKE_SCALES * min(numbers.scales))

    @cached_property
    def measure(self) -> Numbers:
        return Numbers(**self.numbers)

    @property
    def output(self) -> int:
        return self.measure.output

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor:
        return torch.from_numpy(labels).float()

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        return self.measure.divergence(outputs[self.output], dense_outputs[self.output], batch)

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        assert batch.target is not None
        predicted = outputs[self.output].detach().cpu().double()
        ours, labels = (self.measure.columns(x) for x in (predicted, batch.target.cpu().double().reshape_as(predicted)))
        squared = (ours - labels).square().mean(2).nan_to_num(WORST**2, WORST**2)
        sums = torch.stack([squared, torch.ones_like(squared), labels.mean(2), labels.square().mean(2)], 2)
        return list(torch.cat([sums.flatten(1), ours.mean(2)], 1).numpy())

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        return np.asarray(items, np.float64)[:, : _SUMS * len(self.measure.scales)]

    def score(self, totals: np.ndarray) -> np.ndarray:
        error, variance = _moments(totals)
        return np.sqrt((error / self._units(variance)).mean(-1))

    def other_metrics(self, items: Items, dense_items: Items) -> dict[str, float]:
        return {"RMSE": float(_rmse(self.statistics(items, dense_items).sum(0)))} if self.is_normalised else {}

    def row_tallies(self, items: Items, dense_items: Items) -> list[Tally]:
        """A group of rows is scored in the units of all rows."""
        (tally,) = super().row_tallies(items, dense_items)
        weights = np.ones((len(self.measure.scales), _SUMS))
        weights[:, 0] /= self._units(_moments(tally.dense.sum(0))[1])
        return [replace(tally, ours=tally.ours * weights.ravel(), dense=tally.dense * weights.ravel(), score=_rmse)]

    def tallies(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[Tally]:
        (rows,), columns = self.row_tallies(items, dense_items), len(self.measure.scales)
        sizes = np.square(np.asarray(dense_items)[:, -columns:] / self.measure.scales).mean(1)
        found = rows.by_magnitude(sizes, *self.measure.row_group_names())
        if columns > 1:
            ours, dense = (self.statistics(side, dense_items).reshape(-1, _SUMS) for side in (items, dense_items))
            names, part_of = self.measure.column_names(), np.tile(range(columns), len(items))
            found.append(Tally("column", "RMSE", names, part_of, ours, dense, _rmse, _percent_more, is_error=True))
        return found

    def changes(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[ChangedAnswer]:
        """Each shows the column that changed most: its mean, if it has several values."""
        columns, ours, dense = len(self.measure.scales), np.asarray(items), np.asarray(dense_items)
        shift = np.square(ours[:, -columns:] - dense[:, -columns:])
        growth = np.abs(ours - dense)[:, : _SUMS * columns : _SUMS]
        errors, found = np.maximum(shift, growth * self._has_several_values(dense)) / np.square(self.measure.scales), []
        for row in np.flatnonzero(errors.max(1) > CHANGED_SHARE).tolist():
            column = int(errors[row].argmax())
            values = dense[row, column - columns], ours[row, column - columns], dense[row, _SUMS * column + 2]
            before, after, label = (f"{value:.6g}" for value in values)
            found.append(ChangedAnswer(row, before, after, label, self.measure.name_of(column)))
        return found

    def check_dense(self, dense_items: Items) -> None:
        errors, variances = _moments(self.statistics(dense_items, dense_items).sum(0))
        error, spread = ((values / self._units(variances)).mean() for values in (errors, variances))
        if 0 < spread <= error:
            score = f"an RMSE of {error**0.5:.3g}, no better than always answering the mean ({spread**0.5:.3g})"
            raise near_chance(score, "Probably the labels or the inputs are scaled otherwise than in training.")

    def _units(self, variances: np.ndarray) -> np.ndarray | float:
        """Labels that never vary give no unit, so the output's own scale stands in."""
        squares = np.square(self.measure.scales)
        return np.where(variances > 1e-6 * squares, variances, squares) if self.is_normalised else 1.0

    @staticmethod
    def _has_several_values(items: np.ndarray) -> bool:
        return not np.allclose(items[:, 2] ** 2, items[:, 3], atol=0)


def _moments(totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean squared error, and its labels' variance."""
    error, count, total, squares = np.moveaxis(totals.reshape(*totals.shape[:-1], -1, _SUMS), -1, 0)
    return error / count, squares / count - (total / count) ** 2


def _rmse(totals: np.ndarray) -> np.ndarray:
    return np.sqrt(_moments(totals)[0].clip(0).mean(-1))


def _percent_more(dense: np.ndarray, ours: np.ndarray) -> np.ndarray:
    return np.minimum(100 * (ours - dense) / np.maximum(dense, 1 / WORST), WORST)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape[1:] if size != 1]
