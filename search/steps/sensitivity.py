"""Measuring how much each group and branch matters."""

import math
import time
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pruning.cutters.base import Curve, Dimension
from pruning.matmul import quick_matmul
from pruning.plan import Plan
from pruning.ranking.grams import Gram, measure_grams
from pruning.resources import yield_resources
from search.steps.prepared_job import PreparedJob

_PROBED_ERROR = 0.25
_NO_ERROR = 1e-7
_FLOOR = 1e-9


@dataclass(frozen=True)
class Sensitivity:
    curves: dict[str, Curve]
    scales: dict[str, float]
    """Divergence from the dense model per unit of a curve's error."""
    branches: dict[str, float]
    skipped: int
    """Probes that there was no time for."""

    def damage(self, dimension: Dimension, widths: list[int]) -> list[float]:
        return (self.scales[dimension.name] * self.curves[dimension.name](np.array(widths))).tolist()


@torch.no_grad()
@quick_matmul()
def measure_sensitivity(job: PreparedJob, deadline: float) -> Sensitivity:
    """A curve says how a group's error grows; one probe says what that error does to the model's outputs."""
    grams, dimensions, curves = measure_grams(job.calibration), job.cutter.dimensions, {}
    for dimension in dimensions:
        yield_resources()
        curves[dimension.name] = job.cutter.rank(dimension, grams)
    prober = _Prober(job, grams)
    scales: dict[str, float] = {}
    branches: dict[str, float] = {}
    # Shuffled, so that if time runs out the probes made are a fair sample of the rest.
    tasks = [*dimensions, *job.analysis.branches]
    for position in np.random.default_rng(job.spec.seed).permutation(len(tasks)):
        task = tasks[position]
        yield_resources()
        if time.monotonic() > deadline and (scales or not dimensions):
            break
        if isinstance(task, Dimension):
            scales[task.name] = prober.scale(task, curves[task.name])
        else:
            branches[task.name] = prober.drop(task.name)
    skipped = len(tasks) - len(scales) - len(branches)
    usual, worst = float(np.median([*scales.values()] or [1])), max(branches.values(), default=1e3)
    scales = {dimension.name: scales.get(dimension.name, usual) for dimension in dimensions}
    return Sensitivity(
        curves, scales, {entry.name: branches.get(entry.name, worst) for entry in job.analysis.branches}, skipped
    )


class _Prober:
    def __init__(self, job: PreparedJob, grams: Mapping[str, Gram]) -> None:
        self._job, self._grams = job, grams
        self._scorer = job.scorer_on(job.splits.validation, job.effort.probe)
        self._batches = list(self._scorer.batches())

    def scale(self, dimension: Dimension, curve: Curve) -> float:
        """Probe a deep cut. One that wrecks the model, or takes only dead units, would tell nothing."""
        live = bisect_left(range(dimension.width), True, key=lambda n: float(curve(np.array(n))) < _NO_ERROR)
        deepest = math.ceil(live * self._job.cutter.probed_share)
        widths = np.unique(np.linspace(min(deepest, live - 1), live - 1, 32).astype(int).clip(1))
        width = int(widths[min(int(np.searchsorted(-curve(widths), -_PROBED_ERROR)), len(widths) - 1)])
        outputs = self._job.cutter.probe(dimension, width, self._job.calibration, self._grams, self._inputs())
        return self._divergence(outputs) / max(float(curve(np.array(width))), 1e-12)

    def drop(self, branch: str) -> float:
        network = self._job.cutter.cut(Plan(dropped=[branch])).network
        yield_resources()
        return self._divergence([network(*inputs) for inputs in self._inputs()])

    def _inputs(self) -> list[list[Tensor]]:
        return [[tensor.clone() for tensor in batch.inputs] for batch in self._batches]

    def _divergence(self, outputs: list[list[Tensor]]) -> float:
        pairs = enumerate(zip(outputs, self._batches, strict=True))
        return max(float(np.mean([self._scorer.divergence(got, at, batch) for at, (got, batch) in pairs])), _FLOOR)
