"""The plan of the next trial.

Optuna does not propose widths, most of which would miss the goal. It proposes how much more or less each group
matters than its probe said, and the allocator turns that into ratios that meet the goal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import FloatDistribution

from pruning.plan import Plan
from search.cost_model import LatencyModel, Share, counted_share
from search.goals import GoalCheck
from search.policy.allocation import Allocator
from search.policy.standings import allocated_standings, latest_timings, standings
from search.records import Origin, Run, TrialScore
from search.space import Space, Timed

SPEED_MARGIN = 1.03
"""Plans aim this far past a speed-up goal, so that the goal still holds when the winner is timed again."""
_GROUP_RANGE = 0.5
_TRENDS = {"late": 1.0, "shared": 1.5, "depth": 1.5}
_SHARED_PRIOR = 1.0
"""Repair recovers less of a cut to a residual stream than of one inside a block, which a probe does not show."""
_OPEN_RANGE = (0.15, 0.9)
_FIRST_COST_UNDER_A_LIMIT = 0.82
_AIMS = (0.7, 4.0)
"""Drops to aim at, as multiples of `max_drop`. Fine-tuning brings many that are above it back within."""
_ATTEMPTS = 8
_RETRY_EVERY = 3
_REMEMBERED = 200
_COST_EXPONENT = 3.0


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    origin: Origin
    params: dict[str, float]


class Proposer:
    def __init__(self, space: Space, goal_check: GoalCheck, runs: Sequence[Run], seed: int) -> None:
        self._space, self._goal_check, self._seed = space, goal_check, seed
        self._first = [run for run in runs if run.order.rung == 0]
        self._table = standings(goal_check, runs)
        self._latency = LatencyModel(space, self._timings(runs)) if space.cost == "latency" else None
        self._share: Share = self._latency or counted_share(space.costs, space.cost)
        self._allocator = Allocator(space, self._share)

    def propose(self) -> Proposal | None:
        """None when nothing new can be found."""
        number = len(self._first)
        tried = [run.order.plan for run in self._first if run.status != "cancelled"]
        # The allocation goes first, since a budget may fit only one trial.
        if tried and not any(run.order.origin == "uniform" and run.status != "cancelled" for run in self._first):
            return Proposal(self._on_budget(self._budget(0), None), "uniform", {})
        for attempt in range(_ATTEMPTS):
            planned = None if attempt else self._planned(number if tried else 0)
            origin, params = planned or ("optuna", self._ask(number, attempt))
            # A small space soon runs out of plans right at the budget, so later attempts look a little below it.
            budget = self._budget(max(number - 1, 0)) * (1 - 0.002 * attempt**2 * (1 + number / 20))
            plan = self._on_budget(budget, params)
            if plan not in tried:
                return Proposal(plan, origin, params)
        return None

    def _planned(self, number: int) -> tuple[Origin, dict[str, float]] | None:
        """The origin and parameters of a trial that is fixed in advance, or None to ask Optuna."""
        plain = dict.fromkeys(self._distributions(), 0.0)
        if number == 0:
            return "allocated", plain
        if self._latency is None or self._goal_check.target is None:
            return None
        if number == 2 and self._space.branches:
            # Depth against width is what probes judge worst, and a slow model gets too few trials to find that out.
            return "allocated", plain | {"depth": _TRENDS["depth"] if self._first[0].order.dropped else -1.0}
        return self._best_off_target() if number % _RETRY_EVERY == 0 else None

    def _best_off_target(self) -> tuple[Origin, dict[str, float]] | None:
        """A good plan that was too slow, or faster than needed, is made again now that its timing is known."""
        values = self._objective()
        orders = [run.order for run in self._first if run.order.index in values and run.order.notes.params]
        best = min(orders, key=lambda order: values[order.index], default=None)
        if best is None or abs(self._table[best.index].cost / self._budget(0) - 1) < SPEED_MARGIN - 1:
            return None
        return best.origin, best.notes.params

    def _budget(self, position: int) -> float:
        if target := self._goal_check.target:
            return target / SPEED_MARGIN if self._latency else target * (1 - 1e-9)
        floor = float(self._share(*self._space.encode(self._space.smallest)))
        # Steps of the golden ratio cover a range evenly, however soon the search stops.
        place = (0.5 + position * 0.618034) % 1
        if (limit := self._goal_check.limit) is not None:
            return max(floor, self._near_limit(limit, place) if position else _FIRST_COST_UNDER_A_LIMIT)
        low, high = (floor + (1 - floor) * share for share in _OPEN_RANGE)
        return low + (high - low) * place

    def _near_limit(self, limit: float, place: float) -> float:
        """The cost to try next. Extrapolates from the closest trial, assuming drop ~ log(cost)^2."""
        known = allocated_standings(self._first, self._table)
        if not known:
            return _FIRST_COST_UNDER_A_LIMIT ** (0.5 + 2 * place)
        has_safe = any(entry.drop_bound <= limit for entry in known)
        aim = max(limit, 1e-6) * _AIMS[0] * (_AIMS[1] / _AIMS[0]) ** (place * has_safe)
        growth = {entry: aim / max(entry.drop_bound, aim / 100) for entry in known}
        nearest = min(known, key=lambda entry: (abs(math.log(growth[entry])), entry.cost))
        return float(min(nearest.cost, 0.97) ** np.clip(math.sqrt(growth[nearest]), 0.4, 2))

    def _on_budget(self, budget: float, params: dict[str, float] | None) -> Plan:
        def plan_for(budget: float) -> Plan:
            if params is None:
                return self._allocator.uniform(budget)
            return self._allocator.allocate(budget, *self._weights(params))

        plan = plan_for(budget)
        return plan_for(budget / self._latency.correction(plan)) if self._latency else plan

    def _weights(self, params: dict[str, float]) -> tuple[NDArray, NDArray]:
        dimensions, branches = self._space.dimensions, self._space.branches
        late, shared, depth = (params.get(name, 0.0) for name in _TRENDS)
        groups = np.array(
            [params[f"group {entry.name}"] + (_SHARED_PRIOR + shared) * entry.shared for entry in dimensions]
        )
        drops = np.array([params[f"branch {branch.name}"] + depth for branch in branches])
        groups, drops = (np.exp(logs + late * np.linspace(-1, 1, len(logs))) for logs in (groups, drops))
        return groups, drops

    def _distributions(self) -> dict[str, FloatDistribution]:
        space = self._space
        used = {"late": True, "shared": any(entry.shared for entry in space.dimensions), "depth": space.branches}
        ranges = {name: reach for name, reach in _TRENDS.items() if used[name]}
        ranges |= {f"group {dimension.name}": _GROUP_RANGE for dimension in space.dimensions}
        ranges |= {f"branch {branch.name}": _GROUP_RANGE for branch in space.branches}
        return {name: FloatDistribution(-reach, reach) for name, reach in ranges.items()}

    def _ask(self, number: int, attempt: int) -> dict[str, float]:
        """Optuna's next parameters. The database is the only record, so the study is rebuilt from it every time."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed, distributions = (
            int(np.random.default_rng([self._seed, number, attempt]).integers(2**31)),
            self._distributions(),
        )
        if attempt >= _ATTEMPTS // 2:
            random = np.random.default_rng(seed)
            return {name: float(random.normal(0, 1)) for name in distributions}
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(n_startup_trials=1, multivariate=True, seed=seed)
        )
        values = self._objective()
        for run in [run for run in self._first if run.order.notes.params][-_REMEMBERED:]:
            if (value := values.get(run.order.index)) is None and run.status not in ("queued", "running"):
                continue
            given = run.order.notes.params
            params = {name: float(np.clip(given[name], span.low, span.high)) for name, span in distributions.items()}
            state = optuna.trial.TrialState.RUNNING if value is None else optuna.trial.TrialState.COMPLETE
            study.add_trial(
                optuna.trial.create_trial(state=state, value=value, params=params, distributions={**distributions})
            )
        return study.ask({**distributions}).params

    def _objective(self) -> dict[int, float]:
        """Log divergence, less what the trial's cost explains, so that trials at unlike costs can be compared."""
        table: dict[int, TrialScore] = {
            run.order.index: self._table[run.order.index] for run in self._first if run.order.index in self._table
        }
        costs = np.log([max(score.cost, 1e-6) for score in table.values()])
        losses = np.log([score.divergence + 1e-12 for score in table.values()])
        if self._goal_check.target or len(set(costs.round(3))) < 5:
            values = losses + _COST_EXPONENT * np.maximum(costs, math.log(self._goal_check.target or 1e-6) - 0.1)
        else:
            values = losses - np.polynomial.Polynomial.fit(costs, losses, 2)(costs)
        return dict(zip(table, values.tolist(), strict=True))

    def _timings(self, runs: Sequence[Run]) -> list[Timed]:
        timings, measured = latest_timings(runs), []
        for order in (run.order for run in self._first if run.order.trial in timings):
            widths, dropped = self._space.encode(order.plan)
            share = 1 / timings[order.trial].speedup
            measured.append(Timed(widths=widths.tolist(), dropped=dropped.tolist(), share=share))
        return [*self._space.timings, *measured[-_REMEMBERED:]]
