"""What the policy knows, read once from a job's runs."""

import math
import statistics
from collections.abc import Sequence
from functools import cached_property

from search.fine_tunes import fine_tunes, superseded
from search.goals import GoalCheck
from search.policy.drop_estimates import drop_bounds
from search.records import Preparation, TrialScore
from search.runs import Cut, Measure, Round, Run
from search.spec import JobSpec


class SearchState:
    """Trials go by their numbers, and runs by their indices. "Own" is what belongs to the round now under way."""

    def __init__(
        self, spec: JobSpec, preparation: Preparation, runs: Sequence[Run], elapsed: float = 0, slots: int = 1
    ) -> None:
        """`elapsed` is the job's seconds so far, and `slots` the number of workers that can serve it."""
        self.spec, self.preparation, self.space = spec, preparation, preparation.space
        self.runs, self.elapsed, self.slots = {run.step.index: run for run in runs}, elapsed, max(slots, 1)
        self.goal_check = GoalCheck.of(spec, preparation)
        self.cuts = [run.step for run in runs if isinstance(run.step, Cut)]
        self.measures = [run.step for run in runs if isinstance(run.step, Measure)]
        self.fine_tunes = fine_tunes(runs)
        outcomes = [(run.step.trial, run.outcome) for run in runs if run.outcome]
        self.timings = {trial: outcome.timing for trial, outcome in outcomes if outcome.timing}
        """By trial, the latest. A `Measure` times for longer, and was not picked for a lucky figure."""
        self.sizes = {trial: outcome.size_mb for trial, outcome in outcomes if outcome.size_mb}

        budget = spec.budget.trials, spec.budget.minutes
        self.own_runs = [run for run in runs if run.step.round.budget == budget]
        self.own_fine_tunes = [tune for tune in self.fine_tunes if tune.step.round.budget == budget]
        self.round = self.own_runs[0].step.round if self.own_runs else Round(budget=budget, start=elapsed)
        self.end = (spec.budget.seconds or math.inf) - self.space.verify_seconds

    @cached_property
    def scores(self) -> dict[int, TrialScore]:
        """By run, for the runs that are results."""
        others = superseded(self.fine_tunes) | {step.index for step in self.measures if step.source is not None}
        results = [run for index, run in self.runs.items() if run.status == "succeeded" and index not in others]
        max_drop, scores = self.spec.goal.max_drop, {}
        bounds = {} if max_drop is None else drop_bounds(results, max_drop)
        for step, result in ((run.step, run.outcome) for run in results if run.outcome):
            size_mb, bound = self.sizes.get(step.trial), bounds.get(step.index, result.drop_bound)
            cost = self.goal_check.cost(result.macs, result.params, self.timings[step.trial], size_mb)
            scores[step.index] = TrialScore(cost, result.loss, result.drop, bound, size_mb, bool(result.harmed))
        return scores

    @cached_property
    def repaired(self) -> dict[int, TrialScore]:
        """By trial, before any fine-tune."""
        return {cut.trial: self.scores[cut.index] for cut in self.cuts if cut.index in self.scores}

    def best_runs(self, with_files: bool = False) -> dict[int, int]:
        """By trial, the run that diverges least. Of two equals, the later."""
        indices = (index for index in self.scores if self.runs[index].has_files or not with_files)
        return {self.runs[at].step.trial: at for at in sorted(indices, key=lambda at: -self.scores[at].divergence)}

    @cached_property
    def trial_seconds(self) -> float:
        return statistics.median(outcome.seconds for cut in self.cuts if (outcome := self.runs[cut.index].outcome))

    @property
    def has_step_budget(self) -> bool:
        """Whether steps, and not the clock, end a fine-tune."""
        return self.end == math.inf or len(self.cuts) >= (self.spec.budget.trials or math.inf)

    @property
    def uncut_wins(self) -> bool:
        """Whether the best trial meets the goal with nothing cut, as int8 alone may. No cut would lose less."""
        if not self.goal_check.cost_goal or not self.scores:
            return False
        best = min(self.scores, key=lambda index: self.goal_check.rank(self.scores[index]))
        return not self.runs[best].step.plan.choices and self.goal_check.meets(self.scores[best])

    def next_step(self, trial: int) -> dict:
        """The fields that every step has, but for its plan."""
        return {"index": len(self.runs), "trial": trial, "round": self.round, "clock": self.elapsed}
