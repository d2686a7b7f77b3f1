"""What a plan costs as a share of the dense float model: MACs and parameters are counted, the others fitted."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import nnls

from pruning.costs import MAC_KINDS, Floats
from pruning.plan import Plan, Scheme
from search.space import CostName, SchemeOption, Space

Share = Callable[[Floats], Floats]
"""From the choices' values, whose leading axes are a batch of plans."""
Measured = Sequence[tuple[Plan, float]]
_PRIOR_STRENGTH = 0.04
"""More keeps the fit closer to "time follows MACs", and needs more timings to learn otherwise."""
_BLOCK = 16
_NEAREST_TRIAL, _NEAREST_DRAFT = 0.01, 0.08
"""Added to the distance of a measured plan. A draft's brief timing can be a tenth off, so a trial's overrules it."""
_TIME_PER_MAC = [5 if kind == "attention" else 1 for kind in MAC_KINDS]
"""Until timings say otherwise. Attention's products are small, stay in float, and bring a softmax with them."""


class CostModel:
    def __init__(self, space: Space, latencies: Measured = (), sizes: Measured = ()) -> None:
        """The `latencies` are those of trials, beside the drafts' that the space holds."""
        drafts = [(timed.plan, timed.share) for timed in space.timings]
        self._space, self._measured = space, {"latency": [*drafts, *latencies], "size": sizes}
        self._dense_features = np.maximum(self._features(space.costs.encode(Plan())), 1)
        self._mixes: dict[str, Floats] = {}

    def share(self, name: CostName, scheme: Scheme) -> Share:
        space, costs, option = self._space, self._space.costs, self._option(scheme)
        if name == "latency":
            weights = self._mix(scheme) * option.latency_share / self._dense_features
            return lambda values: self._features(values) @ weights
        if name == "size":
            calls = [float(costs.by_kind(costs.encode(plan))["calls"]) for plan in (space.smallest, Plan())]
            (least, whole), params = space.graph_size_shares, costs.share("params")
            # What layers in float add to the leanest scheme shrinks with the layers, and not with an embedding.
            leanest = min(each.size_share for each in (option, *space.schemes) if each.scheme.weights == scheme.weights)
            per_call, macs = (whole - least) / max(calls[1] - calls[0], 1), costs.share("macs")
            return lambda values: (
                (whole + per_call * (costs.by_kind(values)["calls"] - calls[1]))
                + ((leanest - whole) * params(values) + (option.size_share - leanest) * macs(values))
            )
        return costs.share(name)

    def predict(self, name: CostName, plan: Plan) -> float:
        return float(self.share(name, plan.scheme)(self._space.costs.encode(plan)))

    def correction(self, name: CostName, plan: Plan) -> float:
        """By what factor the measured plans most like this one cost more than predicted."""
        if name not in self._measured:
            return 1
        option = self._option(plan.scheme)
        dense = Plan(scheme=plan.scheme), option.latency_share if name == "latency" else option.size_share
        known = [dense, *self._like(name, plan.scheme)]
        errors = np.log([share / self.predict(name, other) for other, share in known])
        drafts = {id(timed.plan) for timed in self._space.timings}
        least = [_NEAREST_TRIAL if id(other) not in drafts else _NEAREST_DRAFT for other, _ in known]
        nearness = 1 / (np.array([self._distance(plan, other) for other, _ in known]) + least) ** 3
        return float(np.exp(nearness @ errors / nearness.sum()))

    def _option(self, scheme: Scheme) -> SchemeOption:
        return self._space.option_for(scheme) or SchemeOption()

    def _like(self, name: CostName, scheme: Scheme) -> Measured:
        return [(plan, share) for plan, share in self._measured[name] if plan.scheme.weights == scheme.weights]

    def _mix(self, scheme: Scheme) -> Floats:
        """Latency as a non-negative mix of kinds of work. Each type of weights has its own, as only some kinds gain."""
        if scheme.weights not in self._mixes:
            dense = self._features(self._space.costs.encode(Plan()))
            rows, work = [dense / self._dense_features], dense[: 2 * len(MAC_KINDS)] * np.tile(_TIME_PER_MAC, 2)
            for plan, share in self._like("latency", scheme):
                relative = self._features(self._space.costs.encode(plan)) / self._dense_features
                rows.append(relative * self._option(plan.scheme).latency_share / share)
            prior = np.concatenate([0.7 * work / max(work.sum(), 1), [0.02, 0.14, 0.12, 0.02]])
            wanted = np.concatenate([np.ones(len(rows)), _PRIOR_STRENGTH * prior])
            self._mixes[scheme.weights] = nnls(np.vstack([rows, _PRIOR_STRENGTH * np.eye(len(prior))]), wanted)[0]
        return self._mixes[scheme.weights]

    def _distance(self, one: Plan, other: Plan) -> float:
        apart = np.abs(self._space.kept_shares(one) - self._space.kept_shares(other))
        weights = [1 if choice.is_global else 1 / len(apart) for choice in self._space.choices]
        return float(apart @ weights) + 0.1 * (one.scheme != other.scheme)

    def _features(self, values: Floats) -> Floats:
        exact, padded = (self._space.costs.by_kind(values, block) for block in (1, _BLOCK))
        work = [totals[kind] for totals in (exact, padded) for kind in MAC_KINDS]
        return np.stack([*work, exact["params"], exact["elements"], exact["calls"], np.ones_like(work[0])], axis=-1)
