"""The plan that loses least for a budget, by Lagrangian relaxation (Everett 1963), and the uniform plan."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from pruning.costs import Floats, padded
from search.planning.cost_model import Share
from search.space import Space

_RELINEARISATIONS = 3
_BISECTIONS = 24


class Allocator:
    """Returns each choice's value. Inside, a plan is held as the number of one option for each choice."""

    def __init__(self, space: Space, share: Share, priced: Share, pinned: Mapping[str, int]) -> None:
        """`share` must fit the budget, and `priced` is what a saving is worth. `pinned` has some choices' options."""
        self._space, self._share, self._priced = space, share, priced
        spans = [slice(at, at + 1) if (at := pinned.get(c.key)) is not None else slice(None) for c in space.choices]
        options = [choice.options[span] for choice, span in zip(space.choices, spans, strict=True)]
        self._harm = padded([choice.harm[span] for choice, span in zip(space.choices, spans, strict=True)])
        self._options, self._rows = padded(options), np.arange(len(options))
        self._last = np.array([len(own) - 1 for own in options], dtype=np.int64)

    def uniform(self, budget: float) -> Floats:
        """One ratio for every width, as nearly as their options allow."""
        is_width = np.array([choice.is_width for choice in self._space.choices])[:, None]

        def at(ratio: float) -> NDArray:
            return np.abs(self._options - self._options[:, -1:] * (1 - ratio * is_width)).argmin(axis=1)

        return self._values(self._first_within(budget, at, 0, 1))

    def allocate(self, budget: float, weights: Floats) -> tuple[float, Floats]:
        """Minimise the weighted harm plus a price on cost, raising the price until the plan fits. Returns both."""
        harm, picks, found = self._harm * weights[:, None], self._last, []
        # A layer's cost is a product of two widths, so each pass prices one with the other held where it last was.
        for _ in range(_RELINEARISATIONS):
            picks = self._first_within(budget, self._pricing(picks, harm), -30, 30)
            filled = self._fill(picks, harm, budget)
            found.append((float(self._total(filled, harm)), self._values(filled)))
        return min(found, key=lambda pair: pair[0])

    def _pricing(self, around: NDArray, harm: Floats) -> Callable[[float], NDArray]:
        # What was taken away is priced as if it were there, so that it can come back.
        values = self._values(np.where(self._values(around) == 0, self._last, around))
        extra = np.zeros(self._options.shape)
        for row in self._rows:
            varied = np.tile(values, (self._options.shape[1], 1))
            varied[:, row] = self._options[row]
            extra[row] = self._priced(varied)
        extra -= self._priced(values)

        def at(log_price: float) -> NDArray:
            total = harm + np.exp(log_price) * extra
            inner = self._space.contains @ total.min(axis=1)
            return (total + inner[:, None] * (self._options != 0)).argmin(axis=1)

        return at

    def _first_within(self, budget: float, at: Callable[[float], NDArray], low: float, high: float) -> NDArray:
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if self._share(self._values(at(middle))) <= budget else (middle, high)
        return at(high)

    def _fill(self, picks: NDArray, harm: Floats, budget: float) -> NDArray:
        """Spend what the last whole step left over, where it buys most.

        A choice may also be undone at once: on a narrowed layer, a pair can cost more than the layer itself.
        """
        while len(picks):
            steps = np.eye(len(picks), dtype=np.int64)
            wider = np.minimum(picks + np.concatenate([steps, steps * self._last]), self._last)
            costs, values = self._share(self._values(wider)), self._values(picks)
            gains = self._total(picks, harm) - self._total(wider, harm) + 1e-12
            possible = (
                (costs <= budget) & np.tile((picks < self._last) & self._space.is_present(values), 2) & (gains > 0)
            )
            if not possible.any():
                break
            picks = wider[np.where(possible, gains / np.maximum(costs - self._share(values), 1e-12), -np.inf).argmax()]
        return picks

    def _total(self, picks: NDArray, harm: Floats) -> Floats:
        return (harm[self._rows, picks] * self._space.is_present(self._values(picks))).sum(axis=-1)

    def _values(self, picks: NDArray) -> Floats:
        return self._options[self._rows, picks]
