"""Measuring the winner afresh from its files, on data that the search never saw."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from prunery._pretrained import PRETRAINED_ZIP
from prunery.errors import PruneryError
from pruning.archive.reader import read
from pruning.checkpoint import MODEL_FILE
from pruning.data.preprocessing import TOKENIZER_FILE
from pruning.graph.network import Network
from pruning.libraries.pretrained.writing import Written, write_pretrained
from pruning.plan import Plan
from pruning.resources import yield_resources
from pruning.runtimes.eager import Eager
from pruning.scoring import Scorer
from pruning.skips import note_skip
from search.fine_tunes import fine_tune_warnings
from search.goals import GoalCheck
from search.records import FILE_VERSION, Baseline, Preparation, Quantisation, Timing
from search.report import Report
from search.runs import Cut, Run, Step
from search.spec import JobSpec
from search.steps import shipping
from search.steps.dynamic_axes import check_dynamic_axes
from search.steps.extras import check_onnx, extra
from search.steps.generation import measure_generation
from search.steps.prepared_job import INT8_FOLDER, PreparedJob
from search.steps.reachable import factorising_hint
from search.steps.reports import REPORT_FILE, Counts, plan_fields
from search.steps.stopwatch import BASELINE, typical_inputs
from search.steps.testing import measure_shipped, scorer_on_test


def verify_winner(
    job: PreparedJob, preparation: Preparation, runs: Sequence[Run], winner: int, files: Path, out: Path
) -> Report:
    step, outcome = runs[winner].step, runs[winner].outcome
    job.context.progress("Writing and checking the files")
    shutil.copytree(files, out, ignore=shutil.ignore_patterns(REPORT_FILE), dirs_exist_ok=True)
    # Other formats are built from the network as the trials held it, so that their files have the same size.
    # It shares the memory of the weights that were read back.
    network, pruned = job.cutter.cut(step.plan).network, read(out / MODEL_FILE)
    stored = pruned.tensors
    for name, tensor in network.tensors.items():
        tensor.data = stored.get(name, tensor).to(tensor.device).data
    quantisation = outcome.quantisation if outcome else None
    is_final = preparation.file_version == FILE_VERSION and outcome and outcome.size_mb
    if not is_final and job.runtime.shipped != MODEL_FILE:
        _remove_shipped(job, out)
    try:
        if not (out / job.runtime.shipped).exists():
            quantisation = shipping.build(job, network, step.plan.scheme, out).quantisation
            job.runtime.load(out, job.dense.signature)
    except PruneryError as error:
        _remove_shipped(job, out)
        note_skip(
            f"The goal is not met, because there is no {job.runtime.shipped} to ship. {error.detail} "
            f"The figures are those of {MODEL_FILE} in torch."
        )
        latency = job.spec.latency.model_copy(update={"runtime": Eager.name})
        with tempfile.TemporaryDirectory() as folder:
            spec, context = job.spec.model_copy(update={"latency": latency}), replace(job.context, ask_device=None)
            in_torch = replace(job, spec=spec, context=context, folder=Path(folder))
            return _report(in_torch, job.spec, preparation, runs, winner, network, pruned, None, out)
    return _report(job, job.spec, preparation, runs, winner, network, pruned, quantisation, out)


def _remove_shipped(job: PreparedJob, out: Path) -> None:
    for name in (job.runtime.shipped, *job.runtime.companions):
        (out / name).unlink(missing_ok=True)


def _report(
    job: PreparedJob,
    spec: JobSpec,
    preparation: Preparation,
    runs: Sequence[Run],
    winner: int,
    network: Network,
    pruned: Network,
    quantisation: Quantisation | None,
    out: Path,
) -> Report:
    """`pruned` is model.pt2, and `spec` what was asked for. `job` may measure in another runtime."""
    step, runtime = runs[winner].step, job.runtime
    is_as_asked = runtime.name == spec.latency.runtime
    scorer = scorer_on_test(job)
    onnx = check_onnx(job, job.source(network), pruned, out)
    pair = typical_inputs(job.splits.validation, pruned.signature.fixed_batch or 2)
    if respelling := job.respelling(network.extras.get(TOKENIZER_FILE)):
        pair = tuple(respelling.inputs(pair))
    write = partial(write_pretrained, job.dense, pruned, pair, out)
    pretrained = extra(job, write, "There is no pretrained/ folder.", [out / PRETRAINED_ZIP]) or Written(None, [])
    # These two load further copies of the weights, so they come before scoring and timing hold theirs.
    yield_resources()
    generation = extra(job, partial(measure_generation, job, out), "Tokens a second were not measured.")
    yield_resources()
    shipped = runtime.load(out, job.dense.signature)
    axis_warnings = check_dynamic_axes(job, shipped, out)
    measured = measure_shipped(job, scorer, pruned, shipped, out, bool(quantisation))
    if job.test_rows < (held := len(job.splits.test)):
        note_skip(f"To fit the budget, only {job.test_rows:,} of the {held:,} test samples were scored.")
    timing, judgement = measured.timing, measured.judged(GoalCheck.of(spec, preparation))
    judgement = replace(judgement, is_as_asked=is_as_asked)
    if step.plan == Plan():
        judgement = replace(judgement, scored=judgement.scored.of_same_model())
    warnings = [
        *preparation.warnings,
        *(line for run in runs if run.step.trial == step.trial and run.outcome for line in run.outcome.warnings),
        *(fine_tune_warnings(runs, step) if spec.fine_tune and step.plan.choices else ()),
        *_failure_warnings(runs),
        *(() if preparation.conversion else _plan_warnings(preparation, step)),
        *([factorising_hint(job.cutter)] if judgement.verdict == "missed" and not preparation.conversion else []),
        *axis_warnings,
        *pretrained.warnings,
    ]
    baselines, with_int8 = {}, None
    if not step.plan.choices and step.plan.scheme == preparation.space.int8_alone:
        baselines["int8"] = shipping.as_baseline(judgement.scored, timing, runtime.size_mb(out))
    elif preparation.baselines and is_as_asked:
        measure = partial(_int8_alone, job, preparation, scorer, timing)
        if alone := extra(job, measure, "What int8 alone gives on the test data is not known."):
            baselines["int8"] = alone
    elif runtime.schemes and runtime.device == "cpu" and not preparation.conversion:
        with_int8 = extra(job, partial(_quantised, job, network, scorer, timing), "What int8 would add is not known.")
    return measured.write(
        out,
        Counts(preparation.dense.macs, preparation.dense.params, job.stopwatch.dense_size_mb),
        judgement,
        trial=step.trial,
        uniform=_against_uniform(runs, step.trial),
        shipped=runtime.shipped,
        quantisation=quantisation,
        **plan_fields(step.plan),
        baselines=baselines,
        with_int8=with_int8,
        generation=generation,
        dense_layer_ms=extra(job, job.stopwatch.dense_layer_milliseconds, "The layers were not profiled.") or {},
        onnx=onnx,
        pretrained=pretrained.kind,
        spec=spec.model_dump(mode="json"),
        warnings=warnings,
    )


def _measure(job: PreparedJob, folder: Path, scorer: Scorer, main: Timing) -> Baseline:
    """Its latency is scaled to the dense latency of the `main` timing, since the load may differ between the two."""
    score, timing = shipping.score_files(job, folder, scorer), job.stopwatch.time_files(folder, BASELINE)
    timing = timing.model_copy(update={"latency_ms": main.dense_latency_ms / timing.speedup})
    return shipping.as_baseline(score.comparison, timing, job.runtime.size_mb(folder))


def _quantised(job: PreparedJob, network: Network, scorer: Scorer, main: Timing) -> Baseline | None:
    with tempfile.TemporaryDirectory() as folder:
        source = replace(job.source(network, job.schemes[0]), is_draft=True)
        return _measure(job, Path(folder), scorer, main) if job.runtime.build(source, Path(folder)) else None


def _int8_alone(job: PreparedJob, preparation: Preparation, scorer: Scorer, main: Timing) -> Baseline | None:
    if preparation.file_version < FILE_VERSION:
        return _quantised(job, job.dense, scorer, main)
    return _measure(job, job.folder / INT8_FOLDER, scorer, main)


def _against_uniform(runs: Sequence[Run], winner: int) -> dict[str, float] | None:
    cuts = [run.step for run in runs if isinstance(run.step, Cut)]
    uniform = next((runs[cut.index] for cut in cuts if cut.origin == "uniform" and runs[cut.index].outcome), None)
    if uniform is None or not (theirs := uniform.outcome) or not (ours := runs[cuts[winner].index].outcome):
        return None
    return {
        "trial": uniform.step.trial,
        "metric": theirs.metric,
        "macs": theirs.macs,
        "speedup": theirs.timing.speedup if theirs.timing else 1,
        "winner_metric": ours.metric,
    }


def _failure_warnings(runs: Sequence[Run]) -> list[str]:
    trials = [run for run in runs if isinstance(run.step, Cut)]
    if not (errors := [run.error for run in trials if run.status == "failed" and run.error]):
        return []
    return [f"The search went without {len(errors)} of its {len(trials)} trials, which failed. {errors[-1].detail}"]


def _plan_warnings(preparation: Preparation, step: Step) -> list[str]:
    found, alone = [], preparation.baselines.get("int8")
    if not step.plan.choices:
        what = "int8 alone is the answer" if step.plan.scheme.rounds else "The dense model is the answer"
        found.append(f"{what}: no cut did better for this goal, so nothing was pruned.")
    if alone and not step.plan.scheme.rounds:
        found.append(
            f"The search kept float. On the validation data, int8 alone ran at {alone.speedup:.2f}x "
            f"with a drop of {alone.drop:.2f}."
        )
    return found
