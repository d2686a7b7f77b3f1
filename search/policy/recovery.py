"""How deep a cut fine-tuning will bring back within `max_drop`, going by the job's own results so far."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from search.fine_tunes import FineTune
from search.policy.promotion import Promoter

_RECOVERY_EXPONENT = 0.2
"""Training leaves (1 + steps / pace) ** -exponent of the repaired model's divergence. The pace is measured."""
_ASSUMED_PACE, _ASSUMED_PACE_WITH_TRAINED_NORMS = 150, 8
"""Until a fine-tune has been seen."""
_NEAR = 0.4
"""A result counts for less as the log of its drop gets this far from that of the limit."""
_WEIGHT_OF_FINE_TUNED = 5.0
"""A fine-tuned model loses less of the metric than a repaired one of the same divergence."""
_HOPELESS, _HOPELESS_AT_THE_ASSUMED_PACE = 1.3, 2.0
"""A cut that is expected to end with so many times the divergence that the limit allows."""
_CLOSE_ENOUGH = 0.8
"""A cut that is expected to use this share of that divergence is not worth bettering."""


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
        if within := [trial for trial, divergence in expected.items() if divergence <= allowed]:
            return min(within, key=costs.__getitem__)
        most = allowed * (_HOPELESS if self._tunes else _HOPELESS_AT_THE_ASSUMED_PACE)
        hopeful = [trial for trial in expected if expected[trial] <= most or passed == math.inf]
        return min(hopeful, key=expected.__getitem__, default=None)

    def recoverable(self, steps: float) -> float:
        """The divergence after repair that so many steps should bring just within the limit."""
        return self._allowed_divergence() / self._share_left(steps)

    def aim_of_a_new_cut(self, steps: float, boldness: float) -> float:
        """Its divergence after repair, in the middle of those that are close enough."""
        return math.sqrt(_CLOSE_ENOUGH) * boldness * self.recoverable(steps)

    def has_room(self, steps: float, boldness: float) -> bool:
        """Whether so many steps should bring back a clearly deeper cut than the leader."""
        leader = self.leader()
        reached = 0 if leader is None else self._promoter.repaired[leader].divergence
        return reached <= _CLOSE_ENOUGH * boldness * self.recoverable(steps)

    def is_close(self, steps: float, boldness: float) -> bool:
        """Whether the trial to aim at should end just within the limit."""
        allowed, trial = boldness * self._allowed_divergence(), self.aim(steps, boldness)
        return trial is not None and _CLOSE_ENOUGH * allowed <= self._expected(trial, steps) <= allowed

    def _allowed_divergence(self) -> float:
        """Each result's divergence, scaled to the limit. One drop alone is too noisy to go by."""
        limit, results = max(self._limit, 1e-3), self._promoter.results
        excess = np.log([max(score.drop_bound, limit / 5) / limit for _, score in results])
        weights = [_WEIGHT_OF_FINE_TUNED**order.rung for order, _ in results] / (1 + (excess / _NEAR) ** 2) ** 2
        logs = np.log([score.divergence + 1e-12 for _, score in results])
        return float(np.exp(np.average(logs - excess, weights=weights)))

    def _expected(self, trial: int, steps: float) -> float:
        done = max((tune.trained.steps for tune in self._tunes if tune.order.trial == trial), default=0)
        return self._promoter.best[trial].divergence * self._share_left(done + steps) / self._share_left(done)

    def _share_left(self, steps: float) -> float:
        """Of the repaired model's divergence."""
        speed = 1 / self._assumed_pace
        if longest := max(self._tunes, key=lambda tune: tune.trained.steps, default=None):
            best, repaired = (table[longest.order.trial] for table in (self._promoter.best, self._promoter.repaired))
            left = (best.divergence + 1e-12) / (repaired.divergence + 1e-12)
            speed = (left ** (-1 / _RECOVERY_EXPONENT) - 1) / longest.trained.steps
        return float((1 + speed * steps) ** -_RECOVERY_EXPONENT)
