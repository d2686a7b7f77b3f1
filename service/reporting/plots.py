"""What the plots show, as plain data: the browser draws it with Plotly, and report.html as SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from search.records import Baseline, Figures, Preparation
from search.spec import Goal, JobSpec
from service.reporting.wording import goal_text, metric_label, params_label, precision_label
from service.schemas import JobPreparation, JobTrial, TrialResult

# The name on each cost's switch, and the title of its axis.
_AXES = {
    "speedup": ("Speed-up", "Speed-up over dense (x)"),
    "latency_ms": ("Latency", "Latency (ms)"),
    "macs": ("MACs", "MACs kept (%)"),
    "params": ("Parameters", "Parameters kept (%)"),
    "size_mb": ("File size", "File size (MB)"),
}
_SMALL_DROP = 1.0


@dataclass(frozen=True)
class _BestSoFar:
    """What "best so far" means under one goal."""

    label: str
    rule: str
    qualifies: Callable[[TrialResult], bool]
    score: Callable[[TrialResult], float | None]
    higher_is_better: bool = True


def goal_axis(spec: JobSpec) -> str:
    if not spec.cuts.saves_work:
        return "params"
    return next((axis for axis in _AXES if getattr(spec.goal, axis)), "speedup")


def axis_names(spec: JobSpec) -> dict[str, str]:
    """The costs that this job's trials can be plotted against."""
    is_offered = {"latency_ms": spec.goal.latency_ms, "size_mb": spec.goal.size_mb or spec.precision != "float"}
    return {axis: name for axis, (name, _) in _AXES.items() if is_offered.get(axis, True)}


def tradeoff(
    spec: JobSpec, preparation: Preparation | JobPreparation, trials: Sequence[JobTrial], best: int | None
) -> dict[str, Any]:
    """Every scored trial against the dense model. MACs and parameters are percentages of the dense model's."""
    goal, dense, axes = spec.goal, preparation.dense, axis_names(spec)
    limits = goal.model_dump() | {"macs": goal.macs and goal.macs * 100, "params": goal.params and goal.params * 100}
    points = [
        {
            "number": trial.number,
            "fine_tuned": trial.fine_tuned,
            "metric": trial.metric,
            "divergence": trial.divergence if _finite(trial.divergence) else None,
            "speedup": trial.speedup,
            "macs": _percent(trial.macs, dense.macs),
            "params": _percent(trial.params, dense.params),
            "latency_ms": trial.latency_ms,
            "size_mb": trial.size_mb,
            "precision": precision_label(trial) if spec.precision != "float" else None,
            "predicted": bool(trial.timing and trial.timing.predicted),
            "front": trial.on_front,
            "uniform": trial.origin == "uniform",
        }
        for trial in trials
        if _finite(trial.metric)
    ]
    alone = preparation.baselines.get("int8")
    return {
        "label": metric_label(preparation.metric_name),
        "higher_is_better": preparation.higher_is_better,
        "axes": {axis: _AXES[axis][1].replace("Parameters", params_label(spec)) for axis in axes},
        "axis": goal_axis(spec),
        "front_axes": [axis for axis in axes if _is_front_along(axis, points, preparation.higher_is_better)],
        "dense": _uncut("Dense", dense, 1),
        "int8": _uncut("int8 alone", alone, alone.speedup) if alone and _finite(alone.metric) else None,
        "goal": {"metric": _metric_limit(goal, preparation)} | {axis: limits[axis] for axis in axes},
        "best": best,
        "points": points,
    }


def history(goal: Goal, preparation: JobPreparation, trials: Sequence[JobTrial]) -> dict[str, Any]:
    """Every result in order of arrival, with the best score so far among those that meet the goal."""
    best = _best_so_far(goal, preparation)
    better = max if best.higher_is_better else min
    points: list[dict[str, Any]] = []
    record = None
    results = [(trial.number, result) for trial in trials for result in trial.results]
    for number, result in sorted(results, key=lambda pair: pair[1].elapsed_seconds):
        score = best.score(result)
        if not _finite(score):
            continue
        if best.qualifies(result):
            record = score if record is None else better(record, score)
        points.append({"number": number, "seconds": result.elapsed_seconds, "score": score, "record": record})
    return {"label": best.label, "rule": best.rule, "points": points}


def curves(trials: Sequence[JobTrial], training: Sequence[int] = ()) -> list[dict[str, Any]]:
    return [
        {
            "number": trial.number,
            "training": trial.number in training,
            "steps": [point.step for point in trial.curve],
            "losses": [point.loss if _finite(point.loss) else None for point in trial.curve],
        }
        for trial in trials
    ]


def _uncut(name: str, figures: Figures | Baseline, speedup: float) -> dict[str, Any]:
    measured = figures.model_dump(include={"metric", "latency_ms", "size_mb"})
    return measured | {"name": name, "speedup": speedup, "macs": 100, "params": 100}


def _best_so_far(goal: Goal, preparation: JobPreparation) -> _BestSoFar:
    if any(getattr(goal, axis) for axis in _AXES):
        return _BestSoFar(
            metric_label(preparation.metric_name),
            "The line follows the best trial that meets the goal.",
            lambda result: bool(result.goal_met),
            lambda result: result.metric,
            preparation.higher_is_better,
        )
    if goal.max_drop is not None:
        rule = "The line follows the fastest trial that meets the goal."
        return _BestSoFar("Speed-up (x)", rule, lambda result: bool(result.goal_met), lambda result: result.speedup)
    limit = goal_text(Goal(max_drop=_SMALL_DROP), preparation.higher_is_better).lower()
    return _BestSoFar(
        "Speed-up (x)",
        f"The line follows the fastest of the trials that {limit}.",
        lambda result: result.drop is not None and result.drop <= _SMALL_DROP,
        lambda result: result.speedup,
    )


def _is_front_along(axis: str, points: list[dict[str, Any]], higher_is_better: bool) -> bool:
    """Whether the Pareto front is monotonic on this axis. It is computed for one cost, and may zigzag on another."""
    front = sorted((point for point in points if point["front"]), key=lambda point: point["metric"])
    costs = [point[axis] for point in front if point[axis] is not None]
    return costs == sorted(costs, reverse=(axis == "speedup") == higher_is_better)


def _metric_limit(goal: Goal, preparation: Preparation | JobPreparation) -> float | None:
    dense = preparation.dense.metric
    if goal.max_drop is None or dense is None:
        return None
    return dense - goal.max_drop if preparation.higher_is_better else dense * (1 + goal.max_drop / 100)


def _percent(part: int | None, whole: int) -> float | None:
    return None if part is None or not whole else round(100 * part / whole, 3)


def _finite(value: float | None) -> TypeGuard[float]:
    """A fine-tune that diverged leaves NaN, which JSON cannot carry."""
    return value is not None and math.isfinite(value)
