"""How a trial stands against the goal. Importing this does not import torch."""

from dataclasses import dataclass, replace

from search.records import Figures, Preparation, Timing, TrialScore
from search.space import CostName
from search.spec import Goal, JobSpec

_SPEED_RESERVE = 1.012


@dataclass(frozen=True)
class GoalCheck:
    goal: Goal
    cost_name: CostName
    dense: Figures

    @classmethod
    def of(cls, spec: JobSpec, preparation: Preparation) -> "GoalCheck":
        return cls(spec.goal, preparation.space.cost, preparation.dense)

    @property
    def cost_goal(self) -> float | None:
        """The share of the dense cost to reach, if the goal names one."""
        if self.goal.speedup:
            return 1 / self.goal.speedup
        if self.goal.latency_ms:
            return self.goal.latency_ms / self.dense.latency_ms
        return self.goal.macs or self.goal.params or self.size_goal

    @property
    def size_goal(self) -> float | None:
        """The share of the dense file's size to reach."""
        return self.goal.size_mb and self.dense.size_mb and self.goal.size_mb / self.dense.size_mb

    @property
    def max_drop_alone(self) -> float | None:
        """`max_drop`, if nothing else decides how much is cut."""
        return None if self.cost_goal else self.goal.max_drop

    def latency_share(self, timing: Timing) -> float:
        """A goal in milliseconds is judged by milliseconds, however fast the dense model ran beside it."""
        return timing.latency_ms / self.dense.latency_ms if self.goal.latency_ms else 1 / timing.speedup

    def cost(self, macs: int, params: int, timing: Timing, size_mb: float | None) -> float:
        if self.cost_name == "size" and size_mb and self.dense.size_mb:
            return size_mb / self.dense.size_mb
        shares = {"macs": macs / max(self.dense.macs, 1), "params": params / max(self.dense.params, 1)}
        return shares.get(self.cost_name, self.latency_share(timing))

    def meets(self, score: TrialScore) -> bool:
        return self.shortfall(score) == 0 and self.excess(score.drop_bound) == 0 and not score.is_harmful

    def surely_reaches(self, score: TrialScore) -> bool:
        """Whether it reaches the cost goal with a margin for timing noise."""
        return self.shortfall(replace(score, cost=score.cost * (_SPEED_RESERVE if self.goal.is_timed else 1))) == 0

    def shortfall(self, score: TrialScore) -> float:
        """By how much the cost, and the size, are above their goals, as shares of the dense model's."""
        over_size = self.excess_mb(score.size_mb) / (self.dense.size_mb or 1) if self.cost_name != "size" else 0
        return max(0.0, score.cost - (self.cost_goal or score.cost)) + over_size

    def excess_mb(self, size_mb: float | None) -> float:
        return max(0.0, size_mb - self.goal.size_mb) if size_mb and self.goal.size_mb else 0.0

    def excess(self, drop: float) -> float:
        return 0.0 if self.goal.max_drop is None else max(0.0, drop - self.goal.max_drop)

    def rank(self, score: TrialScore) -> tuple[float, ...]:
        """Lower is better. Divergence decides between equals: it is far less noisy than a metric on a few rows."""
        excess = self.excess(score.drop_bound)
        if self.cost_goal:
            # One that only just reaches a speed would often miss it when it is timed again.
            is_marginal = not self.surely_reaches(score)
            return self.shortfall(score), score.is_harmful, excess > 0, is_marginal, score.divergence
        return score.is_harmful, excess, score.cost, score.divergence


def dominates(one: tuple[float, float], other: tuple[float, float]) -> bool:
    return one[0] <= other[0] and one[1] <= other[1]


def undominated(points: dict[int, tuple[float, float]]) -> list[int]:
    found: list[int] = []
    for key in sorted(points, key=lambda key: (points[key], key)):
        if not found or points[key][1] < points[found[-1]][1]:
            found.append(key)
    return found


def knee_score(score: TrialScore, among: list[TrialScore]) -> float:
    """How far above the line from the dense model to the cheapest trial it lies; the knee scores highest."""
    cheapest = min(among, key=lambda other: other.cost)
    saved = (1 - score.cost) / max(1 - cheapest.cost, 1e-6)
    return saved - score.divergence / max(cheapest.divergence, 1e-12)
