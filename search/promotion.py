"""Which trial is fine-tuned next."""

from collections.abc import Sequence
from dataclasses import replace

from search.goals import Judge, Standing, knee_score
from search.records import Run
from search.standings import standings, undominated

_SPEED_RESERVE = 1.012
_RECOVERY_EXPONENT = 0.6
_OPTIMISM_PER_RUNG = 1.7


class Promoter:
    """Every method returns a trial's number, or None."""

    def __init__(self, judge: Judge, runs: Sequence[Run]) -> None:
        self._judge, table = judge, standings(judge, runs)
        self._results = [(run.order, table[run.order.index]) for run in runs if run.order.index in table]
        self._repaired = {order.trial: standing for order, standing in self._results if order.rung == 0}

    def contender(self, taken: set[int]) -> int | None:
        """The most promising trial that is not yet taken."""
        return next((trial for trial in self._in_order(self._repaired) if trial not in taken), None)

    def finalist(self, contenders: set[int]) -> int | None:
        briefly = {order.trial: standing for order, standing in self._results if order.trial in contenders}
        safe = {trial: standing for trial, standing in briefly.items() if self.is_safe(trial)}
        if not safe and any(map(self.is_safe, self._repaired)):
            return self.contender(contenders)
        if not self._judge.target:
            # The knee is a place on the whole curve, which only the first rung covers.
            return self.contender(set())
        return next(iter(self._in_order(safe or briefly or self._repaired)), None)

    def is_safe(self, trial: int) -> bool:
        return self._judge.shortfall(self._with_reserve(self._repaired[trial]).cost) == 0

    def boldest_within_limit(self, rung: int) -> int | None:
        """The cheapest trial whose drop, after this rung, is expected to stay within `max_drop`."""
        limit = self._judge.goal.max_drop or 0.0
        curve = self._curve()
        passed = min((result.cost for _, result in self._results if result.drop_bound <= limit), default=1e9)
        bolder = [trial for trial in curve if self._repaired[trial].cost < passed]
        if not bolder:
            return None
        # Judge by the best-trained result nearest to the limit: later rungs recover more than earlier ones did.
        order, result = min(self._results, key=lambda entry: (-entry[0].rung, abs(entry[1].drop_bound - limit)))
        allowed = limit * _OPTIMISM_PER_RUNG ** (rung - order.rung) / max(result.drop_bound, limit / 5, 1e-6)
        ceiling = self._repaired[order.trial].divergence * allowed ** (1 / _RECOVERY_EXPONENT)
        return next((trial for trial in bolder if self._repaired[trial].divergence <= ceiling), bolder[-1])

    def _curve(self) -> list[int]:
        return undominated({trial: (entry.cost, entry.divergence) for trial, entry in self._repaired.items()})

    def _in_order(self, table: dict[int, Standing]) -> list[int]:
        if self._judge.target:
            return sorted(table, key=lambda trial: self._judge.rank(self._with_reserve(table[trial])))
        among = list(table.values())
        return sorted(self._curve(), key=lambda trial: -knee_score(table[trial], among))

    def _with_reserve(self, standing: Standing) -> Standing:
        return replace(standing, cost=standing.cost * _SPEED_RESERVE) if self._judge.goal.speedup else standing
