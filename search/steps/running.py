"""One run: a trial's first rung, or a slice of its fine-tune."""

import math
import time
from dataclasses import replace
from pathlib import Path

from pruning.checkpoint import MODEL_FILE, load_weights, write_checkpoint
from pruning.graph.shrink import Cut
from pruning.libraries.source_dtype import round_to_source
from pruning.scoring import Score
from pruning.tasks.parts import worst_part
from pruning.timing.lock import seconds_waited
from search.goals import GoalCheck, dominates
from search.records import STATE_FILE, Noise, Preparation, RunRequest, RunResult, Timing, TrialScore
from search.steps import shipping
from search.steps.fine_tuning import train_slice
from search.steps.prepared_job import PreparedJob
from search.steps.reports import Counts, write_report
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


def run_rung(
    job: PreparedJob,
    preparation: Preparation,
    order: RunRequest,
    previous: Path | None,
    resumed: Path | None,
    out: Path,
) -> RunResult:
    start, waited = time.monotonic(), seconds_waited()
    rung = _Rung(job, preparation, order, previous, out, start)
    cut = rung.starting_point(needs_weights=resumed is None)
    piece, curve = train_slice(job, order, cut, resumed, out) if order.rung else (None, [])
    scoring_start = time.monotonic()
    result = rung.assess(cut, is_last=not piece or piece.is_last) if not piece or piece.is_scored else rung.unchanged()
    end = time.monotonic()
    return result.model_copy(
        update={
            "slice": piece and piece.model_copy(update={"loss": rung.scored_loss}),
            "curve": curve,
            "seconds": end - start,
            "scoring_seconds": end - scoring_start - rung.timing_seconds,
            "lock_wait_seconds": seconds_waited() - waited,
        }
    )


