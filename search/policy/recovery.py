"""How deep a cut fine-tuning will bring back within `max_drop`, going by the job's own results so far."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from search.fine_tunes import FineTune
from search.policy.promotion import Promoter

_RECOVERY_EXPONENT = 0.2
"""Training leaves (1 + steps / pace) ** -exponent of the repaired model's divergence. The pace is measured."""
_ASSUMED_PACE, _ASSUMED_PACE_WITH_TRAINED_NORMS = 150, 20
"""Until a fine-tune has been seen."""
_NEAR = 0.4
"""A result counts for less as the log of its drop gets this far from that of the limit."""
_WEIGHT_OF_FINE_TUNED = 5.0
"""A fine-tuned model loses less of the metric than a repaired one of the same divergence."""


class Recovery:
    def __init__(self, limit: float, promoter: Promoter, tunes: Sequence[FineTune], trains_norms: bool) -> None:
        self._limit, self._promoter = limit, promoter
        self._assumed_pace = _ASSUMED_PACE_WITH_TRAINED_NORMS if trains_norms else _ASSUMED_PACE
        self._tunes = [tune for tune in tunes if tune.trained.steps and tune.order.trial in promoter.repaired]

    @property
    def has_passed(self) -> bool:
        """Whether a finalist is within the limit."""
        return any(order.rung == 2 and score.drop_bound <= self._limit for order, score in self._promoter.results)

    def leader(self) -> int | None:
        """The cheapest cut that is within the limit."""
        results = sorted(self._promoter.results, key=lambda result: result[1].cost)
        within = (order.trial for order, score in results if score.drop_bound <= self._limit)
        return next((trial for trial in within if trial in self._promoter.repaired), None)

    def aim(self, steps: float, boldness: float = 1, without: Collection[int] = ()) -> int | None:
        """The cheapest trial that so many more steps should bring within the limit; or the likeliest to gain anything.

        `boldness` multiplies the divergence that is taken to be within it.
        """
        promoter = self._promoter
        passed = min((score.cost for _, score in promoter.results if score.drop_bound <= self._limit), default=math.inf)
        trials = dict.fromkeys([*promoter.curve(), *(tune.order.trial for tune in self._tunes)])
        costs = {trial: promoter.repaired[trial].cost for trial in trials if trial not in without}
        expected = {trial: self._expected(trial, steps) for trial, cost in costs.items() if cost < passed}
        allowed = boldness * self._allowed_divergence()
        within = [trial for trial, divergence in expected.items() if divergence <= allowed]
        return min(within, key=costs.__getitem__) if within else min(expected, key=expected.__getitem__, default=None)

    def _allowed_divergence(self) -> float:
        """Each result's divergence, scaled to the limit. One drop alone is too noisy to go by."""
        limit, results = max(self._limit, 1e-3), self._promoter.results
        excess = np.log([max(score.drop_bound, limit / 5) / limit for _, score in results])
        weights = [_WEIGHT_OF_FINE_TUNED**order.rung for order, _ in results] / (1 + (excess / _NEAR) ** 2) ** 2
        logs = np.log([score.divergence + 1e-12 for _, score in results])
        return float(np.exp(np.average(logs - excess, weights=weights)))

    def _expected(self, trial: int, steps: float) -> float:
        now = self._promoter.best[trial].divergence
        if not self._tunes:
            return float(now * (1 + steps / self._assumed_pace) ** -_RECOVERY_EXPONENT)
        done = max((tune.trained.steps for tune in self._tunes if tune.order.trial == trial), default=0)
        longest = max(self._tunes, key=lambda tune: tune.trained.steps)
        seen = longest.order.trial
        left = (self._promoter.best[seen].divergence + 1e-12) / (self._promoter.repaired[seen].divergence + 1e-12)
        speed = (left ** (-1 / _RECOVERY_EXPONENT) - 1) / longest.trained.steps
        return float(now * ((1 + speed * (done + steps)) / (1 + speed * done)) ** -_RECOVERY_EXPONENT)
