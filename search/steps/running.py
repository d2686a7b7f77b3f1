"""One rung of one trial."""

import time
from pathlib import Path

from pruning.checkpoint import load_weights, write_checkpoint
from pruning.graph.shrink import Cut
from pruning.scoring import Score
from pruning.timing.lock import seconds_waited
from pruning.training.distil import DistilConfig, distil
from search.goals import GoalCheck, dominates
from search.records import CurvePoint, Preparation, RunRequest, RunResult, TrialScore
from search.steps.prepared_job import PreparedJob
from search.steps.reports import Counts, write_report
from search.steps.stopwatch import LONG, SHORT

_UNVERIFIED = "These figures are the search's own, on the validation data. They have not been verified on test data."


def run_rung(
    job: PreparedJob, preparation: Preparation, order: RunRequest, previous: Path | None, out: Path
) -> RunResult:
    start, waited = time.monotonic(), seconds_waited()
    space, goal_check = preparation.space, GoalCheck.of(job.spec, preparation)
    cut, timing = _starting_point(job, order, previous), order.notes.timing
    if order.timed or timing is None:
        job.stopwatch.overhead_ms = space.call_overhead_ms
        timing = job.stopwatch.time(cut.network, LONG if order.rung else SHORT)

    curve: list[CurvePoint] = []
    if order.rung == 0:
        score = job.scorer.score(cut.network)
    else:
        curve, score = _fine_tune(job, order, cut)
        if order.notes.divergence is not None and score.divergence > order.notes.divergence:
            job.context.progress(f"Fine-tuning did not help trial {order.trial}, so it keeps its earlier weights")
            cut = _starting_point(job, order, previous)
            score = job.scorer.score(cut.network)

    scored = score.comparison
    macs, params = (round(float(count(*space.encode(order.plan)))) for count in (space.costs.macs, space.costs.params))
    ours = TrialScore(goal_check.cost(macs, params, timing.speedup), score.divergence, scored.drop, scored.drop_bound)
    has_files = order.rung > 0 or _stands_out(goal_check, ours, order.notes.rivals)
    if has_files:
        write_checkpoint(cut, job.dense, job.spec.cuts.sparsity, out)
        write_report(
            out,
            Counts(preparation.dense.macs, preparation.dense.params),
            Counts(macs, params),
            timing,
            scored,
            job.splits.task,
            trial=order.trial,
            goal_met=goal_check.meets(ours.cost, ours.drop_bound),
            verified=False,
            samples=len(job.scorer.rows),
            spec=job.spec.model_dump(mode="json"),
            warnings=[*preparation.warnings, _UNVERIFIED],
        )
    return RunResult(
        metric=scored.metric,
        drop=scored.drop,
        drop_bound=scored.drop_bound,
        divergence=score.divergence,
        macs=macs,
        params=params,
        timing=timing if order.timed else None,
        curve=curve,
        has_files=has_files,
        seconds=time.monotonic() - start,
        lock_wait_seconds=seconds_waited() - waited,
    )


def _starting_point(job: PreparedJob, order: RunRequest, previous: Path | None) -> Cut:
    cut = job.cutter.cut(order.plan)
    if previous is None:
        job.cutter.repair(cut, order.plan, job.calibration)
    else:
        load_weights(cut.network, previous)
    return cut


def _fine_tune(job: PreparedJob, order: RunRequest, cut: Cut) -> tuple[list[CurvePoint], Score]:
    length = f"{order.steps} steps" if order.steps else f"{order.seconds:.0f} seconds"
    job.context.progress(f"Fine-tuning trial {order.trial} for {length}")
    job.calibration.make_room()
    lesson = DistilConfig(
        data=job.splits.train,
        task=job.splits.task,
        batch=job.effort.training_batch,
        seconds=order.seconds,
        steps=order.steps,
        seed=job.spec.seed + order.index,
        masked=job.cutter.masked(order.plan),
    )
    points = distil(job.analysis, cut, lesson)
    curve = [CurvePoint(step=step, seconds=seconds, loss=loss) for step, seconds, loss in points]
    return curve, job.scorer.score(cut.network)


def _stands_out(goal_check: GoalCheck, ours: TrialScore, rivals: list[TrialScore]) -> bool:
    """Whether it is the best so far, or on the front."""
    is_best = all(goal_check.rank(ours) < goal_check.rank(rival) for rival in rivals)
    return is_best or not any(dominates((rival.cost, rival.drop), (ours.cost, ours.drop)) for rival in rivals)
