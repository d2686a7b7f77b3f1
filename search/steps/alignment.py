"""The timings that show which widths the runtime rewards, and that start the cost model."""

import math
import time
from collections.abc import Iterator

from pruning.cutter import Cutter
from pruning.modifiers.widths import Dimension
from pruning.plan import Choice, Plan, Value, plan_of
from pruning.resources import yield_resources
from pruning.skips import note_skip
from search.space import SchemeOption, Timed
from search.steps.prepared_job import PreparedJob

_ALIGNMENTS = {"float": (16, 8, 4, 1), "int8": (16, 8)}
"""To try, by the type of the weights."""
COMPILED_ALIGNMENT = 16
"""For a runtime that builds too slowly to be probed: the floats in the widest vector unit."""
_PROBED_SHARE = 0.55
_NEARLY_AS_GOOD = 0.85
_OUT_OF_TIME = "The budget left no time for some latency probes, so the widths may not be those that run fastest."


def probe_latency(job: PreparedJob, option: SchemeOption, deadline: float) -> list[Timed]:
    """Sets the finest alignment that turns saved MACs into saved time. Returns timings to start the cost model with."""
    cutter, widths = job.cutter, job.cutter.widths
    gains: dict[int, tuple[float, Timed]] = {}

    def measure(plan: Plan) -> Timed:
        yield_resources()
        source = job.source(cutter.cut(plan).network, option.scheme, for_timing=True)
        return Timed(plan=plan.with_scheme(option.scheme), share=1 / job.stopwatch.time_draft(source).speedup)

    for alignment in () if widths.alignment else _ALIGNMENTS[option.scheme.weights]:
        aligned = {dimension.name: _just_aligned(cutter, dimension, alignment) for dimension in widths.dimensions}
        plan = Plan().with_choices(widths.name, aligned)
        saved = 1 - float(cutter.costs.share("macs")(cutter.costs.encode(plan)))
        if saved > 0.1 and gains and time.monotonic() > deadline:
            note_skip(_OUT_OF_TIME)
        elif saved > 0.1:
            gains[alignment] = (1 - (timed := measure(plan)).share / option.latency_share) / saved, timed
    if gains:
        best = max(gain for gain, _ in gains.values())
        good = (step for step, (gain, _) in gains.items() if gain >= best - abs(best) * (1 - _NEARLY_AS_GOOD))
        widths.alignment = min(good)
    timings = [timed for step, (_, timed) in gains.items() if step >= (widths.alignment or 1)]
    for plan in _varied_plans(cutter.choices()):
        if timings and time.monotonic() > deadline:
            note_skip(_OUT_OF_TIME)
            break
        timings.append(measure(plan))
    return timings


def _just_aligned(cutter: Cutter, dimension: Dimension, alignment: int) -> int:
    """An odd multiple of the alignment, so that it does not profit from a coarser one."""
    step = cutter.widths.step(dimension, alignment)
    count = round(dimension.width * _PROBED_SHARE / step)
    if step * dimension.outputs_per_unit == alignment:
        count = 2 * math.floor(dimension.width * _PROBED_SHARE / step / 2) + 1
    return min(max(count, 1) * step, dimension.width)


def _varied_plans(choices: list[Choice]) -> Iterator[Plan]:
    """Plans that differ in what kind of work they save: one for each other modifier, and two that narrow."""

    def changing(some: list[Choice]) -> Plan:
        keys = {choice.key for choice in some}
        return plan_of(choices, [_a_third(choice) if choice.key in keys else choice.options[-1] for choice in choices])

    for modifier in reversed(dict.fromkeys(choice.modifier for choice in choices if not choice.is_width)):
        yield changing([choice for choice in choices if choice.modifier == modifier][::3])
    if widths := [choice for choice in choices if choice.is_width]:
        yield changing([choice for choice in widths if not choice.is_shared])
        yield changing(widths[: math.ceil(len(widths) / 2)])


def _a_third(choice: Choice) -> Value:
    return min(choice.options, key=lambda option: abs(option - choice.options[-1] / 3))
