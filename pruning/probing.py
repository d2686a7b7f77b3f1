"""Measuring, on a few rows, how far one change moves the dense model's outputs."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from pruning.data.batch import Batch
from pruning.ranking.grams import Gram, measure_grams
from pruning.repair.calibration import Calibration
from pruning.scoring import Model, Scorer

_FLOOR = 1e-9


class Prober:
    def __init__(self, calibration: Calibration, scorer_for: Callable[[int], Scorer], rows: int) -> None:
        self.calibration, self._scorer_for = calibration, scorer_for
        self._use(rows)

    @cached_property
    def grams(self) -> dict[str, Gram]:
        return measure_grams(self.calibration)

    def with_more_rows(self, times: int) -> Self:
        larger = copy.copy(self)
        larger._use(times * self._rows)
        return larger

    def inputs(self) -> list[list[Tensor]]:
        """Copies, since a graph may write to its inputs."""
        return [[tensor.clone() for tensor in batch.inputs] for batch in self._batches]

    def divergence(self, outputs: list[list[Tensor]]) -> float:
        """Of a model's outputs for each batch of `inputs`."""
        pairs = enumerate(zip(outputs, self._batches, strict=True))
        return max(float(np.mean([self._scorer.divergence(got, at, batch) for at, (got, batch) in pairs])), _FLOOR)

    def divergence_of(self, model: Model) -> float:
        return self.divergence([model(*inputs) for inputs in self.inputs()])

    def _use(self, rows: int) -> None:
        self._rows, self._scorer = rows, self._scorer_for(rows)
        self.task = self._scorer.task
        self._batches: list[Batch] = list(self._scorer.batches())
