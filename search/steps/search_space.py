"""Putting a job's search space together from its probes."""

import math
from collections.abc import Sequence

import numpy as np

from pruning.plan import FLOAT
from pruning.skips import note_skip
from search.planning.planner import SPEED_MARGIN
from search.records import Timing
from search.space import CostName, SchemeOption, Space, Timed
from search.steps.fine_tuning import recipe_for
from search.steps.latency_probes import COMPILED_ALIGNMENT, probe_latency, time_aimed_plans
from search.steps.prepared_job import PreparedJob
from search.steps.schemes import MeasuredSchemes, worth_searching
from search.steps.stopwatch import SHORT

_QUICK_MODEL_MS = 20
_AIMING_SHARE = 0.08
"""Of the budget, beyond the other latency probes' deadline."""
_WORTHWHILE_SAVING = 0.9
_INT8_ALIGNMENT, _WIDE = 8, 64
"""Without a timing, int8 layers get multiples of the first, if the typical layer is as wide as the second."""
_BESIDE_THE_CUT = 0.25
_CLEARLY_FASTER = 0.6
"""int8 that takes more than this share of the dense time may lose to float once the layers are narrow."""


def make_space(job: PreparedJob, schemes: MeasuredSchemes | None, dense: Timing, deadline: float) -> Space:
    spec, goal, cost, cutter, widths = job.spec, job.spec.goal, cost_name(job), job.cutter, job.cutter.widths
    options, given = [SchemeOption()], cutter.options.alignment
    speed_goal = 1 / goal.speedup if goal.speedup else goal.latency_ms and goal.latency_ms / dense.latency_ms
    if schemes:
        options = worth_searching(schemes, job, speed_goal)
        options = options if cost in ("latency", "size") else [_settle_scheme(job, schemes, options)]
    timings, overhead = list[Timed](), 0.0
    if job.runtime.loading_adds_overhead and dense.latency_ms < _QUICK_MODEL_MS:
        overhead = job.stopwatch.overhead_ms = _call_overhead_ms(job)
    is_wide = np.median([dimension.width for dimension in widths.dimensions] or [0]) >= _WIDE
    if cost == "latency" and job.runtime.builds_slowly:
        widths.alignment = given or COMPILED_ALIGNMENT
    elif cost == "latency" or (schemes and cost != "size" and spec.cuts.saves_work):
        job.context.progress(f"Finding the widths that {spec.latency.runtime} runs fastest")
        timings = probe_latency(job, options[0], deadline)
        job.context.progress(f"Widths will be multiples of {widths.alignment or 1}")
        is_flat = all(timed.share > _WORTHWHILE_SAVING for timed in timings)
        if cost == "latency" and not goal.is_timed and is_flat:
            cost, widths.alignment, options = "macs", given, options[:1]
    elif options[0].scheme.rounds and cost == "size" and is_wide:
        widths.alignment = given or _INT8_ALIGNMENT
    kept, counted = goal.macs or goal.params, "macs" if goal.macs else "params"
    if cost == "size" and goal.size_mb:
        # Half, since the graph and the scales take room too.
        kept = goal.size_mb / job.stopwatch.dense_size_mb / options[0].size_share / 2
    if kept and widths.alignment != given and cutter.least_share(counted) > kept:
        note_skip(f"Widths in multiples of {widths.alignment} would run faster, but could not reach the goal.")
        widths.alignment = given
    space = Space(
        choices=cutter.choices(),
        costs=cutter.costs,
        cost=cost,
        recipe=recipe_for(job),
        schemes=options,
        int8_alone=schemes.alone.option.scheme if schemes else None,
        timings=timings,
        call_overhead_ms=overhead,
        effort=job.effort,
        unproven=cutter.unproven,
    )
    if speed_goal and timings and cost == "latency":
        time_aimed_plans(job, space, speed_goal / SPEED_MARGIN, deadline + _AIMING_SHARE * (spec.budget.seconds or 0))
    return space


def cost_name(job: PreparedJob) -> CostName:
    goal = job.spec.goal
    if goal.macs or goal.params or not job.spec.cuts.saves_work:
        return "macs" if goal.macs else "params"
    return "size" if goal.size_mb and not goal.is_timed else "latency"


def _settle_scheme(job: PreparedJob, found: MeasuredSchemes, options: Sequence[SchemeOption]) -> SchemeOption:
    """MACs and parameters are the same in every scheme, so such a goal gets the fastest that does little harm."""
    goal, widths = job.spec.goal, job.cutter.widths
    kept = goal.macs or goal.params or 1
    if goal.size_mb:
        room = goal.size_mb / job.stopwatch.dense_size_mb
        options = [option for option in options if option.size_share * kept <= room] or options[:1]
    typical = widths.uniform(1 - math.sqrt(kept), _INT8_ALIGNMENT)
    cut_harm = sum(widths.harm(entry, [int(typical.of(widths.name)[entry.name])])[0] for entry in widths.dimensions)
    # Harm is also little if it is small beside that of the cut which was asked for.
    tolerated = _BESIDE_THE_CUT * cut_harm if goal.max_drop is None else 0
    harmless = [entry.option for entry in found.measured if entry.is_harmless or entry.option.harm < tolerated]
    safe = [option for option in options if option in harmless] or [min(options, key=lambda option: option.harm)]
    best = min(safe, key=lambda option: option.latency_share)
    plain = next((option for option in safe if option.scheme == FLOAT), best)
    if plain is best or best.latency_share < _CLEARLY_FASTER:
        return best
    network = job.cutter.cut(typical).network
    sources = [(option, job.source(network, option.scheme, for_timing=True)) for option in (plain, best)]
    return max(sources, key=lambda entry: job.stopwatch.time_draft(entry[1]).speedup)[0]


def _call_overhead_ms(job: PreparedJob) -> float:
    """What a call of the loaded file takes beyond a call of the draft, which counts in a quick model."""
    stopwatch = job.stopwatch
    timing = stopwatch.compare(stopwatch.dense_draft, job.runtime.compile(job.source(job.dense)), SHORT)
    return max(0.0, timing.latency_ms * (1 - timing.speedup))
