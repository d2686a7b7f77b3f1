"""What a plan costs as a share of the dense model: counted for MACs and parameters, fitted to timings for latency."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from pruning.costs import MAC_KINDS, Costs, Floats
from pruning.plan import Plan
from search.space import CostName, Space, Timed

Share = Callable[[NDArray, NDArray], Floats]
_PRIOR_STRENGTH = 0.04
_BLOCK = 16


def counted_share(costs: Costs, name: CostName) -> Share:
    count = costs.params if name == "params" else costs.macs
    dense = max(float(count(*costs.dense)), 1)
    return lambda widths, dropped: count(widths, dropped) / dense


class LatencyModel:
    """A non-negative mix of kinds of work, each as a share of the dense model's, fitted to every timing so far."""

    def __init__(self, space: Space, timings: Sequence[Timed]) -> None:
        self._space, self._costs, self._inside = space, space.costs, space.inside
        self._dense = self._features(*space.costs.dense)
        dense = Timed(widths=space.costs.widths, dropped=[False] * len(space.branches), share=1)
        self._widths = np.array([timed.widths for timed in (dense, *timings)], dtype=np.int64)
        self._dropped = np.array([timed.dropped for timed in (dense, *timings)], dtype=bool)
        shares = np.array([timed.share for timed in (dense, *timings)])
        relative = self._relative(self._widths, self._dropped) / shares[:, None]
        work = self._dense[: 2 * len(MAC_KINDS)]
        prior = np.concatenate([0.7 * work / max(work.sum(), 1), [0.02, 0.14, 0.12, 0.02]])
        rows = np.vstack([relative, _PRIOR_STRENGTH * np.eye(len(prior))])
        self._weights = nnls(rows, np.concatenate([np.ones(len(shares)), _PRIOR_STRENGTH * prior]))[0]
        self._errors = -np.log(relative @ self._weights)

    def __call__(self, widths: NDArray, dropped: NDArray) -> Floats:
        return self._relative(widths, dropped) @ self._weights

    def correction(self, plan: Plan) -> float:
        """By what factor the plans most like this one were slower than the fit says."""
        kept, here = self._kept(self._widths, self._dropped), self._kept(*self._space.encode(plan))
        nearness = 1 / (np.abs(kept - here).mean(axis=1) + 0.01) ** 3
        return float(np.exp(nearness @ self._errors / nearness.sum()))

    def _kept(self, widths: NDArray, dropped: NDArray) -> Floats:
        return np.concatenate([widths / self._costs.widths * ~(dropped @ self._inside), dropped], axis=-1)

    def _relative(self, widths: NDArray, dropped: NDArray) -> Floats:
        return self._features(widths, dropped) / np.maximum(self._dense, 1)

    def _features(self, widths: NDArray, dropped: NDArray) -> Floats:
        exact, padded = (self._costs.by_kind(widths, dropped, block) for block in (1, _BLOCK))
        work = [totals[kind] for totals in (exact, padded) for kind in MAC_KINDS]
        return np.stack([*work, exact["params"], exact["elements"], exact["calls"], np.ones_like(work[0])], axis=-1)
