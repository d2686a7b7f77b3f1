"""Everything that a job measures once, before its first trial."""

import math
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.cutters.base import Cutter
from pruning.cutters.opening import open_cutter
from pruning.graph.counting import activation_sizes
from pruning.tasks.prepared_data import Splits, open_splits, prepare_splits
from pruning.timing.clock import Length
from search.cost_model import counted_share
from search.records import Figures, Preparation, Timing
from search.space import CostName, DimensionOptions, Droppable, Space, Timed
from search.spec import JobSpec
from search.steps.alignment import probe_latency, width_options
from search.steps.context import StepContext
from search.steps.prepared_job import (
    DATA_FOLDER,
    PREPARATION_FILE,
    RANKS_FILE,
    PreparedJob,
    sample_of,
)
from search.steps.sample_sizes import plan_effort
from search.steps.sensitivity import Sensitivity, measure_sensitivity
from search.steps.stopwatch import SHORT, final_length, typical_inputs
from search.steps.summary import summarise, why_nothing_can_be_cut

# Shares of the budget by which probing must be over.
_SENSITIVITY_SHARE, _LATENCY_SHARE = 0.22, 0.3
_QUICK_MODEL_MS = 20
_WORTHWHILE_SAVING = 0.9


def prepare(
    spec: JobSpec, model: Path, data: Path, validation: Path | None, test: Path | None, out: Path, context: StepContext
) -> Preparation:
    start, seconds = time.monotonic(), spec.budget.seconds or math.inf
    context.runtime(spec.latency)
    network = read(model)
    context.progress("Reading the data")
    prepare_splits(network, data, validation, test, spec.data, spec.seed, out / DATA_FOLDER)
    splits = open_splits(out / DATA_FOLDER)

    context.progress("Finding what can be cut, and proving it")
    network = network.with_extras(splits.extras)
    cutter = open_cutter(network, sample_of(network, splits), spec.cuts, context.device)
    _check_goal(spec, cutter)
    inputs = typical_inputs(splits.validation, network.signature.fixed_batch or 2)
    job = _new_job(spec, context, splits, cutter.proven([tensor.to(context.device) for tensor in inputs], spec.seed))
    _check_goal(spec, job.cutter)

    context.progress("Scoring and timing the dense model")
    scoring_start, task = time.monotonic(), splits.task
    task.check_dense(job.scorer.dense_items())
    row_seconds = (time.monotonic() - scoring_start) / len(job.scorer.rows)
    timing_start = time.monotonic()
    timing = job.stopwatch.compare(job.stopwatch.dense_draft, job.stopwatch.dense_draft, Length(0.1, 1))
    export_seconds = time.monotonic() - timing_start
    summary = summarise(job.analysis, spec.cuts, sample_of(network, splits))

    context.progress(f"Probing {len(job.cutter.dimensions)} groups and {len(job.analysis.branches)} residual branches")
    sensitivity = measure_sensitivity(job, start + _SENSITIVITY_SHARE * seconds)
    space = _make_space(job, sensitivity, timing, start + _LATENCY_SHARE * seconds)
    space.unproven = job.cutter.unproven
    space.verify_seconds = _verify_seconds(job, timing, row_seconds, export_seconds)

    scored = job.scorer.dense_score()
    preparation = Preparation(
        model=summary,
        task=task.name,
        metric_name=task.metric_name,
        higher_is_better=task.higher_is_better,
        dense=Figures(
            metric=scored.dense_metric,
            metric_interval=scored.dense_interval,
            macs=summary.macs,
            params=summary.params,
            latency_ms=timing.latency_ms + space.call_overhead_ms,
        ),
        hardware=timing.hardware,
        samples={"train": len(splits.train), "validation": len(job.scorer.rows), "test": job.test_rows},
        sensitivity={
            dimension.name: sensitivity.damage(dimension, [math.ceil(dimension.width / 2)])[0]
            for dimension in job.cutter.dimensions
        },
        branch_sensitivity=sensitivity.branches,
        warnings=[
            *summary.warnings,
            *splits.warnings,
            *job.cutter.warnings,
            *_search_warnings(job, space, sensitivity),
        ],
        seconds=time.monotonic() - start,
        space=space,
    )
    save_file(job.cutter.state, out / RANKS_FILE)
    (out / PREPARATION_FILE).write_text(preparation.model_dump_json(), encoding="utf-8")
    return preparation


def _new_job(spec: JobSpec, context: StepContext, splits: Splits, cutter: Cutter) -> PreparedJob:
    analysis = cutter.analysis
    macs, probes = round(float(cutter.costs.macs(*cutter.costs.dense))), len(cutter.dimensions) + len(analysis.branches)
    sizes = activation_sizes(analysis)
    effort = plan_effort(spec, context.device, macs, sum(sizes), max(sizes, default=1), probes, len(splits.train))
    return PreparedJob(spec, context, splits, cutter, effort)


