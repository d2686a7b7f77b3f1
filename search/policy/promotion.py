"""Which trial is fine-tuned next."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from search.goals import GoalCheck, knee_score
from search.policy.standings import standings, undominated
from search.records import Run, TrialScore
from search.space import Space

_SPEED_RESERVE = 1.012
_CLOSE_BEHIND = 2.0
_RECOVERY_EXPONENT = 0.6
_OPTIMISM_PER_RUNG = 1.7


class Promoter:
    """Every method returns a trial's number, or None."""

    def __init__(self, goal_check: GoalCheck, space: Space, runs: Sequence[Run], without: Collection[int] = ()) -> None:
        self._goal_check, table = goal_check, standings(goal_check, runs)
        self._results = [(run.order, table[run.order.index]) for run in runs if run.order.index in table]
        # Where nothing was cut, there is nothing to recover.
        first = [(order, score) for order, score in self._results if order.rung == 0 and not space.is_uncut(order)]
        first = [(order, score) for order, score in first if order.trial not in without]
        self._repaired = {order.trial: score for order, score in first}
        self._variants = {order.trial: (order.precision, order.scale) for order, _ in first}

    @property
    def has_candidates(self) -> bool:
        return bool(self._repaired)

    def contender(self, taken: set[int]) -> int | None:
        """The most promising trial that is not yet taken.

        Fine-tuning recovers more at one input scale than at another, so a scale or precision that no contender has
        yet goes first, if it is not far behind.
        """
        free = [trial for trial in self._in_order(self._repaired) if trial not in taken]
        seen = {self._variants[trial] for trial in taken}
        for trial in free if self._goal_check.target and seen else ():
            is_close = self._repaired[trial].divergence < _CLOSE_BEHIND * self._repaired[free[0]].divergence
            if self._variants[trial] not in seen and is_close and self.is_safe(trial):
                return trial
        return next(iter(free), None)

    def finalist(self, contenders: set[int]) -> int | None:
        briefly = {order.trial: score for order, score in self._results if order.trial in contenders}
        safe = {trial: score for trial, score in briefly.items() if self.is_safe(trial)}
        if not safe and any(map(self.is_safe, self._repaired)):
            return self.contender(contenders)
        if not self._goal_check.target:
            # The knee is a place on the whole curve, which only the first rung covers.
            return self.contender(set())
        return next(iter(self._in_order(safe or briefly or self._repaired)), None)

    def is_safe(self, trial: int) -> bool:
        """Whether it reaches the target, with a margin for timing noise."""
        return self._goal_check.shortfall(self._with_reserve(self._repaired[trial])) == 0

    def cheapest_within_limit(self, rung: int) -> int | None:
        """The cheapest trial whose drop, after this rung, is expected to stay within `max_drop`."""
        limit = self._goal_check.goal.max_drop or 0.0
        curve = self._curve()
        passed = min((result.cost for _, result in self._results if result.drop_bound <= limit), default=1e9)
        cheaper = [trial for trial in curve if self._repaired[trial].cost < passed]
        if not cheaper:
            return None
        cut = [entry for entry in self._results if entry[0].trial in self._repaired]
        # Go by the best-trained result nearest to the limit: later rungs recover more than earlier ones did.
        order, result = min(cut, key=lambda entry: (-entry[0].rung, abs(entry[1].drop_bound - limit)))
        allowed = limit * _OPTIMISM_PER_RUNG ** (rung - order.rung) / max(result.drop_bound, limit / 5, 1e-6)
        ceiling = self._repaired[order.trial].divergence * allowed ** (1 / _RECOVERY_EXPONENT)
        return next((trial for trial in cheaper if self._repaired[trial].divergence <= ceiling), cheaper[-1])

    def _curve(self) -> list[int]:
        return undominated({trial: (entry.cost, entry.divergence) for trial, entry in self._repaired.items()})

    def _in_order(self, table: dict[int, TrialScore]) -> list[int]:
        if self._goal_check.target:
            return sorted(table, key=lambda trial: self._goal_check.rank(self._with_reserve(table[trial])))
        among = list(table.values())
        return sorted(self._curve(), key=lambda trial: -knee_score(table[trial], among))

    def _with_reserve(self, score: TrialScore) -> TrialScore:
        return replace(score, cost=score.cost * _SPEED_RESERVE) if self._goal_check.goal.is_timed else score
