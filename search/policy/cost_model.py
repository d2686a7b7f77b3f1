"""What a plan costs as a share of the dense float model: MACs and parameters are counted, the others fitted."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from pruning.costs import MAC_KINDS, Floats
from pruning.plan import FLOAT, Plan, Precision
from search.space import CostName, PrecisionOption, Space

Share = Callable[[NDArray, NDArray], Floats]
"""From encoded widths and dropped branches, whose leading axes are a batch of plans."""
Measured = Sequence[tuple[Plan, float]]
_PRIOR_STRENGTH = 0.04
"""More keeps the fit closer to "time follows MACs", and needs more timings to learn otherwise."""
_BLOCK = 16


class CostModel:
    def __init__(self, space: Space, latencies: Measured = (), sizes: Measured = ()) -> None:
        self._space, self._measured = space, {"latency": latencies, "size": sizes}
        self._weights: dict[bool, Floats] = {}

    def share(self, name: CostName, precision: Precision = FLOAT, scale: float = 1) -> Share:
        space, option = self._space, self._option(precision)
        if name == "latency":
            weights = self._fit(precision.is_int8) * option.latency_share
            return lambda widths, dropped: self._relative(scale, widths, dropped) @ weights
        if name == "size":
            params, (shallow, whole) = space.costs.share("params"), space.graph_size_shares
            per_branch, weights_share = (whole - shallow) / max(len(space.branches), 1), option.size_share - whole
            return lambda widths, dropped: (
                whole - per_branch * dropped.sum(-1) + weights_share * params(widths, dropped)
            )
        if name == "macs" and scale != 1:
            dense = float(space.costs.macs(*space.costs.dense))
            return lambda widths, dropped: space.costs_at(scale).macs(widths, dropped) / dense
        return space.costs.share(name)

    def predict(self, name: CostName, plan: Plan) -> float:
        return float(self.share(name, plan.precision, plan.scale)(*self._space.encode(plan)))

    def correction(self, name: CostName, plan: Plan) -> float:
        """By what factor the measured plans most like this one cost more than predicted."""
        if name not in self._measured:
            return 1
        option = self._option(plan.precision)
        dense = Plan(precision=plan.precision), option.latency_share if name == "latency" else option.size_share
        known = [
            dense,
            *(entry for entry in self._measured[name] if entry[0].precision.is_int8 == plan.precision.is_int8),
        ]
        errors = np.log([share / self.predict(name, other) for other, share in known])
        nearness = 1 / (np.array([self._distance(plan, other) for other, _ in known]) + 0.01) ** 3
        return float(np.exp(nearness @ errors / nearness.sum()))

    def _option(self, precision: Precision) -> PrecisionOption:
        return self._space.option_for(precision) or PrecisionOption()

    def _fit(self, is_int8: bool) -> Floats:
        """Latency as a non-negative mix of kinds of work. int8 has a mix of its own, since only some kinds gain."""
        if is_int8 not in self._weights:
            timed = [(plan, share) for plan, share in self._measured["latency"] if plan.precision.is_int8 == is_int8]
            timed = [
                (Plan(), 1),
                *((plan, share / self._option(plan.precision).latency_share) for plan, share in timed),
            ]
            relative = [self._relative(plan.scale, *self._space.encode(plan)) / share for plan, share in timed]
            work = self._features(1, *self._space.costs.dense)[: 2 * len(MAC_KINDS)]
            prior = np.concatenate([0.7 * work / max(work.sum(), 1), [0.02, 0.14, 0.12, 0.02]])
            rows = np.vstack([relative, _PRIOR_STRENGTH * np.eye(len(prior))])
            self._weights[is_int8] = nnls(rows, np.concatenate([np.ones(len(timed)), _PRIOR_STRENGTH * prior]))[0]
        return self._weights[is_int8]

    def _distance(self, one: Plan, other: Plan) -> float:
        def kept(plan: Plan) -> Floats:
            widths, dropped = self._space.encode(plan)
            return np.concatenate([widths / self._space.costs.widths * ~(dropped @ self._space.inside), dropped])

        apart = abs(one.scale - other.scale) + 0.1 * (one.precision != other.precision)
        return float(np.abs(kept(one) - kept(other)).mean()) + apart

    def _relative(self, scale: float, widths: NDArray, dropped: NDArray) -> Floats:
        return self._features(scale, widths, dropped) / self._dense_features

    @cached_property
    def _dense_features(self) -> Floats:
        return np.maximum(self._features(1, *self._space.costs.dense), 1)

    def _features(self, scale: float, widths: NDArray, dropped: NDArray) -> Floats:
        exact, padded = (self._space.costs_at(scale).by_kind(widths, dropped, block) for block in (1, _BLOCK))
        work = [totals[kind] for totals in (exact, padded) for kind in MAC_KINDS]
        return np.stack([*work, exact["params"], exact["elements"], exact["calls"], np.ones_like(work[0])], axis=-1)
