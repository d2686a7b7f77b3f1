"""Everything that a job measures once, before its first trial."""

import math
import time
from functools import partial
from pathlib import Path

from safetensors.numpy import save_file

from pruning.archive.reader import read
from pruning.cards import Cards, weakest
from pruning.checkpoint import ONNX_FILE
from pruning.cuda import card_at
from pruning.cutter import Cutter
from pruning.modifiers.drop import Drop
from pruning.probing import Prober
from pruning.repair.calibration import samples_to_fit, widest_input
from pruning.repair.sites import find_sites
from pruning.skips import noted_skips
from pruning.structure.counting import activation_sizes, node_macs
from pruning.tasks.prepared_data import Splits, open_splits, prepare_splits
from pruning.tasks.sequences import SequenceTask
from search.records import FILE_VERSION, Figures, Preparation, Timing
from search.space import Effort, Space
from search.spec import JobSpec
from search.steps.context import StepContext
from search.steps.dtypes import check_dtype
from search.steps.generation import generation_seconds
from search.steps.prepared_job import (
    DATA_FOLDER,
    RANKS_FILE,
    PreparedJob,
    cutter_for,
)
from search.steps.rare_classes import repeat_rare_rows
from search.steps.reachable import check_counted_goal, check_size_goal, is_surely_too_large
from search.steps.sample_sizes import Workload, divided, gain_of, plan_effort, rows_wanted
from search.steps.schemes import measure_schemes
from search.steps.screening import (
    check_resolution,
    check_test_data,
    leave_out_seen_test_rows,
    note_nan_rows,
    without_nan_training_rows,
)
from search.steps.search_space import make_space
from search.steps.stopwatch import BASELINE, GLANCE, LONG, final_length, typical_inputs
from search.steps.summary import summarise

# Shares of the budget by which probing must be over.
_HARM_SHARE, _LATENCY_SHARE = 0.22, 0.3
_LEAST_HARM_SHARE = 0.05
_SCHEMES_SHARE = 0.12
"""Of the budget, after which no further scheme is tried."""


def prepare(
    spec: JobSpec,
    model: Path,
    data: Path,
    validation: Path | None,
    test: Path | None,
    out: Path,
    context: StepContext,
    cards: Cards,
) -> Preparation:
    start, seconds = time.monotonic(), spec.budget.seconds or math.inf
    context.runtime(spec.latency)
    if any(cards.training) and spec.latency.device == "cpu":
        context.progress(
            "This job trains on a GPU, but measures latency on the CPU. --latency-device cuda changes that"
        )
    network = read(model)
    context.progress("Reading the data")
    folder = out / DATA_FOLDER
    prepare_splits(network, data, validation, test, spec.data, spec.seed, folder, context.progress, rows_wanted(spec))
    leave_out_seen_test_rows(folder)
    splits = open_splits(folder)
    network = network.with_extras(splits.extras)

    context.progress("Finding what can be cut, and proving it")
    cutter = cutter_for(network, splits, spec, context.device)
    check_counted_goal(spec, cutter)
    if is_surely_too_large(spec, cutter):
        check_size_goal(
            PreparedJob(spec, context, splits, cutter, effort_for(spec, context, cards, splits, cutter), out)
        )
    inputs = typical_inputs(splits.validation, network.signature.fixed_batch or 2)
    cutter = cutter.proven([tensor.to(context.device) for tensor in inputs], spec.seed)
    check_counted_goal(spec, cutter)
    job = PreparedJob(spec, context, splits, cutter, effort_for(spec, context, cards, splits, cutter), out)
    job = without_nan_training_rows(job)
    least_graph_mb = check_size_goal(job)

    context.progress("Scoring and timing the dense model")
    scoring_start, task = time.monotonic(), splits.task
    task.check_dense(job.scorer.dense_items())
    row_seconds = (time.monotonic() - scoring_start) / len(job.scorer.rows)
    note_nan_rows(job.scorer, "validation")
    check_test_data(job)
    check_resolution(job)
    training_rows = len(job.splits.train)
    repeat_rare_rows(job)
    build_start, stopwatch = time.monotonic(), job.stopwatch
    dense = stopwatch.dense_file if job.builds_every_trial or job.runtime.builds_slowly else stopwatch.dense_draft
    build_seconds = time.monotonic() - build_start
    check_dtype(job, dense)
    timing = stopwatch.compare(dense, dense, LONG if spec.goal.latency_ms else GLANCE)
    summary = summarise(cutter)

    schemes, probing_start = None, time.monotonic()
    if spec.precision != "float":
        context.progress("Quantising the dense model")
        schemes = measure_schemes(job, probing_start + _SCHEMES_SHARE * seconds)
    # The other probes keep their own time.
    probes_start = start + time.monotonic() - probing_start
    context.progress(f"Probing {len(cutter.widths.dimensions)} groups and {len(summary.branches)} residual branches")
    prober = Prober(job.calibration, partial(job.scorer_on, job.splits.validation), job.effort.probe)
    skipped = cutter.probe(prober, probes_start + _HARM_SHARE * seconds, _LEAST_HARM_SHARE * seconds, spec.seed)
    del prober
    space = make_space(job, schemes, timing, probes_start + _LATENCY_SHARE * seconds)
    space.verify_seconds = _verify_seconds(job, timing, row_seconds, build_seconds) + generation_seconds(job)
    # The teacher runs forwards, and the smaller student forwards and backwards.
    faster = gain_of(weakest(cards.training)) / gain_of(card_at(context.device))
    space.step_seconds = 3.5 * row_seconds / _passes(splits) * job.effort.training_batch / faster
    dense_mb = stopwatch.known_dense_size_mb
    if dense_mb and spec.goal.size_mb:
        weights_mb = sum(weight.nbytes for weight in network.module.parameters()) / 1e6
        space.graph_size_shares = least_graph_mb / dense_mb, max(least_graph_mb, dense_mb - weights_mb) / dense_mb

    scored = job.scorer.dense_score
    preparation = Preparation(
        file_version=FILE_VERSION,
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
            size_mb=dense_mb,
        ),
        baselines={"int8": schemes.baseline} if schemes else {},
        hardware=timing.hardware,
        samples={"train": training_rows, "validation": len(job.scorer.rows), "test": job.test_rows},
        sensitivity={
            dimension.name: cutter.widths.harm(dimension, [math.ceil(dimension.width / 2)])[0]
            for dimension in cutter.widths.dimensions
        },
        branch_sensitivity={choice.name: choice.harm[0] for choice in space.choices if choice.modifier == Drop.name},
        warnings=[
            *summary.warnings,
            *splits.warnings,
            *job.cutter.warnings,
            *(schemes.warnings if schemes else []),
            *_search_warnings(job, space, skipped),
            *noted_skips(),
        ],
        seconds=time.monotonic() - start,
        space=space,
    )
    save_file(cutter.subject.state, out / RANKS_FILE)
    return preparation


