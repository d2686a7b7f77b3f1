"""The third step: train the best trial. If that does not gain, try once more at a quarter of the rate.

Each further worker trains the next best. With `max_drop` alone there are two turns, and the first shows how deep a
cut the second can recover. With no goal, three points of the front are trained.
"""

import itertools
import math

from search.fine_tunes import FineTune, leading_fine_tune
from search.goals import knee_score, undominated
from search.policy.slicing import first_slice, next_slice
from search.policy.state import SearchState
from search.runs import Train

_GENTLER = 4
_MOST_FAILURES = 4
_FIRST_TURN_SHARE = 0.4
"""With `max_drop` alone, of the time left."""
_ASSUMED_LEFT = {True: 0.5, False: 0.8}
"""The share of a repaired trial's drop that training leaves, until one has shown it. By whether norms are trained."""
_LEFT_BY_MORE = 0.9
"""The same for training a trial a second time."""
FRONT_POINTS = 3


def next_fine_tune(state: SearchState) -> Train | None:
    failed = [tune.step.trial for tune in state.own_fine_tunes if tune.has_failed]
    tunes = [tune for tune in state.own_fine_tunes if not tune.has_failed]
    if sum(tune.is_under_way for tune in tunes) >= state.slots or len(failed) >= _MOST_FAILURES or state.uncut_wins:
        return None
    if (turn := len(tunes) // state.slots) >= len(shares := time_shares(state)):
        return _second_try(state, tunes)
    may_repeat = state.goal_check.max_drop_alone is not None
    taken = {tune.step.trial for tune in tunes if tune.is_under_way or not may_repeat}
    # Where nothing was cut, there is nothing to recover. The time of a failed fine-tune goes to the next trial.
    waiting = [trial for trial in contenders(state) if trial not in taken and state.cuts[trial].plan.choices]
    if not waiting:
        return _second_try(state, tunes)
    trial, earlier = min(waiting, key=failed.count), leading_fine_tune(state.fine_tunes)
    # An extension goes to the earlier round's fine-tune, unless a new trial has overtaken it.
    if earlier and not state.own_fine_tunes and (earlier.is_under_way or not may_repeat):
        trial = trial if state.cuts[trial].round == state.round else earlier.step.trial
    own = [tune for tune in state.fine_tunes if tune.step.trial == trial and (tune.results or tune.is_open)]
    if (latest := own[-1] if own else None) and latest.is_under_way:
        return None if latest.is_open else next_slice(state, latest, shares[turn])
    if latest and not latest.has_failed and (latest.has_stalled or not latest.has_gained):
        return first_slice(state, trial, latest.step.recipe.gentler(_GENTLER), shares[turn])
    return first_slice(state, trial, latest.step.recipe if latest else state.space.recipe, shares[turn], latest)


def time_shares(state: SearchState) -> list[float]:
    """For each turn of fine-tunes, its share of the time that is left when it starts."""
    if state.goal_check.max_drop_alone is not None:
        return [_FIRST_TURN_SHARE, 1]
    turns = 1 if state.goal_check.cost_goal else math.ceil(min(FRONT_POINTS, len(contenders(state))) / state.slots)
    return [1 / left for left in range(turns, 0, -1)]


def contenders(state: SearchState) -> list[int]:
    """The trials that are worth training, the most promising first."""
    check, scores = state.goal_check, state.repaired
    if check.cost_goal:
        ranked = sorted(scores, key=lambda trial: check.rank(scores[trial]))
        return [trial for trial in ranked if check.surely_reaches(scores[trial])] or ranked[:1]
    curve = undominated({t: (s.cost, s.divergence) for t, s in scores.items() if state.cuts[t].plan.choices})
    if (max_drop := check.max_drop_alone) is not None:
        # The deepest cut that should end within it, and from there a deeper and a milder one in turn.
        within = [trial for trial in curve if expected_drop(state, trial) <= max_drop]
        beyond = sorted(set(curve) - set(within), key=lambda trial: expected_drop(state, trial))
        return [trial for pair in itertools.zip_longest(within, beyond) for trial in pair if trial is not None]
    # The knee, then the trials halfway from it to each end of the front, then the others.
    by_knee = sorted(curve, key=lambda trial: -knee_score(scores[trial], list(scores.values())))
    middles = [(scores[knee].cost + scores[end].cost) / 2 for knee in by_knee[:1] for end in (curve[-1], curve[0])]
    halfway = [min(curve, key=lambda trial: abs(scores[trial].cost - middle)) for middle in middles]
    return list(dict.fromkeys([*by_knee[:1], *halfway, *by_knee]))


def expected_drop(state: SearchState, trial: int) -> float:
    """Its bound after one more turn."""
    if trial in (trained := _trained_drops(state)):
        return trained[trial] * _LEFT_BY_MORE
    return state.repaired[trial].drop_bound * _share_left(state)


def recoverable_drop(state: SearchState) -> float:
    """The bound after repair that training should bring just within `max_drop`."""
    return (state.spec.goal.max_drop or 0) / _share_left(state)


def _share_left(state: SearchState) -> float:
    shares = [drop / max(state.repaired[trial].drop_bound, 1e-9) for trial, drop in _trained_drops(state).items()]
    assumed = _ASSUMED_LEFT[state.space.recipe.train_norms] if state.spec.fine_tune else 1
    return min(max(shares[-1], 0.1), 1) if shares else assumed


def _trained_drops(state: SearchState) -> dict[int, float]:
    best, ended = state.best_runs(), (tune for tune in state.fine_tunes if tune.is_finished or tune.has_stalled)
    return {tune.step.trial: state.scores[best[tune.step.trial]].drop_bound for tune in ended}


def _second_try(state: SearchState, tunes: list[FineTune]) -> Train | None:
    """It starts from the best point so far, and gets the time that a fine-tune gave back."""
    for tune in sorted(tunes, key=lambda tune: tune.loss):
        is_only_try = sum(other.step.trial == tune.step.trial for other in tunes) == 1
        if is_only_try and (tune.has_stalled or (tune.is_finished and not tune.has_gained)):
            return first_slice(state, tune.step.trial, tune.step.recipe.gentler(_GENTLER), 1)
    return None
