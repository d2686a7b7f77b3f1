"""Putting a job's search space together from its probes."""

import math
from collections.abc import Sequence

import numpy as np

from pruning.plan import FLOAT
from pruning.skips import note_skip
from search.records import Timing
from search.space import CostName, DimensionOptions, Droppable, PrecisionOption, ScaleOption, Space, Timed
from search.steps.alignment import COMPILED_ALIGNMENT, probe_latency, width_options
from search.steps.fine_tuning import training_choices
from search.steps.precisions import Precisions, worth_searching
from search.steps.prepared_job import PreparedJob
from search.steps.sensitivity import Sensitivity
from search.steps.stopwatch import SHORT

_QUICK_MODEL_MS = 20
_WORTHWHILE_SAVING = 0.9
_INT8_ALIGNMENT, _WIDE = 8, 64
"""Without a timing, int8 layers get multiples of the first, if the typical layer is as wide as the second."""
_BESIDE_THE_CUT = 0.25
_CLEARLY_FASTER = 0.6
"""int8 that takes more than this share of the dense time may lose to float once the layers are narrow."""


def make_space(
    job: PreparedJob,
    sensitivity: Sensitivity,
    precisions: Precisions | None,
    scales: list[ScaleOption],
    dense: Timing,
    deadline: float,
) -> Space:
    spec, goal, cost = job.spec, job.spec.goal, cost_name(job)
    options = [PrecisionOption()]
    if precisions:
        target = 1 / goal.speedup if goal.speedup else goal.latency_ms and goal.latency_ms / dense.latency_ms
        options = worth_searching(precisions, job, target)
        options = options if cost in ("latency", "size") else [_settle_precision(job, sensitivity, precisions, options)]
    alignment, timings, overhead = job.cutter.options.alignment, list[Timed](), 0.0
    if job.runtime.loading_adds_overhead and dense.latency_ms < _QUICK_MODEL_MS:
        overhead = job.stopwatch.overhead_ms = _call_overhead_ms(job)
    if cost == "latency" and job.runtime.builds_slowly:
        alignment = alignment or COMPILED_ALIGNMENT
    elif cost == "latency" or (precisions and cost != "size" and spec.cuts.saves_work):
        job.context.progress(f"Finding the widths that {spec.latency.runtime} runs fastest")
        alignment, timings = probe_latency(job, options[0], [option.scale for option in scales], deadline)
        job.context.progress(f"Widths will be multiples of {alignment or 1}")
        is_flat = min(timed.share for timed in timings) > _WORTHWHILE_SAVING
        if cost == "latency" and not goal.is_timed and is_flat:
            cost, alignment, options = "macs", job.cutter.options.alignment, options[:1]
    elif options[0].precision.is_int8 and cost == "size" and np.median(job.cutter.costs.widths or [0]) >= _WIDE:
        alignment = alignment or _INT8_ALIGNMENT
    space = Space(
        dimensions=_dimensions(job, sensitivity, alignment),
        branches=[Droppable(name=name, damage=damage) for name, damage in sensitivity.branches.items()],
        costs=job.cutter.costs,
        cost=cost,
        training=training_choices(job),
        precisions=options,
        int8_alone=precisions.alone.option.precision if precisions else None,
        scales=scales,
        timings=timings,
        call_overhead_ms=overhead,
        effort=job.effort,
        unproven=job.cutter.unproven,
    )
    kept = goal.macs or goal.params
    if cost == "size" and goal.size_mb:
        # Half, since the graph and the scales take room too.
        kept = goal.size_mb / job.stopwatch.dense_size_mb / options[0].size_share / 2
    if kept and space.costs.share("macs" if goal.macs else "params")(*space.encode(space.smallest)) > kept:
        if alignment != job.cutter.options.alignment:
            note_skip(f"Widths in multiples of {alignment} would run faster, but could not reach the goal.")
        space = space.model_copy(update={"dimensions": _dimensions(job, sensitivity, job.cutter.options.alignment)})
    return space


def cost_name(job: PreparedJob) -> CostName:
    goal = job.spec.goal
    if goal.macs or goal.params or not job.spec.cuts.saves_work:
        return "macs" if goal.macs else "params"
    return "size" if goal.size_mb and not goal.is_timed else "latency"


def _dimensions(job: PreparedJob, sensitivity: Sensitivity, alignment: int | None) -> list[DimensionOptions]:
    cutter, found, layers = job.cutter, [], {group.name: group.layers for group in job.analysis.groups}

    def around(part: Sequence[str]) -> list[int]:
        return [at for at, branch in enumerate(job.analysis.branches) if set(part) <= set(branch.layers)]

    for dimension in cutter.dimensions:
        widths = width_options(cutter, dimension, alignment, job.cutter.options.alignment is not None)
        damages = zip(sensitivity.damage(dimension, widths), widths, strict=True)
        # A tie spans many blocks, but is a residual stream only if its own groups are.
        parts = [layers[name] for name in dimension.groups] or [dimension.layers]
        found.append(
            DimensionOptions(
                name=dimension.name,
                options=widths,
                damage=[damage * (dimension.width / width) ** cutter.steepness for damage, width in damages],
                shared=all(len(part) > 1 and not around(part) for part in parts),
                branches=around(dimension.layers),
            )
        )
    return found


def _settle_precision(
    job: PreparedJob, sensitivity: Sensitivity, found: Precisions, options: Sequence[PrecisionOption]
) -> PrecisionOption:
    """MACs and parameters are the same in every precision, so such a goal gets the fastest that does little harm."""
    goal = job.spec.goal
    kept = goal.macs or goal.params or 1
    if goal.size_mb:
        room = goal.size_mb / job.stopwatch.dense_size_mb
        options = [option for option in options if option.size_share * kept <= room] or options[:1]
    typical = job.cutter.uniform(1 - math.sqrt(kept), _INT8_ALIGNMENT)
    cut_damage = sum(sensitivity.damage(entry, [typical.widths[entry.name]])[0] for entry in job.cutter.dimensions)
    # Harm is also little if it is small beside that of the cut which was asked for.
    tolerated = _BESIDE_THE_CUT * cut_damage if goal.max_drop is None else 0
    harmless = [entry.option for entry in found.measured if entry.is_harmless or entry.option.damage < tolerated]
    safe = [option for option in options if option in harmless] or [min(options, key=lambda option: option.damage)]
    best = min(safe, key=lambda option: option.latency_share)
    plain = next((option for option in safe if option.precision == FLOAT), best)
    if plain is best or best.latency_share < _CLEARLY_FASTER:
        return best
    network = job.cutter.cut(typical).network
    sources = [(option, job.source(network, option.precision, for_timing=True)) for option in (plain, best)]
    return max(sources, key=lambda entry: job.stopwatch.time_draft(entry[1]).speedup)[0]


def _call_overhead_ms(job: PreparedJob) -> float:
    """What a call of the loaded file takes beyond a call of the draft, which counts in a quick model."""
    stopwatch = job.stopwatch
    timing = stopwatch.compare(stopwatch.dense_draft, job.runtime.compile(job.source(job.dense)), SHORT)
    return max(0.0, timing.latency_ms * (1 - timing.speedup))
