"""What a job does next: aim at the goal, let Optuna explore, train the best, and verify. It imports no torch.

Extending a job starts another round of the same, which knows every earlier result.
"""

import math

from search.fine_tunes import leading_fine_tune
from search.policy.aiming import aim, measure
from search.policy.cutting import Cutting
from search.policy.exploring import best_params, explore
from search.policy.slicing import next_slice
from search.policy.standings import best_run
from search.policy.state import SearchState
from search.policy.training import contenders, expected_drop, next_fine_tune, recoverable_drop
from search.runs import Finish, Step, Wait
from search.spec import MAX_TRIALS

_AIMING_SHARE, _EXPLORING_SHARE, SHARE_WITH_A_TRIAL_BUDGET = 0.6, 0.1, 0.45
"""Of a round's time, by when each must be over. Fine-tuning all but erases what more exploring would gain."""
_SHARE_WHILE_SHORT = 1.1
"""For aiming, while no trial reaches the cost goal. No fine-tune would change that."""
_MOST_FAILURES = 4
"""Failed trials with no success, after which a round gives them up."""
_TRIALS_AGAINST_ROUNDING = 4
"""Trials in which another scheme may beat an uncut model that meets the goal."""
_NEAR_MAX_DROP, _MOST_RECUTS = 0.8, 2
"""Before its second turn a job cuts again, unless a trial is expected to use this share of `max_drop`."""


def decide(state: SearchState) -> Step | Wait | Finish:
    if tune := next((tune for tune in state.own_fine_tunes if tune.saved is not None and not tune.is_open), None):
        return next_slice(state, tune)
    is_searching = not state.own_fine_tunes and not _resumes_training(state)
    if step := _new_trial(state) if is_searching else _recut(state):
        return step
    open_runs = [run for run in state.runs.values() if run.is_open]
    if state.repaired and not any(run.step.is_timed for run in open_runs):
        step = (measure(state) if is_searching else None) or (next_fine_tune(state) if state.spec.fine_tune else None)
    return step or (Wait() if open_runs else Finish(winner=best_run(state)))


def _new_trial(state: SearchState) -> Step | None:
    trials, cutting = state.spec.budget.trials, Cutting(state)
    if len(state.cuts) >= (trials or MAX_TRIALS):
        return None
    if state.uncut_wins and (len(state.space.schemes) == 1 or len(state.cuts) >= _TRIALS_AGAINST_ROUNDING):
        return None
    if not state.repaired:
        has_given_up = sum(run.status == "failed" for run in state.own_runs) >= _MOST_FAILURES
        is_late = state.elapsed >= state.end and any(run.is_open for run in state.own_runs)
        return None if has_given_up or is_late else aim(cutting) or explore(cutting)
    spent = (state.elapsed + state.trial_seconds - state.round.start) / max(state.end - state.round.start, 1e-9)
    exploring = (SHARE_WITH_A_TRIAL_BUDGET if trials else _EXPLORING_SHARE) if state.spec.fine_tune else 1
    is_short = all(map(state.goal_check.shortfall, state.repaired.values()))
    step = aim(cutting) if spent <= max(_SHARE_WHILE_SHORT if is_short else _AIMING_SHARE, exploring) else None
    return step or (explore(cutting) if spent <= exploring else None)


def _recut(state: SearchState) -> Step | None:
    """With `max_drop` alone, the best plan at the depth that the first turn of training has shown to be recoverable."""
    max_drop, tunes = state.goal_check.max_drop_alone, state.own_fine_tunes
    if max_drop is None or state.spec.budget.trials or not 0 < len(tunes) <= state.slots:
        return None
    has_time = state.trial_seconds * 2 * _MOST_RECUTS < state.end - state.elapsed
    made = sum(cut.index > tunes[0].step.slice.first for cut in state.cuts)
    if made >= _MOST_RECUTS or not has_time or any(run.is_open for run in state.own_runs):
        return None
    if _NEAR_MAX_DROP * max_drop <= expected_drop(state, contenders(state)[0]) <= max_drop:
        return None
    cutting, drop = Cutting(state), recoverable_drop(state) * math.sqrt(_NEAR_MAX_DROP)
    return cutting.cut(cutting.cost_for_drop(drop), "allocated", best_params(cutting))


def _resumes_training(state: SearchState) -> bool:
    """More minutes go to a fine-tune that an earlier round left unfinished."""
    tune = leading_fine_tune(state.fine_tunes)
    return bool(tune and tune.is_under_way and state.spec.budget.trials in (None, tune.step.round.budget[0]))
