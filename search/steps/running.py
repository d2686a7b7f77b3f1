"""One rung of one trial."""

import time
from pathlib import Path

from pruning.checkpoint import load_weights, write_checkpoint
from pruning.graph.shrink import Cut
from pruning.scoring import Score
from pruning.timing.lock import seconds_waited
from pruning.training.distil import DistilConfig, distil
from search.goals import GoalCheck, TrialScore, dominates
from search.records import CurvePoint, Preparation, Report, RunRequest, RunResult, Timing
from search.space import Space
from search.steps.prepared_job import PreparedJob
from search.steps.reports import figures, write_report
from search.steps.stopwatch import LONG, SHORT

_UNVERIFIED = "These figures are the search's own, on the validation data. They have not been verified on test data."


def run_order(
    job: PreparedJob, preparation: Preparation, order: RunRequest, previous: Path | None, out: Path
) -> RunResult:
    start, waited = time.monotonic(), seconds_waited()
    space, goal_check = Space.model_validate(preparation.space), GoalCheck.of(job.spec, preparation)
    cut = _starting_point(job, order, previous)
    if order.timed:
        job.stopwatch.overhead_ms = space.call_overhead_ms
        timing = job.stopwatch.time(cut.network, LONG if order.rung else SHORT)
    else:
        timing = Timing.model_validate(order.notes["timing"])

    curve: list[CurvePoint] = []
    if order.rung == 0:
        score = job.scorer.score(cut.network)
    else:
        curve, score = _fine_tune(job, order, cut)
        if score.divergence > order.notes["divergence"]:
            job.context.progress(f"Fine-tuning did not help trial {order.trial}, so it keeps its earlier weights")
            cut = _starting_point(job, order, previous)
            score = job.scorer.score(cut.network)

    plan, scored = space.plan(order.widths, order.dropped), score.comparison
    macs, params = (round(float(count(plan.widths, plan.dropped))) for count in (space.costs.macs, space.costs.params))
    trial_score = TrialScore(
        goal_check.cost(macs, params, timing.speedup), score.divergence, scored.drop, scored.drop_bound
    )
    has_files = order.rung > 0 or _stands_out(
        goal_check, trial_score, [TrialScore(**rival) for rival in order.notes["rivals"]]
    )
    if has_files:
        write_checkpoint(cut, job.dense, job.spec.cuts.sparsity, out)
        report = Report(
            trial=order.trial,
            goal_met=goal_check.meets(trial_score.cost, trial_score.drop_bound),
            verified=False,
            metric_name=preparation.metric_name,
            higher_is_better=preparation.higher_is_better,
            samples=len(job.scorer.rows),
            spec=job.spec.model_dump(mode="json"),
            warnings=[*preparation.warnings, _UNVERIFIED],
            **figures(scored, timing, (preparation.dense.macs, preparation.dense.params), (macs, params)),
        )
        write_report(report, out)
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
    cut = job.cutter.cut(order.widths, order.dropped)
    if previous is None:
        job.cutter.repair(cut, order.widths, job.calibration)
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
        masked=job.cutter.masked(order.widths),
    )
    points = distil(job.analysis, cut, lesson)
    curve = [CurvePoint(step=step, seconds=seconds, loss=loss) for step, seconds, loss in points]
    return curve, job.scorer.score(cut.network)


def _stands_out(goal_check: GoalCheck, trial_score: TrialScore, rivals: list[TrialScore]) -> bool:
    """Whether it is the best so far, or on the front."""
    is_best = all(goal_check.rank(trial_score) < goal_check.rank(rival) for rival in rivals)
    return is_best or not any(
        dominates((rival.cost, rival.drop), (trial_score.cost, trial_score.drop)) for rival in rivals
    )
