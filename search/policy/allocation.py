"""The plan that loses least for a budget, and the uniform plan for the same budget."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pruning.plan import Plan
from search.policy.cost_model import Share
from search.space import Space

_RELINEARISATIONS = 3
_BISECTIONS = 24


class Allocator:
    """Plans are held as one option number per dimension. Short rows of the tables repeat their last entry."""

    def __init__(self, space: Space, share: Share, priced: Share | None = None) -> None:
        """`share` must fit the budget. `priced` is what a saving is worth, if that is something else."""
        self._space, self._share, self._priced = space, share, priced or share
        self._last = np.array([len(dimension.options) - 1 for dimension in space.dimensions], dtype=np.int64)
        self._rows = np.arange(len(self._last))
        self._options = _table([dimension.options for dimension in space.dimensions]).astype(np.int64)
        self._damage = _table([dimension.damage for dimension in space.dimensions])
        self._none = np.zeros(len(space.branches), dtype=bool)

    def uniform(self, budget: float) -> Plan:
        """One ratio for every group, as nearly as their options allow."""

        def at(ratio: float) -> tuple[NDArray, NDArray]:
            return np.abs(self._options - self._options[:, -1:] * (1 - ratio)).argmin(axis=1), self._none

        return self._plan(*self._first_within(budget, at, 0, 1))

    def allocate(self, budget: float, group_weights: NDArray, branch_weights: NDArray) -> Plan:
        """Minimise weighted damage plus a price on cost, raising the price until the plan fits the budget."""
        damage = self._damage * group_weights[:, None]
        drop_damage = np.array([branch.damage for branch in self._space.branches]) * branch_weights
        choice, candidates = self._last, []
        # A layer's cost is a product of two widths, so each pass prices one with the other held where it last was.
        for _ in range(_RELINEARISATIONS):
            choice, dropped = self._first_within(budget, self._pricing(choice, damage, drop_damage), -30, 30)
            choice = np.minimum(choice, self._last)
            filled = self._fill(choice, dropped, damage, budget)
            present = ~self._space.inside[dropped].any(axis=0)
            candidates.append(
                (damage[self._rows, filled] @ present + drop_damage @ dropped, self._plan(filled, dropped))
            )
        return min(candidates, key=lambda candidate: candidate[0])[1]

    def damage(self, plan: Plan, group_weights: NDArray, branch_weights: NDArray) -> float:
        widths, dropped = self._space.encode(plan)
        groups = self._damage[self._rows, (self._options < widths[:, None]).sum(axis=1)] * group_weights
        branches = np.array([branch.damage for branch in self._space.branches]) * branch_weights
        return float(groups @ ~(dropped @ self._space.inside) + branches @ dropped)

    def _pricing(self, around: NDArray, damage: NDArray, drop_damage: NDArray) -> Callable[[float], tuple]:
        widths, inside = self._options[self._rows, around], self._space.inside
        now = self._priced(widths, self._none)
        extra = np.zeros(self._options.shape)
        for row in self._rows:
            varied = np.tile(widths, (self._options.shape[1], 1))
            varied[:, row] = self._options[row]
            extra[row] = self._priced(varied, self._none) - now
        saving = now - self._priced(np.tile(widths, (len(inside), 1)), np.eye(len(inside), dtype=bool))

        def at(log_price: float) -> tuple[NDArray, NDArray]:
            price = np.exp(log_price)
            total = damage + price * extra
            return total.argmin(axis=1), drop_damage < inside @ total.min(axis=1) + price * saving

        return at

    def _first_within(self, budget: float, at: Callable[[float], tuple], low: float, high: float) -> tuple:
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            choice, dropped = at(middle)
            fits = self._share(self._options[self._rows, choice], dropped) <= budget
            low, high = (low, middle) if fits else (middle, high)
        return at(high)

    def _fill(self, choice: NDArray, dropped: NDArray, damage: NDArray, budget: float) -> NDArray:
        """Spend what the last whole step left over, where it buys most."""
        present = ~self._space.inside[dropped].any(axis=0)
        while len(choice):
            wider = np.minimum(choice + np.eye(len(choice), dtype=np.int64), self._last)
            costs = self._share(self._options[self._rows, wider], dropped)
            added = np.maximum(costs - self._share(self._options[self._rows, choice], dropped), 1e-12)
            gains = (damage[self._rows, choice] - damage[self._rows, wider.diagonal()] + 1e-15) / added
            possible = (costs <= budget) & (choice < self._last) & present
            if not possible.any():
                break
            choice = wider[np.where(possible, gains, -np.inf).argmax()]
        return choice

    def _plan(self, choice: NDArray, dropped: NDArray) -> Plan:
        return self._space.decode(self._options[self._rows, choice], dropped)


def _table(rows: list) -> NDArray:
    width = max(map(len, rows), default=1)
    return np.array([[*row, *row[-1:] * (width - len(row))] for row in rows], dtype=float).reshape(len(rows), width)
