"""The timings that show which widths the runtime rewards, and that start the cost model."""

import math
import time
from bisect import bisect_left
from collections.abc import Iterator

from pruning.cutter import Cutter
from pruning.modifiers.widths import Dimension
from pruning.plan import Choice, Plan, Value, plan_of
from pruning.resources import yield_resources
from pruning.skips import note_skip
from pruning.timing.clock import Length
from search.planning.cost_model import CostModel
from search.planning.planner import Planner
from search.space import SchemeOption, Space, Timed
from search.steps.prepared_job import PreparedJob
from search.steps.stopwatch import GLANCE, PROBE

_ALIGNMENTS, _ALIGNMENTS_ON_A_CARD = {"float": (1, 4, 8, 16), "int8": (8, 16)}, (8, 16, 32, 64, 128)
"""To try. On a CPU, by the type of the weights."""
COMPILED_ALIGNMENT = 16
"""For a runtime that builds too slowly to be probed: the floats in the widest vector unit."""
_PROBED_SHARE = 0.55
_NEARLY_AS_GOOD, _NEARLY_AS_GOOD_ON_A_CARD = 0.85, 0.95
"""Of the time that the coarsest alignment saves for each MAC. Replays on a card are timed more exactly."""
_MOST_AIMED, _NEAR = 3, 0.05
"""From a timing that is so near, the cost model finds the rest of the way."""
_OUT_OF_TIME = "The budget left no time for some latency probes, so the widths may not be those that run fastest."


def probe_latency(job: PreparedJob, option: SchemeOption, deadline: float) -> list[Timed]:
    """Sets the finest alignment that turns saved MACs into saved time. Returns timings to start the cost model with."""
    cutter, widths, is_on_card = job.cutter, job.cutter.widths, job.runtime.is_on_card
    candidates = _ALIGNMENTS_ON_A_CARD if is_on_card else _ALIGNMENTS[option.scheme.weights]
    probed: dict[int, Timed] = {}

    def measure(plan: Plan) -> Timed:
        return _timed(job, plan.with_scheme(option.scheme), GLANCE)

    def aligned(step: int) -> Plan:
        chosen = {entry.name: _just_aligned(cutter, entry, step, candidates[-1]) for entry in widths.dimensions}
        return Plan().with_choices(widths.name, chosen)

    def saved(step: int) -> float:
        return 1 - float(cutter.costs.share("macs")(cutter.costs.encode(aligned(step))))

    def gain(step: int) -> float:
        if probed and time.monotonic() > deadline:
            note_skip(_OUT_OF_TIME)
            return -math.inf
        probed[step] = measure(aligned(step))
        return (1 - probed[step].share / option.latency_share) / saved(step)

    if steps := [step for step in candidates if not widths.alignment and saved(step) > 0.1]:
        best, share = gain(steps[-1]), _NEARLY_AS_GOOD_ON_A_CARD if is_on_card else _NEARLY_AS_GOOD
        # A device that rewards one alignment rewards every coarser one, so three probes find it among five.
        widths.alignment = steps[
            bisect_left(steps[:-1], True, key=lambda at: gain(at) >= best - abs(best) * (1 - share))
        ]
    timings = [timed for step, timed in probed.items() if step >= (widths.alignment or 1)]
    for plan in _varied_plans(cutter.choices()):
        if timings and time.monotonic() > deadline:
            note_skip(_OUT_OF_TIME)
            break
        timings.append(measure(plan))
    return timings


def time_aimed_plans(job: PreparedJob, space: Space, share: float, deadline: float) -> None:
    """Adds timings of plans for this share of the dense latency, until one is near it.

    A trial that misses its goal costs a repair, and these cost only a draft.
    """
    for _ in range(_MOST_AIMED):
        plan = Planner(space, CostModel(space)).plan(share, {})
        if not plan.choices or any(timed.plan == plan for timed in space.timings) or time.monotonic() > deadline:
            return
        space.timings.append(_timed(job, plan, PROBE))
        if abs(space.timings[-1].share / share - 1) < _NEAR:
            return


def _timed(job: PreparedJob, plan: Plan, length: Length) -> Timed:
    yield_resources()
    source = job.source(job.cutter.cut(plan).network, plan.scheme, for_timing=True)
    return Timed(plan=plan, share=1 / job.stopwatch.time_draft(source, length).speedup)


def _just_aligned(cutter: Cutter, dimension: Dimension, alignment: int, coarsest: int) -> int:
    """One step past a multiple of the coarsest alignment, or else an odd multiple, so that no coarser one helps it."""
    step, wanted = cutter.widths.step(dimension, alignment), dimension.width * _PROBED_SHARE
    if step * dimension.outputs_per_unit != alignment:
        return min(max(round(wanted / step), 1) * step, dimension.width)
    period = max(2 * step, cutter.widths.step(dimension, coarsest))
    period = period if period <= wanted else 2 * step
    return min(int(wanted // period) * period + step, dimension.width)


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
