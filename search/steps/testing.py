"""Scoring and timing a shipped file on the test data. Verifying a job and `prunery check` share this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pruning.checkpoint import MODEL_FILE
from pruning.graph.batch_axes import original_inputs
from pruning.graph.network import Network
from pruning.runtimes.base import Artifact
from pruning.scoring import Score, Scorer
from pruning.tasks.sequences import SequenceTask
from search.goals import GoalCheck
from search.records import Timing
from search.report import CHANGED_FILE, DeviceCheck, Report, Sparsity
from search.steps import shipping
from search.steps.changed_rows import write_changes
from search.steps.device_check import check_device
from search.steps.extras import extra
from search.steps.prepared_job import PreparedJob, sample_of
from search.steps.reports import Counts, count_file, write_report
from search.steps.screening import note_nan_rows
from search.steps.stopwatch import final_length
from search.steps.verdicts import Judgement


@dataclass(frozen=True)
class Measured:
    job: PreparedJob
    scorer: Scorer
    score: Score
    timing: Timing
    counts: Counts
    sparsity: Sparsity | None
    device_check: DeviceCheck | None

    def judged(self, goal_check: GoalCheck) -> Judgement:
        counts = self.counts
        cost = goal_check.cost(counts.macs, counts.params, self.timing, counts.size_mb)
        return Judgement(goal_check, self.score.comparison, self.score.parts, cost, counts.size_mb, self.device_check)

    def write(self, out: Path, dense: Counts, judgement: Judgement, warnings: Sequence[str], **fields: Any) -> Report:
        """report.json and changed.csv. `fields` are those of `Report` that follow from no measurement."""
        job = self.job
        write = partial(write_changes, self.score, self.scorer, job.dense, out)
        changed = extra(job, write, f"There is no {CHANGED_FILE}.", [out / CHANGED_FILE])
        return write_report(
            out,
            dense,
            self.counts,
            self.timing,
            judgement.scored,
            job.splits.task,
            **judgement.report_fields(),
            verified=True,
            conclusive=judgement.is_conclusive,
            samples_to_settle=judgement.samples_to_settle,
            samples=judgement.scored.rows,
            changed=changed,
            timed_shapes=[list(x.shape) for x in original_inputs(job.dense.signature, job.stopwatch.inputs)],
            timed_with=job.runtime.timing_lines(),
            sparsity=self.sparsity,
            device_check=self.device_check,
            warnings=[*warnings, *judgement.warnings(self.timing), job.runtime.input_note(job.source(job.dense)) or ""],
            **fields,
        )


def scorer_on_test(job: PreparedJob) -> Scorer:
    """A float job's report says what int8 would add, so that may be dynamic too."""
    return job.scorer_on(job.splits.test, job.test_rows, as_served=any(scheme.mixes_rows for scheme in job.schemes))


def measure_shipped(
    job: PreparedJob, scorer: Scorer, pruned: Network, shipped: Artifact, folder: Path, is_int8: bool
) -> Measured:
    """`shipped` was loaded from `folder`, and `pruned` is the same model as a graph."""
    job.context.progress(f"Scoring on {job.test_rows} test samples, and timing")
    score = _score(job, scorer, shipped, pruned, folder)
    note_nan_rows(scorer, "test")
    timing = job.stopwatch.time_files(folder, final_length(job.spec), shipped)
    counts, sparsity = count_file(job.cutter, pruned, job.for_any_vocabulary(sample_of(pruned, job.splits)))
    counts, timer = replace(counts, size_mb=job.runtime.size_mb(folder)), job.stopwatch.timer
    on_device = None if timer.is_local else check_device(job, shipped, timer.load(folder, job.dense.signature), is_int8)
    return Measured(job, scorer, score, timing, counts, sparsity, on_device)


def _score(job: PreparedJob, scorer: Scorer, shipped: Artifact, pruned: Network, folder: Path) -> Score:
    """Torch scores on this worker's device, wherever it is timed."""
    runtime, device = job.runtime, job.context.device
    if runtime.shipped != MODEL_FILE:
        return shipping.score_files(job, folder, scorer)
    if isinstance(job.splits.task, SequenceTask) and runtime.dtype == "float32":
        # The same file, read as a graph, need not run its encoder again for each token.
        return scorer.compare(pruned if device == "cpu" else pruned.to(device))
    if runtime.device != device:
        shipped = replace(runtime, device=device).load(folder, job.dense.signature)
    return scorer.compare(job.fed_as_dense(shipped, folder))