class _Rung:
    def __init__(
        self,
        job: PreparedJob,
        preparation: Preparation,
        order: RunRequest,
        previous: Path | None,
        out: Path,
        start: float,
    ) -> None:
        self._job, self._preparation, self._order, self._previous, self._out = job, preparation, order, previous, out
        self._space, self._goal_check, self._start = preparation.space, GoalCheck.of(job.spec, preparation), start
        costs, encoded = self._space.costs_at(order.scale), self._space.encode(order)
        self._counts = Counts(round(float(costs.macs(*encoded))), round(float(costs.params(*encoded))))
        self._shipped: Shipped | None = None
        self.timing_seconds = 0.0
        self.scored_loss: float | None = None

    def starting_point(self, needs_weights: bool = True) -> Cut:
        job, order = self._job, self._order
        cut = job.cutter.cut(order.plan)
        if self._previous is not None:
            load_weights(cut.network, self._previous)
        elif needs_weights and not self._space.is_uncut(order.plan.model_copy(update={"scale": 1})):
            job.cutter.repair(cut, order.plan, job.calibration)
        return replace(cut, network=job.rescaled(cut.network, order.scale))

    def assess(self, cut: Cut, is_last: bool) -> RunResult:
        """Score the cut, time it if that is asked for, and write its files if it is worth keeping."""
        order, notes, is_timed = self._order, self._order.notes, self._order.timed and is_last
        score = self._score(cut, is_timed)
        self.scored_loss = score.divergence * self._label_factor(score)
        if notes.divergence is not None and self.scored_loss > notes.divergence:
            if notes.earlier and (notes.earlier.has_files or not is_last):
                # Latency depends on the plan alone, so these weights will do for timing it.
                return self.unchanged(self._time(cut, score) if is_timed else None)
            cut = self.starting_point()
            score = self._score(cut, is_timed)
        timing = self._time(cut, score) if is_timed or notes.timing is None else notes.timing
        ours, scored = self._standing(score, timing), score.comparison
        has_files = order.rung > 0 or _may_win(self._goal_check, ours, notes.rivals) or _is_on_front(ours, notes.rivals)
        if has_files:
            self._write(cut, score, timing)
        return RunResult(
            metric=scored.metric,
            drop=scored.drop,
            drop_bound=scored.drop_bound,
            noise=self._noise(score),
            harmed=self._harmed(score),
            divergence=score.divergence,
            macs=self._counts.macs,
            params=self._counts.params,
            timing=timing if is_timed else None,
            size_mb=self._shipped.size_mb if self._shipped else None,
            quantisation=self._shipped.quantisation if self._shipped else None,
            has_files=has_files,
            seconds=0,
            label_loss=score.label_loss,
            label_factor=self._label_factor(score),
        )

    def unchanged(self, timing: Timing | None = None) -> RunResult:
        assert self._order.notes.earlier
        self._remove_model_files()
        return self._order.notes.earlier.model_copy(update={"has_files": False, "timing": timing})

    def _noise(self, score: Score) -> Noise | None:
        if self._goal_check.goal.max_drop is None:
            return None
        scored, (part_drop, part_error) = score.comparison, worst_part(score.parts)
        return Noise(
            # Even where no row changed, one that was not seen may.
            drop_error=math.hypot(scored.drop_error, scored.worst_row / scored.rows),
            test_margin=float(scored.margin(self._job.test_rows, _TEST_LEVEL)),
            part_drop=part_drop,
            part_error=part_error,
        )

    def _harmed(self, score: Score) -> list[str]:
        max_drop = self._goal_check.goal.max_drop
        return [] if max_drop is None else [part.name for part in score.parts if part.is_harmed(max_drop)][:_MOST_NAMED]

    def _label_factor(self, score: Score) -> float:
        """Labels buy accuracy with likeness to the dense model, which divergence alone would count as harm."""
        earlier, noise = self._order.notes.earlier, _LABEL_NOISE / len(self._job.scorer.rows)
        if earlier is None or earlier.label_loss is None or score.label_loss is None:
            return 1
        if min(earlier.label_loss, score.label_loss) < 0:
            return earlier.label_factor
        return earlier.label_factor * math.sqrt((score.label_loss + noise) / (earlier.label_loss + noise))

    def _score(self, cut: Cut, is_timed: bool) -> Score:
        """A float file computes what its network does, so only an int8 one has to be scored itself."""
        job, precision = self._job, self._order.precision
        round_to_source(cut.network)
        if precision.is_int8 or (job.builds_every_trial and is_timed):
            self._remove_model_files()
            self._shipped = shipping.build(job, cut.network, precision, self._out)
        return shipping.score_files(job, self._out, job.scorer) if precision.is_int8 else job.scorer.score(cut.network)

    def _time(self, cut: Cut, score: Score) -> Timing:
        """Or the timing that came with the request, if no new one could change anything."""
        job, order, known, start = self._job, self._order, self._order.notes.timing, time.monotonic()
        if known and not self._shipped:
            is_contender = order.rung or _may_win(self._goal_check, self._standing(score, known), order.notes.rivals)
            if not is_contender or self._space.cost != "latency":
                return known
        # A contender's speed decides the job, so it is timed on the file to ship and not on a draft.
        if not self._shipped and (job.runtime.builds_slowly or (order.rung and job.runtime.shipped != MODEL_FILE)):
            self._shipped = shipping.build(job, cut.network, order.precision, self._out)
        length = LONG if order.rung else length_after(time.monotonic() - self._start)
        if self._shipped:
            timing = job.stopwatch.time_files(self._out, length)
        else:
            job.stopwatch.overhead_ms = self._space.call_overhead_ms
            timing = job.stopwatch.time_draft(job.source(cut.network), length)
        self.timing_seconds = time.monotonic() - start
        return timing

    def _standing(self, score: Score, timing: Timing) -> TrialScore:
        size_mb = self._shipped.size_mb if self._shipped else self._order.notes.size_mb
        cost = self._goal_check.cost(self._counts.macs, self._counts.params, timing, size_mb)
        scored = score.comparison
        return TrialScore(cost, score.divergence, scored.drop, scored.drop_bound, size_mb, bool(self._harmed(score)))

    def _write(self, cut: Cut, score: Score, timing: Timing) -> None:
        job, order, preparation, out = self._job, self._order, self._preparation, self._out
        write_checkpoint(cut, job.dense, job.spec.cuts.sparsity, out, order.scale, job.splits.train.image_inputs)
        is_shipped, ours = (out / job.runtime.shipped).exists(), self._standing(score, timing)
        write_report(
            out,
            Counts(preparation.dense.macs, preparation.dense.params, preparation.dense.size_mb),
            replace(self._counts, size_mb=job.runtime.size_mb(out) if is_shipped else None),
            timing,
            score.comparison,
            job.splits.task,
            trial=order.trial,
            **Judgement(self._goal_check, score.comparison, score.parts, ours.cost, ours.size_mb).report_fields(),
            verified=False,
            samples=len(job.scorer.rows),
            shipped=job.runtime.shipped if is_shipped else None,
            quantisation=self._shipped.quantisation if self._shipped else None,
            scale=order.scale,
            baselines=preparation.baselines,
            spec=job.spec.model_dump(mode="json"),
            warnings=[*preparation.warnings, _UNVERIFIED, *([_PREDICTED] if timing.predicted else [])],
        )

    def _remove_model_files(self) -> None:
        for path in self._out.glob("*"):
            if path.name != STATE_FILE:
                path.unlink()


def _may_win(goal_check: GoalCheck, ours: TrialScore, rivals: list[TrialScore]) -> bool:
    """With `max_drop` alone, later results change which is best, but it will diverge least for its cost."""
    if goal_check.limit is not None:
        return not any(dominates((rival.cost, rival.divergence), (ours.cost, ours.divergence)) for rival in rivals)
    is_only_unharmed = not ours.is_harmful and all(rival.is_harmful for rival in rivals)
    return is_only_unharmed or all(goal_check.rank(ours) < goal_check.rank(rival) for rival in rivals)


def _is_on_front(ours: TrialScore, rivals: list[TrialScore]) -> bool:
    return not any(dominates((rival.cost, rival.drop), (ours.cost, ours.drop)) for rival in rivals)
