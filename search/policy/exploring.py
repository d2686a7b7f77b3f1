"""The second step: Optuna's TPE (Bergstra and others 2011) looks for a better plan at the same cost.

It does not propose widths, most of which would miss the goal. It proposes how much more or less each choice and each
modifier matter than their probes said, and the planner turns that into a plan that meets the goal.
"""

import math

import numpy as np
import optuna

from search.planning.planner import Params, param_ranges
from search.policy.cutting import REMEMBERED, Cutting
from search.policy.training import recoverable_drop
from search.runs import Cut

_OPEN_RANGE = (0.15, 0.9)
"""Without a goal, the part of the possible costs that trials cover."""
_SPREAD = (0.7, 1.5)
"""With `max_drop` alone, trials cover these multiples of the drop that training should bring within it."""
_ATTEMPTS = 8
"""At a plan that has not been tried. The second half draw at random."""
_COST_EXPONENT = 3.0
"""How steeply divergence is taken to grow as the cost falls."""


def explore(cutting: Cutting) -> Cut | None:
    """The uniform cut comes first, for comparison, unless int8 alone is the baseline."""
    state, cost = cutting.state, cost_to_explore(cutting)
    has_baseline = state.space.int8_alone or any(cut.origin == "uniform" for cut in state.cuts)
    if not has_baseline and (step := cutting.cut(cost, "uniform", None)):
        return step
    for attempt in range(_ATTEMPTS):
        # A small space soon runs out of plans right at the cost, so later attempts look a little below it.
        lower = cost * (1 - 0.002 * attempt**2 * (1 + len(state.cuts) / 20))
        if step := cutting.cut(lower, "optuna", _ask(cutting, attempt)):
            return step
    return None


def cost_to_explore(cutting: Cutting) -> float:
    state = cutting.state
    if state.goal_check.cost_goal:
        return cutting.goal_cost
    # Steps of the golden ratio cover a range evenly, however soon the search stops.
    place = (0.5 + max(len(state.cuts) - 1, 0) * 0.618034) % 1
    if state.goal_check.max_drop_alone is not None:
        return cutting.cost_for_drop(recoverable_drop(state) * _SPREAD[0] * (_SPREAD[1] / _SPREAD[0]) ** place)
    return float(np.interp(np.interp(place, (0, 1), _OPEN_RANGE), (0, 1), cutting.cost_range))


def best_params(cutting: Cutting) -> Params:
    values = _objective(cutting)
    return cutting.state.cuts[min(values, key=values.__getitem__)].params if values else {}


def _ask(cutting: Cutting, attempt: int) -> dict[str, float]:
    """The database is the only record, so the study is rebuilt from it every time."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    state, values = cutting.state, _objective(cutting)
    random, ranges = np.random.default_rng([state.spec.seed, len(state.cuts), attempt]), param_ranges(state.space)
    if attempt >= _ATTEMPTS // 2:
        return {name: float(random.normal()) for name in ranges}
    sampler = optuna.samplers.TPESampler(n_startup_trials=1, multivariate=True, seed=int(random.integers(2**31)))
    study = optuna.create_study(sampler=sampler)
    spans: dict = {name: optuna.distributions.FloatDistribution(-reach, reach) for name, reach in ranges.items()}
    for cut in state.cuts[-REMEMBERED:]:
        if (value := values.get(cut.trial)) is not None or state.runs[cut.index].is_open:
            params = {name: float(np.clip(cut.params.get(name, 0), -reach, reach)) for name, reach in ranges.items()}
            status = optuna.trial.TrialState.RUNNING if value is None else optuna.trial.TrialState.COMPLETE
            study.add_trial(optuna.trial.create_trial(state=status, value=value, params=params, distributions=spans))
    return study.ask(spans).params


def _objective(cutting: Cutting) -> dict[int, float]:
    """By trial: log divergence, less what its cost explains, so that trials at unlike costs can be compared."""
    scores, cost_goal = cutting.searched, cutting.state.goal_check.cost_goal
    costs = np.log([max(score.cost, 1e-6) for score in scores.values()])
    losses = np.log([score.divergence + 1e-12 for score in scores.values()])
    if cost_goal or len(set(costs.round(3))) < 5:
        values = losses + _COST_EXPONENT * np.maximum(costs, math.log(cost_goal or 1e-6) - 0.1)
    else:
        values = losses - np.polynomial.Polynomial.fit(costs, losses, 2)(costs)
    return dict(zip(scores, values.tolist(), strict=True))
