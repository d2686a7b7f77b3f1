"""The widths that each group may take, and the timings that show which of them the runtime rewards."""

import math
import time
from collections.abc import Iterator

import numpy as np

from pruning.cutters.base import Cutter, Dimension
from pruning.plan import Plan
from pruning.resources import yield_resources
from pruning.skips import note_skip
from search.space import PrecisionOption, Timed
from search.steps.prepared_job import PreparedJob

_ALIGNMENTS, _INT8_ALIGNMENTS = (16, 8, 4, 1), (16, 8)
COMPILED_ALIGNMENT = 16
"""For a runtime that builds too slowly to be probed: the floats in the widest vector unit."""
_ROUND = 16
_OPTIONS = 24
_PROBED_SHARE = 0.55
_NEARLY_AS_GOOD = 0.85
_OUT_OF_TIME = "The budget left no time for some latency probes, so the widths may not be those that run fastest."


def width_options(cutter: Cutter, dimension: Dimension, alignment: int | None, is_binding: bool) -> list[int]:
    """A few dozen widths. A group too narrow for an alignment that was only measured may still be halved."""
    if dimension.allowed:
        step = cutter.step(dimension, alignment or 1) if is_binding else 1
        return [width for width in dimension.allowed if width % step == 0 or width == dimension.width]
    step = cutter.step(dimension, alignment or 1)
    if not is_binding and dimension.width <= step:
        step = max(1, step // 2)
    # Wide groups move in round numbers, which every kernel likes.
    coarse = step * 2 ** max(0, math.floor(math.log2(max(dimension.width / step, 1) / _OPTIONS)))
    if dimension.groups:
        # One step of a tie narrows every block, so a coarse one would go far past the goal.
        coarse = next((fine for fine in (coarse // 4, coarse // 2) if fine >= _ROUND and fine % step == 0), coarse)
    least = min(math.ceil(dimension.least / step) * step, dimension.width)
    narrow = [width for width in (coarse // 4, coarse // 2, 3 * coarse // 2) if width % step == 0]
    return sorted(
        {least, dimension.width}
        | {w for w in (*narrow, *range(coarse, dimension.width, coarse)) if least < w < dimension.width}
    )


def probe_latency(
    job: PreparedJob, option: PrecisionOption, scales: list[float], deadline: float
) -> tuple[int | None, list[Timed]]:
    """The finest alignment that turns saved MACs into saved time, and timings to start the cost model with."""
    cutter, costs, precision = job.cutter, job.cutter.costs, option.precision
    gains: dict[int, tuple[float, Timed]] = {}
    timings: list[Timed] = []
    dense, none = costs.dense

    def measure(widths: np.ndarray, dropped: np.ndarray, scale: float = 1) -> float:
        yield_resources()
        names = [branch.name for branch, drop in zip(job.analysis.branches, dropped, strict=True) if drop]
        named = {dimension.name: int(n) for dimension, n in zip(cutter.dimensions, widths, strict=True)}
        cut = cutter.cut(Plan(widths=named, dropped=names))
        source = job.source(job.rescaled(cut.network, scale), precision, for_timing=True)
        share = 1 / job.stopwatch.time_draft(source).speedup
        timings.append(
            Timed(widths=widths.tolist(), dropped=dropped.tolist(), precision=precision, scale=scale, share=share)
        )
        return share

    alignment = job.cutter.options.alignment
    for candidate in () if alignment else _INT8_ALIGNMENTS if precision.is_int8 else _ALIGNMENTS:
        widths = np.array(
            [_just_aligned(cutter, dimension, candidate) for dimension in cutter.dimensions], dtype=np.int64
        )
        saved = 1 - float(costs.macs(widths, none) / max(float(costs.macs(dense, none)), 1))
        if saved > 0.1 and gains and time.monotonic() > deadline:
            note_skip(_OUT_OF_TIME)
        elif saved > 0.1:
            gains[candidate] = (1 - measure(widths, none) / option.latency_share) / saved, timings[-1]
    if gains:
        best = max(gain for gain, _ in gains.values())
        alignment = min(step for step, (gain, _) in gains.items() if gain >= best - abs(best) * (1 - _NEARLY_AS_GOOD))
        timings[:] = [timed for step, (_, timed) in gains.items() if step >= alignment]
    if scales:
        measure(dense, none, scales[len(scales) // 2])
    for widths, dropped in _varied_plans(job, alignment):
        if timings and time.monotonic() > deadline:
            note_skip(_OUT_OF_TIME)
            break
        measure(widths, dropped)
    return alignment, timings


def _just_aligned(cutter: Cutter, dimension: Dimension, alignment: int) -> int:
    """An odd multiple of the alignment, so that it does not profit from a coarser one."""
    step = cutter.step(dimension, alignment)
    count = round(dimension.width * _PROBED_SHARE / step)
    if step * dimension.outputs_per_unit == alignment:
        count = 2 * math.floor(dimension.width * _PROBED_SHARE / step / 2) + 1
    return min(max(count, 1) * step, dimension.width)


def _varied_plans(job: PreparedJob, alignment: int | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Plans that differ in what kind of work they save."""
    cutter = job.cutter
    dense, none = cutter.costs.dense
    options = [
        width_options(cutter, dimension, alignment, job.cutter.options.alignment is not None)
        for dimension in cutter.dimensions
    ]
    narrow = np.array([min(own, key=lambda n: abs(n - own[-1] / 3)) for own in options], dtype=np.int64)
    if len(none):
        yield dense, np.arange(len(none)) % 3 == 0
    if len(dense):
        yield np.where([len(dimension.layers) > 1 for dimension in cutter.dimensions], dense, narrow), none
        yield np.where(np.arange(len(dense)) < len(dense) / 2, narrow, dense), none
