"""Checking that the shipped file computes on the user's device what it does here, where it was scored."""

import math

import numpy as np
import torch
from torch import Tensor

from pruning.runtimes.base import Artifact
from search.report import DeviceCheck
from search.steps.prepared_job import PreparedJob

_ROWS = 16
_TOLERANCE, _INT8_TOLERANCE = 0.01, 0.1
"""Two right int8 kernels round some values to opposite sides, and later layers spread that. An overflow is far more."""


def check_device(job: PreparedJob, shipped: Artifact, on_device: object, is_int8: bool) -> DeviceCheck:
    """On some test rows, in batches of the size that is timed."""
    size, test = len(job.stopwatch.inputs[0]), job.splits.test
    rows = np.resize(np.random.default_rng(0).permutation(len(test)), (math.ceil(_ROWS / size), size))
    batches = [job.for_any_vocabulary(test.batch(chunk).inputs) for chunk in rows]
    here = [shipped(*(tensor.clone() for tensor in inputs)) for inputs in batches]
    there = [job.stopwatch.timer.outputs(on_device, inputs) for inputs in batches]
    shapes = [[[output.shape for output in outputs] for outputs in side] for side in (here, there)]
    pairs = zip(zip(*here, strict=True), zip(*there, strict=True), strict=True)
    difference = max(_difference(*pair) for pair in pairs) if shapes[0] == shapes[1] else 1
    return DeviceCheck(
        rows=rows.size, difference=difference, agrees=difference <= (_INT8_TOLERANCE if is_int8 else _TOLERANCE)
    )


def _difference(here: tuple[Tensor, ...], there: tuple[Tensor, ...]) -> float:
    """Of one output: as a share of how much it varies between rows, or the share of integers that differ."""
    width = here[0].shape[-1] if len({part.shape[-1:] for part in here}) == 1 and here[0].ndim > 1 else 1
    ours, theirs = (torch.cat([part.reshape(-1, width).double() for part in side]) for side in (here, there))
    if not here[0].is_floating_point():
        return float((ours != theirs).double().mean())
    if not torch.equal(ours.isfinite(), theirs.isfinite()):
        return 1
    ours, theirs = ours.nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0)
    spread = (ours - ours.mean(0)).norm() + 1e-3 * ours.norm() + 1e-30
    return min(float((ours - theirs).norm() / spread), 1)
