"""From a job's runs to its trials, its front and its best. Importing this does not import torch."""

import math
from collections.abc import Iterable, Sequence

from search.fine_tunes import fine_tunes, passed_over
from search.goals import GoalCheck, knee_score
from search.policy.drop_estimates import drop_bounds
from search.records import Preparation, Run, RunRequest, Timing, Trial, TrialScore
from search.spec import JobSpec

_FIGURES = ("metric", "drop", "divergence", "macs", "params", "quantisation", "harmed")


def trial_of(spec: JobSpec, preparation: Preparation, runs: Sequence[Run]) -> Trial:
    """A trial that has a result keeps it, whatever becomes of a later rung."""
    runs = sorted(runs, key=lambda run: run.order.index)
    done = [run for run in runs if run.status == "succeeded" and run.outcome]
    passed = passed_over(runs)
    results = [run for run in done if run.order.index not in passed]
    # A fine-tune that gained nothing repeats an earlier run's figures, and leaves the files with that run.
    shown = min(reversed(results), key=_preference, default=runs[-1])
    order, outcome = shown.order, shown.outcome
    trial = Trial(
        number=order.trial,
        status=shown.status,
        rung=(done or runs)[-1].order.rung,
        origin=order.origin,
        ratios=order.ratios,
        widths=order.widths,
        dropped=order.dropped,
        precision=order.precision,
        scale=order.scale,
        error=runs[-1].error,
    )
    if not done or outcome is None:
        return trial
    goal_check, timing = GoalCheck.of(spec, preparation), latest_timings(done)[order.trial]
    figures = {name: getattr(outcome, name) for name in _FIGURES}
    score = standings(goal_check, done)[order.index]
    tunes = [tune for tune in fine_tunes(done) if tune.curve]
    # The curve is that of the fine-tune under way, or else of the one that gave the figures.
    curves = [tune.curve for tune in sorted(tunes, key=lambda tune: (tune.is_under_way, shown in tune.slices))]
    return trial.model_copy(
        update={
            **figures,
            "run": order.index,
            "training": order.training,
            "label_factor": outcome.label_factor,
            "curve": curves[-1] if curves else outcome.curve,
            "latency_ms": timing.latency_ms,
            "speedup": timing.speedup,
            "timing": timing,
            "size_mb": score.size_mb,
            "goal_met": goal_check.meets(score),
            "seconds": sum(run.outcome.seconds for run in done if run.outcome),
        }
    )


def _preference(run: Run) -> tuple[float, bool]:
    return (run.outcome.loss, not run.outcome.has_files) if run.outcome else (math.inf, True)


def allocated_standings(trials: Sequence[Run], table: dict[int, TrialScore]) -> list[TrialScore]:
    """Without the baselines, whose drops say little about what the allocator's plans lose at that cost."""
    return [
        table[run.order.index]
        for run in trials
        if run.order.index in table and run.order.origin not in ("uniform", "int8")
    ]


def latest_timings(runs: Iterable[Run]) -> dict[int, Timing]:
    """By trial. Later rungs time for longer, and were not picked for a lucky figure."""
    return {run.order.trial: run.outcome.timing for run in runs if run.outcome and run.outcome.timing}


def latest_sizes(runs: Iterable[Run]) -> dict[int, float]:
    """By trial, for those whose file has been built."""
    return {run.order.trial: run.outcome.size_mb for run in runs if run.outcome and run.outcome.size_mb}


def standings(goal_check: GoalCheck, runs: Sequence[Run]) -> dict[int, TrialScore]:
    """By run index, for the runs that are results."""
    timings, sizes, passed = latest_timings(runs), latest_sizes(runs), passed_over(runs)
    results = [run for run in runs if run.status == "succeeded" and run.outcome and run.order.index not in passed]
    estimates = {} if goal_check.goal.max_drop is None else drop_bounds(results, goal_check.goal.max_drop)
    return {
        run.order.index: TrialScore(
            goal_check.cost(result.macs, result.params, timings[run.order.trial], sizes.get(run.order.trial)),
            result.loss,
            result.drop,
            estimates.get(run.order.index, result.drop_bound),
            sizes.get(run.order.trial),
            bool(result.harmed),
        )
        for run in results
        if (result := run.outcome)
    }


def best_run(spec: JobSpec, preparation: Preparation, runs: Sequence[Run]) -> int | None:
    goal_check = GoalCheck.of(spec, preparation)
    table = standings(goal_check, runs)
    orders = [run.order for run in runs if run.order.index in table and run.outcome and run.outcome.has_files]
    if not orders:
        return None
    if goal_check.target or spec.goal.max_drop is not None:
        # A file that harms a part is of no use, however near it comes to the cost goal.
        indices = (order.index for order in reversed(orders))
        return min(indices, key=lambda index: (table[index].is_harmful, goal_check.rank(table[index])))
    # The knee is chosen among the trials that were trained furthest, each with its best files.
    latest = _best_by_trial(orders, table)
    rungs = dict(sorted((run.order.trial, run.order.rung) for run in runs if run.order.index in table))
    top, among = max(rungs[trial] for trial in latest), list(table.values())
    furthest = [index for trial, index in latest.items() if rungs[trial] == top]
    return max(reversed(furthest), key=lambda index: knee_score(table[index], among))


def _best_by_trial(orders: Iterable[RunRequest], table: dict[int, TrialScore]) -> dict[int, int]:
    return {order.trial: order.index for order in sorted(orders, key=lambda order: -table[order.index].divergence)}


def front(spec: JobSpec, preparation: Preparation, trials: Iterable[Trial]) -> list[int]:
    """The trials that no other beats on both the metric and the job's cost, cheapest first."""
    goal_check = GoalCheck.of(spec, preparation)
    return undominated(
        {
            trial.number: (goal_check.cost(trial.macs or 0, trial.params or 0, trial.timing, trial.size_mb), trial.drop)
            for trial in trials
            if trial.timing and trial.drop is not None
        }
    )


def undominated(points: dict[int, tuple[float, float]]) -> list[int]:
    found: list[int] = []
    for key in sorted(points, key=lambda key: (points[key], key)):
        if not found or points[key][1] < points[found[-1]][1]:
            found.append(key)
    return found


def worth_keeping(spec: JobSpec, preparation: Preparation, runs: Sequence[Run]) -> set[int]:
    """The best, the front and the finalists."""
    table = standings(GoalCheck.of(spec, preparation), runs)
    results = [run for run in runs if run.order.index in table]
    latest = {trial: table[index] for trial, index in _best_by_trial((run.order for run in results), table).items()}
    trials = set(undominated({trial: (score.cost, score.drop) for trial, score in latest.items()}))
    trials |= {run.order.trial for run in results if run.order.rung == 2}
    with_files = _best_by_trial((run.order for run in results if run.outcome and run.outcome.has_files), table)
    kept = {index for trial, index in with_files.items() if trial in trials}
    best = best_run(spec, preparation, runs)
    return kept if best is None else kept | {best}
