"""The plan of the next trial.

Optuna does not propose widths, most of which would miss the goal. It proposes how much more or less each group, the
rounding to int8 and a smaller image matter than their probes said, and the planner turns that into a plan that meets
the goal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import optuna

from pruning.plan import Plan
from search.goals import GoalCheck
from search.policy.cost_model import CostModel
from search.policy.planner import TRENDS, Planner
from search.policy.standings import allocated_standings, latest_sizes, latest_timings, standings
from search.records import Origin, Run, RunRequest, TrialScore
from search.space import Space

SPEED_MARGIN, LATENCY_MARGIN, SIZE_MARGIN = 1.03, 1.08, 1.01
"""Plans aim this far past a goal, so that it still holds when the winner is measured again. Milliseconds get more than
a speed-up does, since they also move with the machine's load."""
_INT8_WITHIN_REACH = 1.1
"""The dense int8 model gets a trial unless it is known to miss the target by this factor."""
_OPEN_RANGE = (0.15, 0.9)
_FIRST_COST_UNDER_A_LIMIT = 0.82
_AIMS = (0.7, 4.0)
"""Drops to aim at, as multiples of `max_drop`, until a trial is within it or if the job does not fine-tune."""
_SPREAD = (0.7, 1.7)
"""Otherwise: multiples of the divergence that training is expected to bring within the limit."""
_ATTEMPTS = 8
_RETRY_EVERY = 3
FAR_OFF, MOST_TRIALS_TO_AIM = 0.1, 5
"""A best plan this share away from the target is made again at once, in a job's first few trials."""
_SCALE_STEP = 0.8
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
        self.model = CostModel(space, self._latencies(runs), self._sizes(runs))
        size_target = None if space.cost == "size" else goal_check.size_target
        # A size is the same whenever it is measured, so the margin widens until one trial is within it.
        too_large = [goal_check.excess_mb(score.size_mb) > 0 for score in self._table.values()]
        size_margin = SIZE_MARGIN ** (1 + len(too_large) ** 2 * all(too_large))
        self._planner = Planner(space, self.model, size_target and size_target / size_margin)
        self._margin = {"latency": SPEED_MARGIN, "size": size_margin}.get(space.cost, 1)
        if goal_check.goal.latency_ms:
            self._margin = LATENCY_MARGIN

    def propose(self, recoverable: float | None = None) -> Proposal | None:
        """None when nothing new can be found. Under a limit, plans lie around the `recoverable` divergence."""
        number = len(self._first)
        orders = [run.order for run in self._first if run.status != "cancelled"]
        tried = [order.plan for order in orders]
        # The allocation goes first, since a budget may fit only one trial.
        if tried and (baseline := self._baseline({order.origin for order in orders})):
            return baseline
        for attempt in range(_ATTEMPTS):
            planned = None if attempt else self._planned(number if tried else 0)
            origin, params = planned or ("optuna", self._ask(number, attempt))
            # A small space soon runs out of plans right at the budget, so later attempts look a little below it.
            budget = self._budget(max(number - 1, 0), recoverable) * (1 - 0.002 * attempt**2 * (1 + number / 20))
            plan = self._planner.plan(budget, params)
            if plan not in tried:
                return Proposal(plan, "int8" if plan == self._int8_alone else origin, params)
        return None

    def propose_at(self, divergence: float) -> Proposal | None:
        """The best plan so far, made again at the cost that should give it this divergence."""
        if (best := self._best()) is None:
            return None
        top, floor = self._cost_range()
        known = {entry: entry.divergence for entry in allocated_standings(self._first, self._table)}
        plan = self._planner.plan(max(floor, top * _share_at(divergence, known, top)), best.notes.params)
        if any(run.order.plan == plan for run in self._first):
            return None
        return Proposal(plan, "optuna" if best.origin == "optuna" else "allocated", best.notes.params)

    def _baseline(self, origins: set[Origin]) -> Proposal | None:
        """What the search is compared with: int8 alone where that is allowed, else the uniform cut."""
        if self._int8_alone is None:
            return None if "uniform" in origins else Proposal(self._planner.plan(self._budget(0), None), "uniform", {})
        cost = self.model.predict(self._space.cost, self._int8_alone)
        can_win = self._space.cost in ("latency", "size") and cost < _INT8_WITHIN_REACH * (self._goal_check.target or 1)
        # It is no option if another precision is both quicker and more faithful.
        can_win &= self._space.option_for(self._int8_alone.precision) is not None
        return Proposal(self._int8_alone, "int8", {}) if can_win and "int8" not in origins else None

    @property
    def _int8_alone(self) -> Plan | None:
        precision, space = self._space.int8_alone, self._space
        return space.decode(*space.costs.dense).model_copy(update={"precision": precision}) if precision else None

    def _planned(self, number: int) -> tuple[Origin, dict[str, float]] | None:
        """The origin and parameters of a trial that is fixed in advance, or None to ask Optuna."""
        plain = dict.fromkeys(self._planner.distributions(), 0.0)
        if number == 0:
            return "allocated", plain
        if self._space.cost not in ("latency", "size") or not (self._goal_check.target or self._goal_check.limit):
            return None
        # Without a baseline trial, each of these comes one trial sooner.
        turn = number + all(run.order.origin not in ("uniform", "int8") for run in self._first[1:])
        best = self._best()
        # Probes judge these trade-offs worst, and a slow model gets too few trials to find that out.
        if turn == 2 and self._space.branches:
            return "allocated", plain | {"depth": TRENDS["depth"] if self._first[0].order.dropped else -1.0}
        if self._goal_check.target is None:
            return None
        # A good plan that cost too much, or less than needed, is made again now that it has been measured.
        off = abs(self._table[best.index].cost / self._budget(0) - 1) if best else 0
        is_far_off = off > FAR_OFF and turn <= MOST_TRIALS_TO_AIM
        if best and (is_far_off or (turn % _RETRY_EVERY == 0 and off > self._margin - 1)):
            return "optuna" if best.origin == "optuna" else "allocated", best.notes.params
        if turn in (4, 5) and self._space.scales:
            return "allocated", (best.notes.params if best else plain) | {"scale": _SCALE_STEP * (-1) ** turn}
        return None

    def _best(self) -> RunRequest | None:
        values = self._objective()
        orders = [run.order for run in self._first if run.order.index in values and run.order.notes.params]
        return min(orders, key=lambda order: values[order.index], default=None)

    def _budget(self, position: int, recoverable: float | None = None) -> float:
        if target := self._goal_check.target:
            return target / self._margin if self._margin > 1 else target * (1 - 1e-9)
        top, floor = self._cost_range()
        # Steps of the golden ratio cover a range evenly, however soon the search stops.
        place = (0.5 + position * 0.618034) % 1
        if (limit := self._goal_check.limit) is not None:
            share = self._near_limit(limit, place, top, recoverable) if position else _FIRST_COST_UNDER_A_LIMIT
            return max(floor, top * share)
        low, high = (floor + (top - floor) * share for share in _OPEN_RANGE)
        return low + (high - low) * place

    def _cost_range(self) -> tuple[float, float]:
        """From the dense model in the quickest precision, down to the smallest cut."""
        space, limit, scores = self._space, self._goal_check.limit, self._table.values()
        quickest = space.precisions[0].precision
        top = self.model.predict(space.cost, Plan(precision=quickest)) if quickest.is_int8 else 1
        floor = self.model.predict(space.cost, space.smallest.model_copy(update={"precision": quickest}))
        if limit is None or len(scores) < 2:
            return top, floor
        # That precision alone may lose too much, so that slower ones come into range.
        return top if any(s.drop_bound <= limit and s.cost < top * _INT8_WITHIN_REACH for s in scores) else 1, floor

    def _near_limit(self, limit: float, place: float, top: float, recoverable: float | None) -> float:
        """The cost to try next, as a share of `top`. Until one trial is within the limit, it aims below that."""
        known = allocated_standings(self._first, self._table)
        if not known:
            return _FIRST_COST_UNDER_A_LIMIT ** (0.5 + 2 * place)
        has_safe = any(entry.drop_bound <= limit for entry in known)
        if has_safe and recoverable:
            aim = recoverable * _SPREAD[0] * (_SPREAD[1] / _SPREAD[0]) ** place
            return _share_at(aim, {entry: entry.divergence for entry in known}, top)
        aim = max(limit, 1e-6) * _AIMS[0] * (_AIMS[1] / _AIMS[0]) ** (place * has_safe)
        return _share_at(aim, {entry: entry.drop_bound for entry in known}, top)

    def _ask(self, number: int, attempt: int) -> dict[str, float]:
        """Optuna's next parameters. The database is the only record, so the study is rebuilt from it every time."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed, distributions = (
            int(np.random.default_rng([self._seed, number, attempt]).integers(2**31)),
            self._planner.distributions(),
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

    def _latencies(self, runs: Sequence[Run]) -> list[tuple[Plan, float]]:
        timings, space = latest_timings(runs), self._space
        probes = [
            (space.decode(np.array(timed.widths), np.array(timed.dropped, bool)), timed) for timed in space.timings
        ]
        trials = [
            (run.order.plan, self._goal_check.latency_share(timing))
            for run in self._first
            if (timing := timings.get(run.order.trial)) and not timing.predicted
        ]
        return [
            *(
                (plan.model_copy(update={"precision": timed.precision, "scale": timed.scale}), timed.share)
                for plan, timed in probes
            ),
            *trials[-_REMEMBERED:],
        ]

    def _sizes(self, runs: Sequence[Run]) -> list[tuple[Plan, float]]:
        sizes, dense = latest_sizes(runs), self._goal_check.dense.size_mb
        orders = [run.order for run in self._first if run.order.trial in sizes][-_REMEMBERED:]
        return [(order.plan, sizes[order.trial] / dense) for order in orders] if dense else []


def _share_at(aim: float, losses: dict[TrialScore, float], top: float) -> float:
    """The share of `top` at which a cut should lose `aim`. Extrapolates from the closest trial: loss ~ log(cost)^2."""
    growth = {entry: aim / max(loss, aim / 100) for entry, loss in losses.items()}
    nearest = min(losses, key=lambda entry: (abs(math.log(growth[entry])), entry.cost))
    return float(min(nearest.cost / top, 0.97) ** np.clip(math.sqrt(growth[nearest]), 0.4, 2))
