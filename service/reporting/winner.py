"""The best trial beside the others: why it won, and how its test figures relate to its validation figures."""

import math
from collections.abc import Callable, Sequence

from prunery._verdicts import Verdict
from search.goals import GoalCheck
from search.record import Record
from search.records import Preparation, TrialScore
from search.report import Report
from search.spec import Goal, JobSpec
from search.trials import Trial
from service.reporting.wording import counted, data_name, figure, loss
from service.schemas import JobTrial

# Two drops differ widely when they are this far apart, and also this share of the larger. Less is usual noise.
_WIDE_GAP, _WIDE_GAP_SHARE = 1.0, 0.5
_COST_NAMES = {"latency": "latency", "macs": "MACs", "params": "parameters", "size": "file size"}


def why_it_won(spec: JobSpec, preparation: Preparation, trials: Sequence[JobTrial], report: Report) -> str:
    """The part of `GoalCheck.rank` that decided, with the figures of the winner and of its nearest rival."""
    check = GoalCheck.of(spec, preparation)
    scores = {trial.number: score for trial in trials if (score := _score(check, trial))}
    if (winner := report.trial) is None or winner not in scores:
        return ""
    meeting = [trial.number for trial in trials if trial.goal_met and trial.number in scores]
    reaching = [number for number, score in scores.items() if not check.shortfall(score)]

    def compared(among: list[int], value: Callable[[TrialScore], float], show: Callable[[float], str]) -> str:
        has = f"Trial {winner} has {show(value(scores[winner]))}"
        rival = min((number for number in among if number != winner), key=lambda n: value(scores[n]), default=None)
        if rival is None:
            return f"{has}, and no other trial qualifies."
        has_overtaken = report.verified and value(scores[rival]) < value(scores[winner])
        return f"{has}; trial {rival} has {show(value(scores[rival]))}{', but was not verified' * has_overtaken}."

    cost, own = _COST_NAMES[check.cost_name], next(trial for trial in trials if trial.number == winner)
    if winner in reaching and not own.goal_met and any(result.goal_met for result in own.results):
        return (
            f"Trial {winner} met the goal on the validation data earlier in its training, and those weights are the "
            "result. The plots and the trials show its later figures, which miss it."
        )
    if check.cost_goal and winner in reaching:
        among, which = (meeting, "meet the goal") if winner in meeting else (reaching, f"reach the {cost} asked for")
        harmful = {trial.number for trial in trials if trial.harmed}
        if winner not in harmful and harmful.intersection(among):
            among, which = [number for number in among if number not in harmful], f"{which} and harm no part"
        sure = [number for number in among if check.surely_reaches(scores[number])]
        if winner in sure and sure != among:
            among, which = sure, f"{which}, with room for timing noise,"
        return (
            f"Among the trials that {which} on the validation data, the lowest divergence from the dense model's "
            f"outputs wins, since it is far less noisy than {preparation.metric_name}. "
            + "A fine-tuned trial's is scaled by what it gained on the labels. " * (own.label_factor != 1)
            + compared(among, lambda score: score.divergence, figure)
        )
    if check.cost_goal:
        return f"No trial with files reaches the {cost} asked for, and trial {winner} comes nearest."
    if check.max_drop_alone is not None and winner in meeting:
        rule = f"Among the trials that meet the goal on the validation data, the least {cost} wins. "
        return rule + compared(meeting, lambda score: score.cost, lambda share: f"{share:.1%} of the dense model's")
    if check.max_drop_alone is not None:
        return (
            "No trial's drop is surely within the limit on the validation data with no part harmed, "
            f"and trial {winner} comes nearest."
        )
    return (
        f"With no goal, the knee of the trade-off wins: of the most fine-tuned trials, the one that saves most {cost} "
        f"for its divergence from the dense model's outputs. Trial {winner} has {figure(scores[winner].divergence)}."
    )


def wide_gap(preparation: Preparation, trials: Sequence[Trial], report: Report) -> str:
    """Empty unless the winner's drop on the test data is far from the one that the plots show."""
    searched = next((trial.drop for trial in trials if trial.number == report.trial), None)
    if not report.verified or searched is None or report.drop is None:
        return ""
    if not abs(searched - report.drop) >= max(_WIDE_GAP, _WIDE_GAP_SHARE * max(abs(searched), abs(report.drop))):
        return ""
    rows = counted(preparation.samples["validation"], "validation sample")
    return (
        f"The plots and the trials show {loss(searched, report.higher_is_better)} on {rows}, against "
        f"{loss(report.drop, report.higher_is_better)} on the test data. Trust the test figure: the validation samples "
        "may be too few, differ from the test samples, or be ones that the dense model was trained on."
    )


class ExportedFields(Record):
    """What the CSV and the study say of a trial beside its own figures."""

    best: bool
    goal_met: bool | None
    """None without a goal."""
    goal_judged_on: str | None
    """`test` for the verified winner. The best trial's `goal_met` is always the report's."""
    scored_on: str | None
    """The data behind `metric`, `drop`, `divergence` and `dense_metric`."""
    dense_metric: float | None = None
    dense_macs: int | None = None
    dense_params: int | None = None
    dense_latency_ms: float | None
    """As timed in alternation with this trial."""
    test_metric: float | None = None
    test_dense_metric: float | None = None
    test_drop: float | None = None
    verified_speedup: float | None = None
    conclusive: bool | None = None
    samples_to_settle: int | None = None
    verdict: Verdict | None = None
    """Only the verified winner has one."""
    harmed: str | None = None
    """The names of the parts that it harms, on the data of `goal_judged_on`."""


def exported_fields(
    trial: Trial, spec: JobSpec, preparation: Preparation | None, report: Report | None
) -> ExportedFields:
    data = None if trial.metric is None else "validation"
    fields = ExportedFields(
        best=report is not None and report.trial == trial.number,
        goal_met=trial.goal_met,
        goal_judged_on=data,
        scored_on=data,
        harmed="; ".join(trial.harmed) or None,
        dense_latency_ms=trial.timing.dense_latency_ms if trial.timing else None,
    )
    if preparation:
        dense = preparation.dense
        fields.dense_metric, fields.dense_macs, fields.dense_params = dense.metric, dense.macs, dense.params
    if report and fields.best:
        fields.goal_met, fields.goal_judged_on = report.goal_met, data_name(report)
    if report and fields.best and report.verified:
        fields.test_metric, fields.test_dense_metric = report.pruned.metric, report.dense.metric
        fields.test_drop, fields.verified_speedup = report.drop, report.speedup
        fields.conclusive, fields.samples_to_settle = report.conclusive, report.samples_to_settle
        fields.verdict = report.verdict
        fields.harmed = "; ".join(part.name for part in report.parts if part.harmed) or None
    if spec.goal == Goal():
        fields.goal_met = fields.goal_judged_on = None
    return fields


def _score(check: GoalCheck, trial: Trial) -> TrialScore | None:
    """Without the bound on the drop, which a trial does not record. Its `goal_met` has that verdict."""
    if trial.timing is None or trial.divergence is None or trial.drop is None:
        return None
    cost = check.cost(trial.macs or 0, trial.params or 0, trial.timing, trial.size_mb)
    return TrialScore(cost, trial.divergence * trial.label_factor, trial.drop, math.nan, trial.size_mb)