def effort_for(spec: JobSpec, context: StepContext, cards: Cards, splits: Splits, cutter: Cutter) -> Effort:
    macs = node_macs(cutter.analysis).total()
    sizes, probes = activation_sizes(cutter.analysis), len(cutter.widths.dimensions) + len(cutter.analysis.branches)
    sites = find_sites(cutter.analysis)
    load = Workload(
        macs=macs,
        elements=sum(sizes.values()),
        widest=max(sizes.values(), default=1),
        params=cutter.analysis.network.count_parameters(),
        probes=probes,
        rows=len(splits.train),
        calibrated=widest_input(cutter.analysis.network, sites, sizes),
        passes=_passes(splits),
        to_fit=samples_to_fit(sites, sizes),
    )
    return divided(plan_effort(spec, cards, load), context.rows_divisor)


def _passes(splits: Splits) -> int:
    return splits.task.passes if isinstance(splits.task, SequenceTask) else 1


def _verify_seconds(job: PreparedJob, dense: Timing, row_seconds: float, build_seconds: float) -> float:
    scoring = 1.7 * row_seconds * job.test_rows
    seconds, turns, _ = final_length(job.spec)
    timing = max(seconds, (turns + 1) * 1.6 * dense.latency_ms / 1000)
    files = len(job.dense.graph.nodes) / 100 + job.dense.count_parameters() / 1e7
    if job.builds_every_trial and job.runtime.shipped == ONNX_FILE:
        builds = 0.0
    elif job.builds_every_trial or job.runtime.builds_slowly:
        builds = build_seconds
    else:
        # No file has been built yet, and the exporter for shipping is the slower one.
        builds = 2 * files + min(build_seconds, 30) * (6 if job.runtime.schemes else 1)
    return 2 + scoring + timing + files + builds + BASELINE.seconds * bool(job.runtime.schemes)


def _search_warnings(job: PreparedJob, space: Space, skipped: int) -> list[str]:
    found = []
    if skipped:
        found.append(f"The budget left no time for {skipped} probes, so the plans are rougher than usual.")
    if space.cost == "macs" and not job.spec.goal.macs:
        found.append("Cuts barely change this model's latency at this batch size, so the search traded MACs instead.")
    if job.spec.cuts.rescale and space.cost in ("params", "size"):
        found.append("Smaller images save no parameters, so for this goal the search leaves them as they are.")
    return found
