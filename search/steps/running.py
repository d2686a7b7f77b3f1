"""One rung of one trial."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

from pruning.checkpoint import MODEL_FILE, load_weights, write_checkpoint
from pruning.graph.shrink import Cut
from pruning.scoring import Score
from pruning.timing.lock import seconds_waited
from pruning.training.distil import DistilConfig, distil
from search.goals import GoalCheck, dominates
from search.records import CurvePoint, Preparation, RunRequest, RunResult, Timing, TrialScore
from search.space import Space
from search.steps import shipping
from search.steps.prepared_job import PreparedJob
from search.steps.reports import Counts, write_report
from search.steps.shipping import Shipped
from search.steps.stopwatch import LONG, length_after

_UNVERIFIED = "These figures are the search's own, on the validation data. They have not been verified on test data."
_PREDICTED = "The latency is the cost model's prediction: this trial was not built and timed."


def run_rung(
    job: PreparedJob, preparation: Preparation, order: RunRequest, previous: Path | None, out: Path
) -> RunResult:
    start, waited = time.monotonic(), seconds_waited()
    space, goal_check, notes = preparation.space, GoalCheck.of(job.spec, preparation), order.notes
    costs, encoded = space.costs_at(order.scale), space.encode(order)
    counts = Counts(round(float(costs.macs(*encoded))), round(float(costs.params(*encoded))))

    cut = _starting_point(job, space, order, previous)
    curve = _fine_tune(job, order, cut) if order.rung else []
    score, shipped = _score(job, order, cut, out)
    if notes.divergence is not None and score.divergence > notes.divergence:
        job.context.progress(f"Fine-tuning did not help trial {order.trial}, so it keeps its earlier weights")
        cut = _starting_point(job, space, order, previous)
        score, shipped = _score(job, order, cut, out)
    scored = score.comparison

    def standing(timing: Timing) -> TrialScore:
        size_mb = shipped.size_mb if shipped else notes.size_mb
        cost = goal_check.cost(counts.macs, counts.params, timing, size_mb)
        return TrialScore(cost, score.divergence, scored.drop, scored.drop_bound, size_mb)

    timing = notes.timing
    is_contender = timing is None or order.rung > 0 or _is_best(goal_check, standing(timing), notes.rivals)
    if timing is None or (order.timed and (shipped or (is_contender and space.cost == "latency"))):
        # A contender's speed decides the job, so it is timed on the file to ship and not on a draft.
        if not shipped and (job.runtime.builds_slowly or (order.rung and job.runtime.shipped != MODEL_FILE)):
            shipped = shipping.build(job, cut.network, order.precision, out)
        length = LONG if order.rung else length_after(time.monotonic() - start)
        if shipped:
            timing = job.stopwatch.time_files(out, length)
        else:
            job.stopwatch.overhead_ms = space.call_overhead_ms
            timing = job.stopwatch.time_draft(job.source(cut.network), length)

    ours = standing(timing)
    has_files = order.rung > 0 or _is_best(goal_check, ours, notes.rivals) or _is_on_front(ours, notes.rivals)
    if has_files:
        write_checkpoint(cut, job.dense, job.spec.cuts.sparsity, out, order.scale, job.splits.train.image_inputs)
        is_shipped = (out / job.runtime.shipped).exists()
        write_report(
            out,
            Counts(preparation.dense.macs, preparation.dense.params, preparation.dense.size_mb),
            replace(counts, size_mb=job.runtime.size_mb(out) if is_shipped else None),
            timing,
            scored,
            job.splits.task,
            trial=order.trial,
            goal_met=goal_check.meets(ours),
            verified=False,
            samples=len(job.scorer.rows),
            shipped=job.runtime.shipped if is_shipped else None,
            quantisation=shipped.quantisation if shipped else None,
            scale=order.scale,
            baselines=preparation.baselines,
            spec=job.spec.model_dump(mode="json"),
            warnings=[*preparation.warnings, _UNVERIFIED, *([_PREDICTED] if timing.predicted else [])],
        )
    return RunResult(
        metric=scored.metric,
        drop=scored.drop,
        drop_bound=scored.drop_bound,
        divergence=score.divergence,
        macs=counts.macs,
        params=counts.params,
        timing=timing if order.timed else None,
        size_mb=shipped.size_mb if shipped else None,
        quantisation=shipped.quantisation if shipped else None,
        curve=curve,
        has_files=has_files,
        seconds=time.monotonic() - start,
        lock_wait_seconds=seconds_waited() - waited,
    )


def _starting_point(job: PreparedJob, space: Space, order: RunRequest, previous: Path | None) -> Cut:
    cut = job.cutter.cut(order.plan)
    if previous is not None:
        load_weights(cut.network, previous)
    elif not space.is_uncut(order.plan.model_copy(update={"scale": 1})):
        job.cutter.repair(cut, order.plan, job.calibration)
    return replace(cut, network=job.rescaled(cut.network, order.scale))


def _score(job: PreparedJob, order: RunRequest, cut: Cut, out: Path) -> tuple[Score, Shipped | None]:
    """A float file computes what its network does, so only an int8 one has to be scored itself."""
    shipped = None
    if order.precision.is_int8 or (job.builds_every_trial and order.timed):
        shutil.rmtree(out, ignore_errors=True)
        shipped = shipping.build(job, cut.network, order.precision, out)
    score = shipping.score_files(job, out, job.scorer) if order.precision.is_int8 else job.scorer.score(cut.network)
    return score, shipped


def _fine_tune(job: PreparedJob, order: RunRequest, cut: Cut) -> list[CurvePoint]:
    length = f"{order.steps} steps" if order.steps else f"{order.seconds:.0f} s"
    job.context.progress(f"Fine-tuning trial {order.trial} for {length}")
    job.calibration.make_room()
    config = DistilConfig(
        data=job.splits.train,
        task=job.splits.task,
        batch=job.effort.training_batch,
        seconds=order.seconds,
        steps=order.steps,
        seed=job.spec.seed + order.index,
        masked=job.cutter.masked(order.plan),
    )
    points = distil(job.analysis, cut, config)
    return [CurvePoint(step=step, seconds=seconds, loss=loss) for step, seconds, loss in points]


def _is_best(goal_check: GoalCheck, ours: TrialScore, rivals: list[TrialScore]) -> bool:
    return all(goal_check.rank(ours) < goal_check.rank(rival) for rival in rivals)


def _is_on_front(ours: TrialScore, rivals: list[TrialScore]) -> bool:
    return not any(dominates((rival.cost, rival.drop), (ours.cost, ours.drop)) for rival in rivals)
