"""From Optuna's parameters to a whole plan that fits a budget.

Each parameter is the log of how much more or less something matters than its probe said. One that is missing is 0.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter

import numpy as np

from pruning.costs import Floats
from pruning.plan import Plan, plan_of
from search.planning.allocation import Allocator
from search.planning.cost_model import CostModel, Share
from search.space import SchemeOption, Space

Params = Mapping[str, float]
SPEED_MARGIN, LATENCY_MARGIN, SIZE_MARGIN = 1.03, 1.08, 1.01
"""Plans aim this far past a goal, so that it still holds when the winner is measured again. Milliseconds get more than
a speed-up does, since they also move with the machine's load."""
_LATE_RANGE, _TRUST_RANGE, _CHOICE_RANGE = 1.0, 1.5, 0.5
"""For how much more the late layers matter, for a whole modifier, and for one choice."""
_SHARED_PRIOR = 1.0
"""Repair recovers less of a cut to a residual stream than of one inside a block, which a probe does not show."""
_ROUNDING_PRIOR = 1.0
"""Fine-tuning recovers much of a cut, but nothing of the rounding that follows it."""
_CORRECTIONS, _CLOSE = 5, 0.98
"""The most allocations that go to meeting a fitted cost, and the share of the budget that is near enough."""
_SIZE_WEIGHTS = (0.0, 0.5, 0.9)
"""With a size beside another goal, each of these shares of the price is tried for the size."""


def param_ranges(space: Space) -> dict[str, float]:
    """Each goes from minus this to plus this. The widths are what the other modifiers are weighed against."""
    trusted = [choice.modifier for choice in space.choices if not choice.is_width]
    trusted += ["shared"] * any(choice.is_shared for choice in space.choices) + ["rounding"] * (len(space.schemes) > 1)
    single = [choice.key for choice in space.choices if not choice.is_global]
    return {"late": _LATE_RANGE} | dict.fromkeys(trusted, _TRUST_RANGE) | dict.fromkeys(single, _CHOICE_RANGE)


@dataclass(frozen=True, order=True)
class _Allocation:
    overshoot: float
    harm: float
    plan: Plan = field(compare=False)
    option: SchemeOption = field(compare=False)
    pinned: dict[str, int] = field(compare=False)


@dataclass(frozen=True)
class Planner:
    space: Space
    model: CostModel
    size_budget: float | None = None
    """A second budget, for a job whose cost is not the size."""

    def plan(self, budget: float, params: Params | None) -> Plan:
        """The plan that is expected to lose least. Without parameters, the uniform cut."""
        space, wide = self.space, [choice for choice in self.space.choices if choice.is_global]
        best = self._allocate(budget, params, space.schemes[0], {c.key: len(c.options) - 1 for c in wide})
        # One at a time, since each option takes a whole allocation.
        for choice in wide if params is not None else ():
            for at in range(len(choice.options) - 1):
                best = min(best, self._allocate(budget, params, best.option, best.pinned | {choice.key: at}))
        for option in space.schemes[1:]:
            best = min(best, self._allocate(budget, params, option, best.pinned))
        if space.cost not in ("latency", "size") and not self.size_budget:
            return best.plan
        # The correction depends on the plan, so this bisects on the budget that the uncorrected model is given.
        tried, too_little, too_much = [], 0.0, math.inf
        for _ in range(_CORRECTIONS):
            given = budget / self.model.correction(space.cost, best.plan)
            if not too_little <= given <= too_much:
                is_bracketed = too_little > 0 and too_much < math.inf
                given = (too_little + too_much) / 2 if is_bracketed else min(max(given, too_little), too_much)
            best = self._allocate(given, params, best.option, best.pinned, near=best.plan)
            cost = self.model.predict(space.cost, best.plan) * self.model.correction(space.cost, best.plan)
            tried.append(replace(best, overshoot=max(best.overshoot, cost - budget)))
            if _CLOSE * budget <= cost <= budget:
                break
            too_little, too_much = (1.01 * given, too_much) if cost < budget else (too_little, 0.99 * given)
        return min(reversed(tried)).plan

    def _allocate(
        self, budget: float, params: Params | None, option: SchemeOption, pinned: dict, near: Plan | None = None
    ) -> _Allocation:
        """With `near`, the size that is predicted is corrected by the sizes of plans like that one."""
        space, model = self.space, self.model
        fits = cost = model.share(space.cost, option.scheme)
        prices = [cost]
        if self.size_budget:
            factor = budget / self.size_budget * (model.correction("size", near) if near else 1)
            size = model.share("size", option.scheme)

            def fits(values: Floats) -> Floats:
                return np.maximum(cost(values), factor * size(values))

            prices = [_mix(cost, 1 - part, size, factor * part) for part in _SIZE_WEIGHTS]
        allocators = [Allocator(space, fits, price, pinned) for price in prices]
        if params is None:
            harm, values = 0.0, allocators[0].uniform(budget)
        else:
            harm, values = min((each.allocate(budget, self._weights(params)) for each in allocators), key=itemgetter(0))
            harm += option.harm * math.exp(_ROUNDING_PRIOR + params.get("rounding", 0))
        plan = plan_of(space.choices, values).with_scheme(option.scheme)
        return _Allocation(max(0.0, float(fits(values)) - budget), harm, plan, option, pinned)

    def _weights(self, params: Params) -> Floats:
        choices, shared = self.space.choices, _SHARED_PRIOR + params.get("shared", 0)
        logs = np.array([params.get(c.key, 0) + params.get(c.modifier, 0) + shared * c.is_shared for c in choices])
        for modifier in {choice.modifier for choice in choices if not choice.is_global}:
            own = np.flatnonzero([choice.modifier == modifier for choice in choices])
            logs[own] += params.get("late", 0) * np.linspace(-1, 1, len(own))
        return np.exp(logs)


def _mix(one: Share, weight: float, other: Share, other_weight: float) -> Share:
    return lambda values: weight * one(values) + other_weight * other(values)
