"""Making a new trial: the cost that it should have, and a plan for that cost."""

import math
from functools import cached_property

import numpy as np

from pruning.plan import Plan
from pruning.runtimes import runtimes
from search.goals import undominated
from search.planning.cost_model import CostModel
from search.planning.planner import LATENCY_MARGIN, SIZE_MARGIN, SPEED_MARGIN, Params, Planner
from search.policy.state import SearchState
from search.records import Origin, Timing, TrialScore
from search.runs import Cut

_FIRST_COST = 0.82
"""With `max_drop` alone, until a trial shows what a cut loses."""
REMEMBERED = 200
"""The latest trials that are learnt from. More makes each decision slower."""


class Cutting:
    """Costs are shares of the dense float model's."""

    def __init__(self, state: SearchState) -> None:
        self.state, check = state, state.goal_check
        # A size is the same whenever it is measured, so its margin widens until one trial is within it.
        too_large = [check.excess_mb(score.size_mb) > 0 for score in state.scores.values()]
        self._size_margin = SIZE_MARGIN ** (1 + len(too_large) ** 2 * all(too_large))
        speed_margin = LATENCY_MARGIN if check.goal.latency_ms else SPEED_MARGIN
        margin = {"latency": speed_margin, "size": self._size_margin}.get(state.space.cost, 1 + 1e-9)
        self.goal_cost = (check.cost_goal or 1) / margin
        searched = (cut.trial for cut in state.cuts if cut.origin in ("allocated", "optuna"))
        self.searched = {trial: state.repaired[trial] for trial in searched if trial in state.repaired}
        """Without the baselines, which say little about what an allocated plan loses at their cost."""

    @cached_property
    def model(self) -> CostModel:
        state, check, dense_mb = self.state, self.state.goal_check, self.state.goal_check.dense.size_mb
        cuts = state.cuts[-REMEMBERED:]
        timed = [(cut.plan, state.timings[cut.trial]) for cut in cuts if cut.trial in state.timings]
        latencies = [(plan, check.latency_share(timing)) for plan, timing in timed if not timing.predicted]
        sizes = [(cut.plan, state.sizes[cut.trial] / dense_mb) for cut in cuts if dense_mb and cut.trial in state.sizes]
        return CostModel(state.space, latencies, sizes)

    @cached_property
    def cost_range(self) -> tuple[float, float]:
        """From the smallest cut up to the dense model, in the cheapest scheme unless that alone loses too much."""
        space, max_drop, scores = self.state.space, self.state.goal_check.max_drop_alone, self.state.scores.values()
        scheme = space.schemes[0].scheme
        low, high = (self.model.predict(space.cost, plan.with_scheme(scheme)) for plan in (space.smallest, Plan()))
        is_usable = max_drop is None or any(s.drop_bound <= max_drop and s.cost < 1.1 * high for s in scores)
        return low, high if is_usable or len(scores) < 2 else 1

    def cost_for_drop(self, drop: float) -> float:
        """Bisects between the trials that lose less and more. Within those, the drop is taken to follow log(cost)²."""
        (low, high), known = self.cost_range, self.searched.values()
        if not known:
            return max(low, high * _FIRST_COST ** (1 + len(self.state.cuts) / 2))
        growth = {score: max(drop, 1e-6) / max(score.drop_bound, drop / 100, 1e-9) for score in known}
        nearest = min(known, key=lambda score: (abs(math.log(growth[score])), score.cost))
        cost = high * min(nearest.cost / high, 0.97) ** np.clip(math.sqrt(growth[nearest]), 0.4, 2)
        above = min((score.cost for score in known if score.drop_bound <= drop), default=high)
        below = max((score.cost for score in known if score.drop_bound > drop and score.cost < above), default=0)
        return max(low, float(cost) if below < cost < above else (above + below) / 2)

    def cut(self, cost: float, origin: Origin, params: Params | None) -> Cut | None:
        """None if that plan has been tried."""
        space, size_goal = self.state.space, self.state.goal_check.size_goal
        size_budget = size_goal / self._size_margin if size_goal and space.cost != "size" else None
        return self.cut_by(Planner(space, self.model, size_budget).plan(cost, params), origin, params)

    def cut_by(self, plan: Plan, origin: Origin, params: Params | None = None) -> Cut | None:
        state = self.state
        if any(cut.plan == plan and state.runs[cut.index].status != "cancelled" for cut in state.cuts):
            return None
        return Cut(
            **state.next_step(len(state.cuts)),
            plan=plan,
            origin="int8" if not plan.choices and plan.scheme == state.space.int8_alone else origin,
            params=dict(params or {}),
            rivals=self._rivals(),
            predicted=self._predicted(plan) if runtimes()[state.spec.latency.runtime].builds_slowly else None,
        )

    def _predicted(self, plan: Plan) -> Timing:
        share = self.model.predict("latency", plan) * self.model.correction("latency", plan)
        return Timing.predicted_at(share, self.state.goal_check.dense.latency_ms, self.state.preparation.hardware)

    def _rivals(self) -> list[TrialScore]:
        """The best and the front, among the runs that have files."""
        state, check = self.state, self.state.goal_check
        scores = {index: score for index, score in state.scores.items() if state.runs[index].has_files}
        chosen = {*undominated({index: (score.cost, score.drop) for index, score in scores.items()})}
        if check.max_drop_alone is not None:
            chosen |= {*undominated({index: (score.cost, score.divergence) for index, score in scores.items()})}
        chosen |= {*sorted(scores, key=lambda index: check.rank(scores[index]))[:1]}
        return [scores[index] for index in sorted(chosen)]