def _check_goal(spec: JobSpec, cutter: Cutter) -> None:
    if not cutter.dimensions and not cutter.analysis.branches:
        remedy = "`prunery inspect` lists every lock. Loosen the cut options, or try unstructured sparsity."
        raise InputError("nothing_to_cut", why_nothing_can_be_cut(cutter.analysis), remedy)
    goal, given = spec.goal, spec.cuts.alignment
    name: CostName = "macs" if goal.macs else "params"
    widths = [width_options(cutter, dimension, given, True)[0] for dimension in cutter.dimensions]
    least = float(counted_share(cutter.costs, name)(np.array(widths), ~cutter.costs.dense[1]))
    if (goal.macs or goal.params or 1) < least:
        raise InputError(
            "goal_unreachable",
            f"The goal is to keep {goal.macs or goal.params:g} of the {'MACs' if goal.macs else 'parameters'}, but "
            f"{least:.3g} of them remain with everything cut that the model's structure and the options allow.",
            f"Ask for {name} of at least {math.ceil(least * 1000) / 1000:g}. `prunery inspect` shows what is locked.",
        )


def _make_space(job: PreparedJob, sensitivity: Sensitivity, dense: Timing, deadline: float) -> Space:
    spec, cutter, branches = job.spec, job.cutter, job.analysis.branches
    cost: CostName = "latency"
    if spec.goal.macs or spec.goal.params or not spec.cuts.saves_work:
        cost = "macs" if spec.goal.macs else "params"
    alignment, timings, overhead = spec.cuts.alignment, list[Timed](), 0.0
    if job.stopwatch.runtime.loading_adds_overhead and dense.latency_ms < _QUICK_MODEL_MS:
        overhead = job.stopwatch.overhead_ms = _call_overhead_ms(job)
    if cost == "latency":
        job.context.progress(f"Finding the widths that {spec.latency.runtime} runs fastest")
        alignment, timings = probe_latency(job, deadline)
        job.context.progress(f"Widths will be multiples of {alignment or 1}")
        if not spec.goal.speedup and min(timed.share for timed in timings) > _WORTHWHILE_SAVING:
            cost, alignment = "macs", spec.cuts.alignment
    dimensions = [
        DimensionOptions(
            name=dimension.name,
            options=(options := width_options(cutter, dimension, alignment, spec.cuts.alignment is not None)),
            damage=[
                damage * (dimension.width / width) ** cutter.steepness
                for damage, width in zip(sensitivity.damage(dimension, options), options, strict=True)
            ],
            shared=len(dimension.layers) > 1
            and not any(set(dimension.layers) <= set(branch.layers) for branch in branches),
            branches=[at for at, branch in enumerate(branches) if set(dimension.layers) <= set(branch.layers)],
        )
        for dimension in cutter.dimensions
    ]
    return Space(
        dimensions=dimensions,
        branches=[Droppable(name=name, damage=damage) for name, damage in sensitivity.branches.items()],
        costs=cutter.costs,
        cost=cost,
        timings=timings,
        call_overhead_ms=overhead,
        effort=job.effort,
    )


def _call_overhead_ms(job: PreparedJob) -> float:
    """What a call of the loaded file takes beyond a call of the draft, which counts in a quick model."""
    stopwatch = job.stopwatch
    timing = stopwatch.compare(stopwatch.dense_draft, stopwatch.runtime.compile(job.dense, stopwatch.inputs), SHORT)
    return max(0.0, timing.latency_ms * (1 - timing.speedup))


def _verify_seconds(job: PreparedJob, dense: Timing, row_seconds: float, export_seconds: float) -> float:
    scoring = 1.7 * row_seconds * job.test_rows
    seconds, turns = final_length(job.spec)
    timing = max(seconds, (turns + 1) * 1.6 * dense.latency_ms / 1000)
    files = len(job.dense.graph.nodes) / 100 + job.dense.count_parameters() / 1e7
    return 2 + scoring + timing + files + min(export_seconds, 30)


def _search_warnings(job: PreparedJob, space: Space, sensitivity: Sensitivity) -> list[str]:
    found = []
    if sensitivity.skipped:
        found.append(f"The budget left no time for {sensitivity.skipped} probes, so the plans are rougher than usual.")
    if space.cost == "macs" and not job.spec.goal.macs:
        found.append("Cuts barely change this model's latency at this batch size, so the search traded MACs instead.")
    return found
