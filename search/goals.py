"""How a trial stands against the goal. Importing this does not import torch."""

from dataclasses import dataclass

from search.records import Figures, Preparation, TrialScore
from search.space import CostName
from search.spec import Goal, JobSpec


@dataclass(frozen=True)
class GoalCheck:
    goal: Goal
    cost_name: CostName
    dense: Figures

    @classmethod
    def of(cls, spec: JobSpec, preparation: Preparation) -> "GoalCheck":
        return cls(spec.goal, preparation.space.cost, preparation.dense)

    @property
    def target(self) -> float | None:
        """The share of the dense cost to reach, if the goal names one."""
        return 1 / self.goal.speedup if self.goal.speedup else self.goal.macs or self.goal.params

    @property
    def limit(self) -> float | None:
        """`max_drop`, if that alone decides how much is cut."""
        return None if self.target else self.goal.max_drop

    def cost(self, macs: int, params: int, speedup: float) -> float:
        shares = {"macs": macs / max(self.dense.macs, 1), "params": params / max(self.dense.params, 1)}
        return shares.get(self.cost_name, 1 / speedup)

    def meets(self, cost: float, drop: float) -> bool:
        return self.shortfall(cost) == 0 and self.excess(drop) == 0

    def shortfall(self, cost: float) -> float:
        return max(0.0, cost - (self.target or cost))

    def excess(self, drop: float) -> float:
        return 0.0 if self.goal.max_drop is None else max(0.0, drop - self.goal.max_drop)

    def rank(self, score: TrialScore) -> tuple[float, ...]:
        """Lower is better. Divergence decides between equals: it is far less noisy than a metric on a few rows."""
        excess = self.excess(score.drop_bound)
        if self.target:
            return self.shortfall(score.cost), excess > 0, score.divergence
        return excess, score.cost, score.divergence


def dominates(one: tuple[float, float], other: tuple[float, float]) -> bool:
    return one[0] <= other[0] and one[1] <= other[1]


def knee_score(score: TrialScore, among: list[TrialScore]) -> float:
    """How far above the line from the dense model to the cheapest trial it lies; the knee scores highest."""
    cheapest = min(among, key=lambda other: other.cost)
    saved = (1 - score.cost) / max(1 - cheapest.cost, 1e-6)
    return saved - score.divergence / max(cheapest.divergence, 1e-12)
