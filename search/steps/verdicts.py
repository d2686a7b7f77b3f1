"""From a model's measurements to its verdict, and the sentences that explain one that is not `met`."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from prunery._verdicts import Verdict
from pruning.tasks.intervals import Comparison
from pruning.tasks.parts import HARM_FACTOR, PartScore
from search.goals import GoalCheck
from search.records import Timing, TrialScore
from search.report import DeviceCheck, Part


@dataclass(frozen=True)
class Judgement:
    goal_check: GoalCheck
    scored: Comparison
    parts: list[PartScore]
    cost: float
    """As a share of the dense model's."""
    size_mb: float | None
    device_check: DeviceCheck | None = None
    is_as_asked: bool = True
    """False if the job's runtime could not hold the model."""

    @cached_property
    def harmed(self) -> list[PartScore]:
        return [part for part in self.parts if part.is_harmed(self.goal_check.goal.max_drop)]

    @property
    def verdict(self) -> Verdict | None:
        check, scored = self.goal_check, self.scored
        if not check.goal.model_dump(exclude_none=True):
            return None
        shortfall = check.shortfall(TrialScore(self.cost, 0, scored.drop, scored.drop_bound, self.size_mb))
        if shortfall or check.excess(scored.drop) or self.harmed or not self.is_as_asked or self._device_warnings():
            return "missed"
        return "unsettled" if check.excess(scored.drop_bound) else "met"

    @property
    def is_conclusive(self) -> bool:
        return (max_drop := self.goal_check.goal.max_drop) is None or self.scored.settles(max_drop)

    @property
    def samples_to_settle(self) -> int | None:
        return None if self.is_conclusive else self.scored.rows_to_settle(self.goal_check.goal.max_drop or 0)

    def report_fields(self) -> dict[str, Any]:
        harmed = {id(part) for part in self.harmed}
        parts = [Part(**asdict(part), harmed=id(part) in harmed) for part in self.parts]
        return {"verdict": self.verdict, "parts": sorted(parts, key=lambda part: not part.harmed)}

    def warnings(self, timing: Timing) -> list[str]:
        return [*self._cost_warnings(timing), *self._drop_warnings(), *self._device_warnings()]

    def _device_warnings(self) -> list[str]:
        if self.device_check is None or self.device_check.agrees:
            return []
        return [
            f"The file computes differently on the device: its outputs differ by {self.device_check.difference:.0%} "
            "from those that were scored, so the accuracy does not hold there. Update the device's runtime, or convert "
            "the job to another runtime or precision."
        ]

    def _cost_warnings(self, timing: Timing) -> list[str]:
        check, goal, found = self.goal_check, self.goal_check.goal, []
        if check.cost_goal and self.cost > check.cost_goal:
            if goal.speedup:
                found.append(f"The goal was {goal.speedup:g}x, but the nearest model measured {timing.speedup:.2f}x.")
            elif goal.latency_ms:
                found.append(
                    f"The goal was {goal.latency_ms:g} ms, but the nearest model takes {timing.latency_ms:.3g} ms."
                )
            elif goal.macs or goal.params:
                found.append(f"The goal was to keep {check.cost_goal:g}, but the nearest model keeps {self.cost:.3g}.")
        if check.excess_mb(self.size_mb):
            found.append(f"The goal was {goal.size_mb:g} MB, but the nearest model's file has {self.size_mb:.4g} MB.")
        if timing.speedup_interval[0] <= 1 and not goal.is_timed and check.cost_name not in ("params", "size"):
            found.append(
                "The pruned model is not measurably faster at this batch size. A speedup goal searches for speed."
            )
        return found

    def _drop_warnings(self) -> list[str]:
        scored, max_drop, found = self.scored, self.goal_check.goal.max_drop, []
        if max_drop is None:
            return []
        if scored.drop > max_drop:
            found.append(f"The drop on the test data is {scored.drop:.2f}, above the limit of {max_drop:g}.")
        if self.harmed:
            worst, more = self.harmed[0], len(self.harmed) - 1
            found.append(
                f"Harmed: {worst.name}, whose {worst.metric_name} goes from {worst.dense:.4g} to {worst.pruned:.4g}. "
                f"It surely loses more than {HARM_FACTOR * max_drop:g}, which is {HARM_FACTOR} times the limit"
                + (f", and so {'do' if more > 1 else 'does'} {more:,} more." if more else ".")
            )
        if not self.is_conclusive:
            (low, high), enough = scored.drop_interval, self.samples_to_settle
            remedy = f"About {enough:,} would." if enough else "It is too near the limit for any practical number to."
            found.append(
                f"Not conclusive: the drop is between {low:z.2f} and {high:z.2f} with 95% confidence, so "
                f"{scored.rows:,} test sample{'s' * (scored.rows != 1)} cannot settle whether it is within "
                f"{max_drop:g}. {remedy}"
            )
        return found
