"""Measuring a result's shipped file against a dense model on new data, with no search."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from prunery._custom_task import TASK_PREFIX
from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.cards import Cards
from pruning.checkpoint import MODEL_FILE
from pruning.data.preprocessing import PREPROCESSING_FILE, TOKENIZER_FILE, preprocessing_of
from pruning.data_options import DataOptions
from pruning.graph.network import Network
from pruning.runtimes import runtimes
from pruning.structure.counting import node_macs
from pruning.tasks.prepared_data import open_splits, prepare_splits
from search.goals import GoalCheck
from search.records import Figures
from search.report import Report
from search.spec import JobSpec
from search.steps.context import StepContext
from search.steps.prepared_job import DATA_FOLDER, PreparedJob, cutter_for
from search.steps.preparing import effort_for
from search.steps.reports import REPORT_FILE, Counts
from search.steps.search_space import cost_name
from search.steps.testing import measure_shipped, scorer_on_test

_KEPT_FIELDS = ("shipped", "quantisation", "scale", "factorised", "vocabulary", "pretrained")
"""Of the result's own report. They describe the file, and no measurement."""


def read_result(folder: Path, max_drop: float | None) -> tuple[Report, JobSpec]:
    """Its report, and what to hold it to."""
    remedy = "Give the folder that `prunery run` or `prunery download` wrote."
    try:
        report = Report.model_validate_json((folder / REPORT_FILE).read_bytes())
        spec = JobSpec.model_validate({key: value for key, value in report.spec.items() if key in JobSpec.model_fields})
    except (OSError, ValidationError) as error:
        raise InputError("not_a_result", f"{folder} has no {REPORT_FILE} that Prunery can read.", remedy) from error
    for name in {report.shipped or MODEL_FILE, MODEL_FILE}:
        if not (folder / name).is_file():
            raise InputError("not_a_result", f"{folder} lacks {name}.", remedy)
    goal: dict[str, Any] = {} if max_drop is None else {"max_drop": max_drop}
    data: dict[str, Any] = {}
    if (spec.data.task or "").startswith(TASK_PREFIX):
        if max_drop is None and spec.goal.max_drop is not None:
            detail = "This result's limit is in a metric of your own, which only prunery.prune can call."
            raise InputError("metric_failed", detail, "Give a max_drop, in the metric that Prunery takes for the data.")
        data = {"task": None}
    runtime = next(name for name, kind in runtimes().items() if kind.shipped == (report.shipped or MODEL_FILE))
    changes = {"goal": goal, "data": data, "latency": {"runtime": runtime}}
    parts = {name: getattr(spec, name).model_copy(update=fields) for name, fields in changes.items()}
    return report, spec.model_copy(update=parts)


def check_result(
    folder: Path, model: Path, data: Path, max_drop: float | None, scratch: Path, out: Path, context: StepContext
) -> Report:
    """`out` gets report.json and changed.csv."""
    earlier, spec = read_result(folder, max_drop)
    with context.occupied():
        runtime, pruned = context.runtime(spec.latency), read(folder / MODEL_FILE)
        # The result holds the preprocessing as the job applied it.
        dense = _same_kind(read(model), pruned, earlier.vocabulary)
        dense = dense.with_extras(_with_dense_tokens(pruned, dense) if earlier.vocabulary else pruned.extras)
        context.progress("Reading the data")
        prepare_splits(dense, None, None, data, spec.data, spec.seed, scratch / DATA_FOLDER, context.progress)
        splits = open_splits(scratch / DATA_FOLDER)
        cutter = cutter_for(dense, splits, spec)
        job = PreparedJob(spec, context, splits, cutter, effort_for(spec, context, Cards(), splits, cutter), scratch)
        scorer = scorer_on_test(job)
        splits.task.check_dense(scorer.dense_items())

        files = scratch / "shipped"
        files.mkdir()
        if runtime.shipped == MODEL_FILE:
            # torch's own loader would run any code in the file, so it gets a copy of what our reader has checked.
            runtime.build(job.source(pruned), files)
        for name in {runtime.shipped, *runtime.companions} - {MODEL_FILE}:
            if (folder / name).exists():
                shutil.copyfile(folder / name, files / name)
        if earlier.vocabulary:
            (files / TOKENIZER_FILE).write_text(pruned.extras[TOKENIZER_FILE], encoding="utf-8")
        counts = Counts(node_macs(cutter.analysis).total(), dense.count_parameters())
        measured = measure_shipped(
            job, scorer, pruned, runtime.load(files, dense.signature), files, bool(earlier.quantisation)
        )
        counts = replace(counts, size_mb=job.stopwatch.dense_size_mb)
        figures = Figures(metric=None, latency_ms=measured.timing.dense_latency_ms, **vars(counts))
        judgement = measured.judged(GoalCheck(spec.goal, cost_name(job), figures))
        return measured.write(
            out,
            counts,
            judgement,
            trial=None,
            spec=spec.model_dump(mode="json"),
            warnings=splits.warnings,
            **{name: getattr(earlier, name) for name in _KEPT_FIELDS},
        )


def _with_dense_tokens(pruned: Network, dense: Network) -> dict[str, str]:
    pad_id = preprocessing_of(dense.extras, DataOptions()).pad_id
    settings = preprocessing_of(pruned.extras, DataOptions()).model_copy(update={"pad_id": pad_id})
    return {**dense.extras, PREPROCESSING_FILE: settings.as_text()}


def _same_kind(dense: Network, pruned: Network, vocabulary: int | None) -> Network:
    def described(network: Network) -> str:
        signature = network.signature
        inputs = ", ".join(f"{info.dtype} with {len(info.shape)} axes" for info in signature.inputs.values())
        widths = (
            size
            for info in signature.outputs.values()
            for size in info.shape[1 : 2 if vocabulary else None]
            if isinstance(size, int)
        )
        return f"takes {inputs.replace('torch.', '')} and returns {len(signature.outputs)} of sizes {list(widths)}"

    if described(dense) != described(pruned):
        detail = f"The result {described(pruned)}, but the model to check it against {described(dense)}."
        raise InputError("other_model", detail, "Give the model that the result was pruned from.")
    return dense
