"""Carrying out a step of the search."""

import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from pruning.checkpoint import load_weights, write_checkpoint
from pruning.data.preprocessing import TOKENIZER_FILE
from pruning.origin.source_dtype import round_to_source
from pruning.scoring import Score
from pruning.structure.shrink import Candidate
from pruning.tasks.parts import worst_part
from pruning.timing.lock import seconds_waited
from search.goals import GoalCheck, dominates
from search.records import STATE_FILE, WEIGHTS_FOLDER, Noise, Preparation, RunResult, Timing, TrialScore
from search.runs import Cut, Measure, Step, Train
from search.steps import shipping
from search.steps.extras import extra
from search.steps.fine_tuning import train_slice
from search.steps.prepared_job import PreparedJob
from search.steps.reports import Counts, plan_fields, write_report
from search.steps.shipping import Shipped
from search.steps.stopwatch import LONG, length_after
from search.steps.verdicts import Judgement

_UNVERIFIED = "These figures are the search's own, on the validation data. They have not been verified on test data."
_PREDICTED = "The latency is the cost model's prediction: this trial was not built and timed."
_MOST_NAMED = 10
_TEST_LEVEL = 0.005
"""A drop that leaves room for a bound at this level passes the test's 95% bound about five times in six."""
_LABEL_NOISE = 10.0
"""The summed loss of about three confident mistakes. A change that is small beside it counts for little."""


def run_step(
    job: PreparedJob, preparation: Preparation, step: Step, source: Path | None, resumed: Path | None, out: Path
) -> RunResult:
    """`source` holds the files that it starts from, and `resumed` the training state."""
    run, waited = _Run(job, preparation, step, source, out), seconds_waited()
    match step:
        case Cut():
            result = run.cut(step)
        case Measure():
            result = run.measure(step)
        case Train():
            result = run.train(step, resumed)
    seconds = {"seconds": time.monotonic() - run.start, "lock_wait_seconds": seconds_waited() - waited}
    return result.model_copy(update=seconds)


