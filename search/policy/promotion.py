"""Which trial is fine-tuned next."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from search.goals import GoalCheck, knee_score
from search.policy.standings import standings, undominated
from search.records import Run, TrialScore
from search.space import Space

_SPEED_RESERVE = 1.012
_CLOSE_BEHIND, _CLOSE_BEHIND_IN_DEPTH = 2.0, 1.3
"""Factors on the best divergence, within which another kind of plan may overtake it in fine-tuning."""


class Promoter:
    """Trials go by their numbers."""

    def __init__(self, goal_check: GoalCheck, space: Space, runs: Sequence[Run], without: Collection[int] = ()) -> None:
        self._goal_check, table = goal_check, standings(goal_check, runs)
        self.results = [(run.order, table[run.order.index]) for run in runs if run.order.index in table]
        # Where nothing was cut, there is nothing to recover.
        first = [(order, score) for order, score in self.results if order.rung == 0 and not space.is_uncut(order)]
        first = [(order, score) for order, score in first if order.trial not in without]
        self.repaired = {order.trial: score for order, score in first}
        self.best = {order.trial: score for order, score in sorted(self.results, key=lambda each: -each[1].divergence)}
        self._kinds = {order.trial: (order.precision, order.scale, len(order.dropped)) for order, _ in first}

    def contender(self) -> int | None:
        """The most promising trial, as repaired."""
        return next(iter(self._in_order(self.repaired)), None)

    def other_kind(self, taken: Collection[int]) -> int | None:
        """A trial that is not far behind, with a precision, input scale or depth that none of `taken` has.

        Among plans of one kind the order after repair holds, but fine-tuning recovers more of one kind than another.
        """
        ranked, seen = self._in_order(self.repaired), {self._kinds[trial] for trial in taken if trial in self._kinds}
        for trial in ranked if self._goal_check.target else ():
            is_only_deeper = self._kinds[trial][:2] in {kind[:2] for kind in seen}
            behind = self.repaired[trial].divergence / (self.repaired[ranked[0]].divergence + 1e-12)
            is_close = behind < (_CLOSE_BEHIND_IN_DEPTH if is_only_deeper else _CLOSE_BEHIND)
            if self._kinds[trial] not in seen and is_close and self.is_safe(trial):
                return trial
        return None

    def finalist(self, contenders: Collection[int]) -> int | None:
        safe = {trial: self.best[trial] for trial in contenders if trial in self.repaired and self.is_safe(trial)}
        return self._in_order(safe)[0] if safe else self.contender()

    def is_safe(self, trial: int) -> bool:
        """Whether it reaches the target, with a margin for timing noise."""
        return self._goal_check.shortfall(self._with_reserve(self.repaired[trial])) == 0

    def front_points(self) -> list[int]:
        """The knee, then a milder and a deeper cut, each about halfway from it to that end of the front."""
        costs = {trial: self.repaired[trial].cost for trial in self.curve()}
        knee = self._in_order(self.repaired)[0]
        halfway = [(costs[knee] + end(costs.values())) / 2 for end in (max, min)]
        sides = [[t for t in costs if costs[t] > costs[knee]], [t for t in costs if costs[t] < costs[knee]]]
        nearest = zip(sides, halfway, strict=True)
        return [knee, *(min(side, key=lambda t: abs(costs[t] - middle)) for side, middle in nearest if side)]

    def curve(self) -> list[int]:
        return undominated({trial: (entry.cost, entry.divergence) for trial, entry in self.repaired.items()})

    def _in_order(self, table: dict[int, TrialScore]) -> list[int]:
        if self._goal_check.target:
            return sorted(table, key=lambda trial: self._goal_check.rank(self._with_reserve(table[trial])))
        among = list(table.values())
        return sorted(self.curve(), key=lambda trial: -knee_score(table[trial], among))

    def _with_reserve(self, score: TrialScore) -> TrialScore:
        return replace(score, cost=score.cost * _SPEED_RESERVE) if self._goal_check.goal.is_timed else score
