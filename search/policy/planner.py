"""From Optuna's parameters to a whole plan that fits a budget: precision, input scale, widths and dropped branches.

Each parameter is the log of how much more or less something matters than its probe said.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import FloatDistribution

from pruning.costs import Floats
from pruning.plan import Plan
from search.policy.allocation import Allocator
from search.policy.cost_model import CostModel, Share
from search.space import PrecisionOption, Space

TRENDS = {"late": 1.0, "shared": 1.5, "depth": 1.5, "rounding": 1.5, "scale": 1.5}
"""The range of each parameter that concerns the whole model."""
_GROUP_RANGE = 0.5
_SHARED_PRIOR = 1.0
"""Repair recovers less of a cut to a residual stream than of one inside a block, which a probe does not show."""
_ROUNDING_PRIOR = 1.0
"""Fine-tuning recovers much of a cut, but nothing of the rounding that follows it."""
_SCALE_PRIOR = 0.0
_SIZE_WEIGHTS = (0.0, 0.5, 0.9)
"""With a size beside another target, each of these shares of the price is tried for the size."""


@dataclass(frozen=True)
class _Choice:
    overshoot: float
    damage: float
    plan: Plan
    option: PrecisionOption


class Planner:
    def __init__(self, space: Space, model: CostModel, size_budget: float | None) -> None:
        """`size_budget` is a second limit, for a job whose cost is not the size."""
        self._space, self._model, self._size_budget = space, model, size_budget

    def distributions(self) -> dict[str, FloatDistribution]:
        space = self._space
        used = {
            "late": True,
            "shared": any(entry.shared for entry in space.dimensions),
            "depth": space.branches,
            "rounding": len(space.precisions) > 1,
            "scale": space.scales,
        }
        ranges = {name: reach for name, reach in TRENDS.items() if used[name]}
        ranges |= {f"group {dimension.name}": _GROUP_RANGE for dimension in space.dimensions}
        ranges |= {f"branch {branch.name}": _GROUP_RANGE for branch in space.branches}
        return {name: FloatDistribution(-reach, reach) for name, reach in ranges.items()}

    def plan(self, budget: float, params: Mapping[str, float] | None) -> Plan:
        """The plan that is expected to lose least. Without parameters, the uniform cut."""
        options, scales = self._space.precisions, [1, *(option.scale for option in self._space.scales)]

        def best(choices: list[_Choice]) -> _Choice:
            return min(choices, key=lambda choice: (choice.overshoot, choice.damage))

        # One at a time, since each choice takes a whole allocation.
        found = best([self._choose(budget, params, options[0], scale) for scale in (scales if params else [1])])
        found = best([found, *(self._choose(budget, params, option, found.plan.scale) for option in options[1:])])
        if self._space.cost in ("latency", "size") or self._size_budget:
            found = self._choose(budget, params, found.option, found.plan.scale, near=found.plan)
        return found.plan

    def _choose(
        self,
        budget: float,
        params: Mapping[str, float] | None,
        option: PrecisionOption,
        scale: float,
        near: Plan | None = None,
    ) -> _Choice:
        """With `near`, the cost model is corrected by the measurements of plans like that one."""
        space, model = self._space, self._model
        budget /= model.correction(space.cost, near) if near else 1
        cost = model.share(space.cost, option.precision, scale)
        allocators, fits = [Allocator(space, cost)], cost
        if self._size_budget:
            factor = budget / self._size_budget * (model.correction("size", near) if near else 1)
            size = model.share("size", option.precision)

            def fits(widths: NDArray, dropped: NDArray) -> Floats:
                return np.maximum(cost(widths, dropped), factor * size(widths, dropped))

            allocators = [Allocator(space, fits, _mix(cost, 1 - part, size, factor * part)) for part in _SIZE_WEIGHTS]
        if params is None:
            plan, damage = allocators[0].uniform(budget), 0.0
        else:
            weights = self._weights(params)
            plans = (allocator.allocate(budget, *weights) for allocator in allocators)
            damage, plan = min(
                ((allocators[0].damage(plan, *weights), plan) for plan in plans), key=lambda pair: pair[0]
            )
            shrinking = next((entry.damage for entry in space.scales if entry.scale == scale), 0)
            damage += shrinking * math.exp(_SCALE_PRIOR + params.get("scale", 0))
            damage += option.damage * math.exp(_ROUNDING_PRIOR + params.get("rounding", 0))
        plan = plan.model_copy(update={"precision": option.precision, "scale": scale})
        return _Choice(max(0.0, float(fits(*space.encode(plan))) - budget), damage, plan, option)

    def _weights(self, params: Mapping[str, float]) -> tuple[NDArray, NDArray]:
        dimensions, branches = self._space.dimensions, self._space.branches
        late, shared, depth = (params.get(name, 0.0) for name in ("late", "shared", "depth"))
        groups = np.array(
            [params[f"group {entry.name}"] + (_SHARED_PRIOR + shared) * entry.shared for entry in dimensions]
        )
        drops = np.array([params[f"branch {branch.name}"] + depth for branch in branches])
        groups, drops = (np.exp(logs + late * np.linspace(-1, 1, len(logs))) for logs in (groups, drops))
        return groups, drops


def _mix(one: Share, weight: float, other: Share, other_weight: float) -> Share:
    return lambda widths, dropped: weight * one(widths, dropped) + other_weight * other(widths, dropped)
