"""Where a job stands in the budget that it is spending. Extending a job starts another such round."""

import math
import statistics
from collections.abc import Sequence

from pruning.training.recipe import default_recipe
from search.fine_tunes import FineTune, fine_tunes, leading_finalist
from search.goals import GoalCheck
from search.policy.standings import standings
from search.records import Preparation, Run, RunNotes
from search.spec import JobSpec

_SCORING_MARGIN = 1.25
"""For loading and storing the files."""


class Round:
    def __init__(
        self, spec: JobSpec, preparation: Preparation, runs: Sequence[Run], elapsed: float, slots: int
    ) -> None:
        self.spec, self.runs, self.elapsed, self.slots = spec, runs, elapsed, max(slots, 1)
        self.space, self.goal_check = preparation.space, GoalCheck.of(spec, preparation)
        self.hardware = preparation.hardware
        self.table = standings(self.goal_check, runs)
        self.open_runs = [run for run in runs if run.status in ("queued", "running")]
        self.trials = [run for run in runs if run.order.rung == 0]

        budget = spec.budget.trials, spec.budget.minutes
        self.own_runs = [run for run in runs if run.order.notes.budget == budget]
        self.start = self.own_runs[0].order.notes.start if self.own_runs else elapsed
        self.end = (spec.budget.seconds or math.inf) - self.space.verify_seconds
        self.notes = RunNotes(budget=budget, start=self.start, clock=elapsed)
        self.tunes = fine_tunes(runs)
        self.own_tunes = [tune for tune in self.tunes if tune.order.notes.budget == budget]

    @property
    def span(self) -> float:
        return max(self.end - self.start, 0)

    @property
    def overhead(self) -> float:
        """What a run takes apart from fine-tuning."""
        return statistics.median(run.outcome.seconds for run in self.trials if run.outcome)

    def overhead_from(self, start: Run) -> float:
        """The same for an untimed fine-tune of this result. With its files there is nothing to repair."""
        if not (result := start.outcome) or not result.has_files or not result.scoring_seconds:
            return self.overhead
        return min(self.overhead, _SCORING_MARGIN * result.scoring_seconds)

    @property
    def step_seconds(self) -> float:
        longest = max((tune.trained for tune in self.tunes), key=lambda trained: trained.steps, default=None)
        return longest.seconds / longest.steps if longest and longest.steps else self.space.step_seconds

    @property
    def trains_norms(self) -> bool:
        """Whether the default recipe does."""
        return default_recipe(self.space.training.norms, self.space.effort.training_batch).train_norms

    @property
    def is_counted(self) -> bool:
        """Whether steps, and not the clock, end a fine-tune."""
        return self.end == math.inf or len(self.trials) >= (self.spec.budget.trials or math.inf)

    @property
    def interrupted(self) -> FineTune | None:
        """The leading finalist's fine-tune, if an earlier round left it unfinished."""
        tune = leading_finalist(self.tunes)
        return tune if tune and tune.order.notes.budget != self.notes.budget and tune.is_under_way else None

    @property
    def uncut_wins(self) -> bool:
        """Whether the best trial meets the target with nothing cut, as int8 alone may. No cut would lose less."""
        if not self.goal_check.target or not self.table:
            return False
        best = min(self.table, key=lambda index: self.goal_check.rank(self.table[index]))
        return self.space.is_uncut(self.runs[best].order) and self.goal_check.meets(self.table[best])