class _Run:
    def __init__(self, job: PreparedJob, preparation: Preparation, step: Step, source: Path | None, out: Path) -> None:
        self._job, self._preparation, self._step, self._source, self._out = job, preparation, step, source, out
        self._space, self._goal_check = preparation.space, GoalCheck.of(job.spec, preparation)
        self._counts = Counts(*(self._space.costs.count(name, step.plan) for name in ("macs", "params")))
        self._shipped: Shipped | None = None
        self.start = time.monotonic()

    def cut(self, step: Cut) -> RunResult:
        candidate = self._finished(self._starting_point())
        scoring_start = time.monotonic()
        score = self._score(candidate, builds=self._job.builds_every_trial or bool(self._preparation.conversion))
        timing_start = time.monotonic()
        timing = self._time(step, candidate, score)
        scoring_start += time.monotonic() - timing_start
        ours = self._standing(score, timing)
        if has_files := _may_win(self._goal_check, ours, step.rivals) or _is_on_front(ours, step.rivals):
            self._write(candidate, score, timing)
        figures = {"timing": timing, "has_files": has_files, "scoring_seconds": time.monotonic() - scoring_start}
        return self._result(score).model_copy(update=figures)

    def measure(self, step: Measure) -> RunResult:
        """On the file to ship, where a trial's own timing may have been of a draft. One without files gets them."""
        job = self._job
        if self._source is None:
            score = self._score(candidate := self._finished(self._starting_point()), builds=True)
            self._write(candidate, score, timing := job.stopwatch.time_files(self._out, LONG))
            return self._result(score).model_copy(update={"timing": timing})
        # A file that was not weighed is only a draft.
        if not ((folder := self._source) / job.runtime.shipped).exists() or (
            job.runtime.schemes and not step.earlier.size_mb
        ):
            shipping.build(job, self._finished(self._starting_point()).network, step.plan.scheme, folder := self._out)
        timing = job.stopwatch.time_files(folder, LONG)
        self._remove_model_files()
        return step.earlier.model_copy(update={"timing": timing, "has_files": False})

    def train(self, step: Train, resumed: Path | None) -> RunResult:
        """A slice that is not scored, or has gained nothing, repeats the figures that it had to beat."""
        candidate, earlier = self._starting_point(repairs=resumed is None), step.earlier
        piece, curve = train_slice(self._job, step, candidate, resumed, self._out)
        scoring_start, result = time.monotonic(), earlier.model_copy(update={"has_files": False, "timing": None})
        if piece.is_scored:
            score = self._score(candidate := self._finished(candidate))
            piece.loss = score.divergence * self._label_factor(score, earlier)
            if piece.loss <= earlier.loss:
                assert earlier.timing
                self._write(candidate, score, earlier.timing, earlier.size_mb)
                result = self._result(score).model_copy(update={"label_factor": self._label_factor(score, earlier)})
            else:
                self._remove_model_files()
        seconds = time.monotonic() - scoring_start
        return result.model_copy(update={"slice": piece, "curve": curve, "scoring_seconds": seconds})

    def _starting_point(self, repairs: bool = True) -> Candidate:
        job, plan = self._job, self._step.plan
        weights = job.folder / WEIGHTS_FOLDER if self._preparation.conversion else self._source
        candidate = job.cutter.trainable(plan, job.calibration_for(plan) if repairs and weights is None else None)
        if weights is not None:
            load_weights(candidate.network, weights)
        return candidate

    def _finished(self, candidate: Candidate) -> Candidate:
        return self._job.cutter.finished(candidate, self._step.plan)

    def _score(self, candidate: Candidate, builds: bool = False) -> Score:
        job, scheme = self._job, self._step.plan.scheme
        round_to_source(candidate.network)
        if scheme.rounds or builds:
            self._remove_model_files()
            self._shipped = shipping.build(job, candidate.network, scheme, self._out)
        if scheme.rounds:
            return shipping.score_files(job, self._out, job.scorer)
        return job.scorer.score(job.fed_as_dense(candidate.network, candidate.network.extras.get(TOKENIZER_FILE)))

    def _time(self, step: Cut, candidate: Candidate, score: Score) -> Timing:
        """Or the predicted timing, if a true one could change nothing."""
        job = self._job
        if step.predicted and not self._shipped:
            may_win = _may_win(self._goal_check, self._standing(score, step.predicted), step.rivals)
            if not may_win or self._space.cost != "latency":
                return step.predicted
            self._shipped = shipping.build(job, candidate.network, step.plan.scheme, self._out)
        length = length_after(time.monotonic() - self.start)
        if self._shipped:
            return job.stopwatch.time_files(self._out, length)
        job.stopwatch.overhead_ms = self._space.call_overhead_ms
        return job.stopwatch.time_draft(job.source(candidate.network), length)

    def _result(self, score: Score) -> RunResult:
        scored = score.comparison
        return RunResult(
            metric=scored.metric,
            drop=scored.drop,
            drop_bound=scored.drop_bound,
            noise=self._noise(score),
            harmed=self._harmed(score),
            divergence=score.divergence,
            macs=self._counts.macs,
            params=self._counts.params,
            timing=None,
            size_mb=self._shipped.size_mb if self._shipped else None,
            quantisation=self._shipped.quantisation if self._shipped else None,
            has_files=True,
            seconds=0,
            label_loss=score.label_loss,
        )

    def _noise(self, score: Score) -> Noise | None:
        if self._goal_check.goal.max_drop is None:
            return None
        scored, (part_drop, part_error) = score.comparison, worst_part(score.parts)
        return Noise(
            # Even where no row changed, one that was not seen may.
            drop_error=math.hypot(scored.drop_error, scored.worst_row / scored.rows),
            test_margin=float(scored.margin(self._job.test_samples, _TEST_LEVEL)),
            part_drop=part_drop,
            part_error=part_error,
        )

    def _harmed(self, score: Score) -> list[str]:
        max_drop = self._goal_check.goal.max_drop
        return [] if max_drop is None else [part.name for part in score.parts if part.is_harmed(max_drop)][:_MOST_NAMED]

    def _label_factor(self, score: Score, earlier: RunResult) -> float:
        """Labels buy accuracy with likeness to the dense model, which divergence alone would count as harm."""
        if earlier.label_loss is None or score.label_loss is None:
            return 1
        if min(earlier.label_loss, score.label_loss) < 0:
            return earlier.label_factor
        noise = _LABEL_NOISE / len(self._job.scorer.rows)
        return earlier.label_factor * math.sqrt((score.label_loss + noise) / (earlier.label_loss + noise))

    def _standing(self, score: Score, timing: Timing, size_mb: float | None = None) -> TrialScore:
        """`size_mb` is the plan's, if this run has built no file."""
        size_mb, scored = self._shipped.size_mb if self._shipped else size_mb, score.comparison
        cost = self._goal_check.cost(self._counts.macs, self._counts.params, timing, size_mb)
        return TrialScore(cost, score.divergence, scored.drop, scored.drop_bound, size_mb, bool(self._harmed(score)))

    def _write(self, candidate: Candidate, score: Score, timing: Timing, size_mb: float | None = None) -> None:
        job, preparation, out = self._job, self._preparation, self._out
        write_checkpoint(candidate, job.dense, out)
        if not (job.runtime.builds_slowly or (out / job.runtime.shipped).exists()):
            self._write_draft(candidate)
        is_shipped, ours = (out / job.runtime.shipped).exists(), self._standing(score, timing, size_mb)
        write_report(
            out,
            Counts(preparation.dense.macs, preparation.dense.params, preparation.dense.size_mb),
            replace(self._counts, size_mb=job.runtime.size_mb(out) if is_shipped else None),
            timing,
            score.comparison,
            job.splits.task,
            trial=self._step.trial,
            **Judgement(self._goal_check, score.comparison, score.parts, ours.cost, ours.size_mb).report_fields(),
            verified=False,
            samples=len(job.scorer.rows),
            shipped=job.runtime.shipped if is_shipped else None,
            quantisation=self._shipped.quantisation if self._shipped else None,
            **plan_fields(self._step.plan),
            baselines=preparation.baselines,
            spec=job.spec.model_dump(mode="json"),
            warnings=[*preparation.warnings, _UNVERIFIED, *([_PREDICTED] if timing.predicted else [])],
        )

    def _write_draft(self, candidate: Candidate) -> None:
        """So that a trial which is downloaded has its runtime's file. The winner's is built again."""
        job = self._job
        build = partial(shipping.build, job, candidate.network, self._step.plan.scheme, self._out, is_draft=True)
        extra(job, build, f"Trial {self._step.trial} has no {job.runtime.shipped}.", [self._out / job.runtime.shipped])

    def _remove_model_files(self) -> None:
        for path in self._out.glob("*"):
            if path.name != STATE_FILE:
                path.unlink()


def _may_win(goal_check: GoalCheck, ours: TrialScore, rivals: list[TrialScore]) -> bool:
    """With `max_drop` alone, later results change which is best, but it will diverge least for its cost."""
    if goal_check.max_drop_alone is not None:
        return not any(dominates((rival.cost, rival.divergence), (ours.cost, ours.divergence)) for rival in rivals)
    is_only_unharmed = not ours.is_harmful and all(rival.is_harmful for rival in rivals)
    return is_only_unharmed or all(goal_check.rank(ours) < goal_check.rank(rival) for rival in rivals)


def _is_on_front(ours: TrialScore, rivals: list[TrialScore]) -> bool:
    return not any(dominates((rival.cost, rival.drop), (ours.cost, ours.drop)) for rival in rivals)
