"""What a job does next. Importing this does not import torch.

A round spends one budget: first trials, then a brief fine-tune of the better ones, then the finalist. Extending a
job starts another round, which knows every earlier result and carries on training the finalist.
"""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from pruning.runtimes import runtimes
from search.fine_tunes import FineTune, fine_tunes
from search.goals import GoalCheck
from search.policy.promotion import Promoter
from search.policy.proposals import FAR_OFF, MOST_TRIALS_TO_AIM, Proposer
from search.policy.slicing import Slicer
from search.policy.standings import allocated_standings, best_run, latest_timings, standings, undominated
from search.records import Finish, Preparation, Run, RunNotes, RunRequest, Timing, Trained, TrialScore, Wait
from search.spec import MAX_TRIALS, JobSpec

_TRIAL_SHARE, TRIAL_SHARE_WHEN_COUNTED, _BRIEF_SHARE = 0.2, 0.45, 0.1
CONTENDERS = 3
BRIEF_STEP_SHARE = 1 / 8
"""Of a finalist's steps, where the clock does not decide."""
_PATIENCE = 40
"""Trials without a gain after which the time goes to fine-tuning."""
_TRIALS_AGAINST_ROUNDING = 4
"""Trials in which another precision may beat an uncut model that meets the goal."""
_MOST_FAILURES = 4
"""Failed trials with no success, or failed fine-tunes, after which a round gives them up."""
_LEAST_TRIALS_OF_TUNING = 4
"""A brief fine-tune that takes less time than so many trials seldom helps, so it tells nothing."""


def decide(
    spec: JobSpec, preparation: Preparation, runs: Sequence[Run], elapsed: float, slots: int
) -> RunRequest | Wait | Finish:
    """`elapsed` is the job's seconds so far, and `slots` the number of workers that can serve it."""
    round_ = _Round(spec, preparation, runs, elapsed, max(slots, 1))
    order = round_.next_slice() or round_.next_trial()
    if order is None and spec.fine_tune:
        order = round_.next_promotion()
    if order is not None:
        return order
    return Wait() if round_.open_runs else Finish(winner=best_run(spec, preparation, runs))


def brief_rung(span: float, slots: int, trial_seconds: float) -> tuple[float, bool]:
    """The seconds of each brief fine-tune in a round of `span` seconds, and whether that is enough to tell."""
    each = span * _BRIEF_SHARE * min(slots, CONTENDERS) / CONTENDERS
    return each, each > _LEAST_TRIALS_OF_TUNING * trial_seconds


class _Round:
    def __init__(
        self, spec: JobSpec, preparation: Preparation, runs: Sequence[Run], elapsed: float, slots: int
    ) -> None:
        self._spec, self._runs, self._elapsed, self._slots = spec, runs, elapsed, slots
        self._space, self._goal_check = preparation.space, GoalCheck.of(spec, preparation)
        self._hardware = preparation.hardware
        self._table = standings(self._goal_check, runs)
        self.open_runs = [run for run in runs if run.status in ("queued", "running")]
        self._trials = [run for run in runs if run.order.rung == 0]

        budget = spec.budget.trials, spec.budget.minutes
        self._own = [run for run in runs if run.order.notes.budget == budget]
        self._start = self._own[0].order.notes.start if self._own else elapsed
        self._notes = RunNotes(budget=budget, start=self._start, clock=elapsed)
        self._slicer, tunes = Slicer(runs, self._notes), fine_tunes(runs)
        self._tunes = [tune for tune in tunes if tune.order.notes.budget == budget]
        self._finalists = [tune for tune in tunes if tune.order.rung == 2 and not tune.has_failed]
        self._end = (spec.budget.seconds or math.inf) - self._space.verify_seconds

    def next_slice(self) -> RunRequest | None:
        """A fine-tune that is out of time still gets a last slice, which scores what it has learnt."""
        for tune in self._tunes:
            if tune.saved is not None and not tune.is_open and tune.order.slice:
                deadline = tune.order.slice.deadline
                seconds = None if deadline is None else max(deadline - self._elapsed, 0)
                return self._slicer.next(tune, seconds, tune.order.steps)
        return None

    def next_trial(self) -> RunRequest | None:
        if not self._wants_trial():
            return None
        proposer = Proposer(self._space, self._goal_check, self._runs, self._spec.seed)
        if (proposal := proposer.propose()) is None:
            return None
        notes: dict[str, Any] = {"params": proposal.params, "rivals": self._rivals()}
        if runtimes()[self._spec.latency.runtime].builds_slowly:
            share = proposer.model.predict("latency", proposal.plan) * proposer.model.correction(
                "latency", proposal.plan
            )
            notes["timing"] = self._predicted_timing(share)
        return RunRequest(
            index=len(self._runs),
            trial=len(self._trials),
            rung=0,
            origin=proposal.origin,
            ratios=self._space.ratios(proposal.plan),
            timed=True,
            notes=self._notes.model_copy(update=notes),
            **dict(proposal.plan),
        )

    def next_promotion(self) -> RunRequest | None:
        failed = [tune.order.trial for tune in self._tunes if tune.has_failed]
        if not self._table or any(run.order.rung == 0 for run in self.open_runs) or len(failed) >= _MOST_FAILURES:
            return None
        promoter = self._promoter(set(failed))
        if not promoter.has_candidates or self._uncut_wins() or (self._interrupted and self._interrupted.is_open):
            return None
        brief, final = (
            [tune.order.trial for tune in self._tunes if tune.order.rung == rung and not tune.has_failed]
            for rung in (1, 2)
        )
        each, is_worth_a_rung = brief_rung(self._span, self._slots, self._overhead)
        if self._goal_check.limit is not None:
            return None if self.open_runs else self._probe_limit(promoter, len(brief), len(final), is_worth_a_rung)
        new_trials = {run.order.trial for run in self._own}
        if self._finalists and not self._tunes and promoter.contender(set()) not in new_trials:
            return self._promote(self._finalists[-1].order.trial, 2, math.inf)
        taken = set(brief) - set(failed)
        wanted = max(CONTENDERS, self._slots) if is_worth_a_rung and len(self._table) > 1 else 0
        # However short the budget, a promised speed is timed for longer before the finalist gets the rest.
        wanted = wanted or int(self._spec.goal.is_timed and len(self._table) > 1)
        had_finalist = any(tune.order.rung == 2 for tune in self._tunes)
        if not had_finalist and (trial := promoter.contender(taken)) is not None:
            # If every contender missed the speed-up when timed for longer, more contenders are tried.
            all_too_slow = taken and not self.open_runs and not any(map(promoter.is_safe, taken))
            if len(brief) < wanted or (
                all_too_slow and promoter.is_safe(trial) and len(brief) < 2 * max(wanted, CONTENDERS)
            ):
                return self._promote(trial, 1, each)
        if final or self.open_runs:
            return None
        return self._promote(promoter.finalist(taken), 2, math.inf)

    def _promoter(self, failed: set[int]) -> Promoter:
        """The time of a failed fine-tune goes to another trial that reaches the goal, or else to another try."""
        others = Promoter(self._goal_check, self._space, self._runs, without=failed)
        best = others.contender(set())
        if not failed or (best is not None and others.is_safe(best)):
            return others
        return Promoter(self._goal_check, self._space, self._runs)

    def _probe_limit(self, promoter: Promoter, brief: int, final: int, is_worth_a_rung: bool) -> RunRequest | None:
        """With only `max_drop`, the drop after each fine-tune decides how deep a cut is fine-tuned next."""
        interrupted = None if self._tunes else self._interrupted
        if brief < CONTENDERS and not final and not interrupted and is_worth_a_rung:
            return self._promote(promoter.cheapest_within_limit(1), 1, self._span * _BRIEF_SHARE / 2)
        if final < CONTENDERS:
            seconds = (self._end - self._elapsed) / (CONTENDERS - final) - self._overhead
            trial = interrupted.order.trial if interrupted else promoter.cheapest_within_limit(2)
            return self._promote(trial, 2, seconds)
        return None

    def _promote(self, trial: int | None, rung: int, seconds: float) -> RunRequest | None:
        """The first slice of a fine-tune, or the next of one that was interrupted."""
        seconds = min(seconds, self._end - self._elapsed - self._overhead)
        if trial is None or seconds <= 0:
            return None
        clock = seconds if math.isfinite(seconds) else None
        is_counted = clock is None or len(self._trials) >= (self._spec.budget.trials or math.inf)
        steps = int(self._space.effort.steps * (1 if rung == 2 else BRIEF_STEP_SHARE))
        if rung == 2 and (tune := self._interrupted) and tune.order.trial == trial:
            last_step = tune.order.steps or tune.trained.steps + steps
            return self._slicer.next(tune, clock, last_step if is_counted else None)
        results = [self._runs[index] for index in self._table if self._runs[index].order.trial == trial]
        saved = [run for run in results if run.outcome and run.outcome.has_files]
        start = saved[-1] if saved else self._trials[trial]
        # A finalist that trains again goes on where one longer fine-tune would be, at that point's learning rate.
        before = [tune.trained for tune in self._finalists if tune.order.trial == trial and start.order.rung == 2]
        trained = before[-1] if before else Trained()
        notes = {"timing": latest_timings(self._runs)[trial], "size_mb": self._table[results[-1].order.index].size_mb}
        changes: dict[str, Any] = {
            "index": len(self._runs),
            "rung": rung,
            "timed": rung == 1 and self._space.cost == "latency",
            "previous": start.order.index if saved else None,
            "seconds": clock,
            "steps": trained.steps + steps if is_counted else None,
            "notes": self._notes.model_copy(update=notes),
        }
        return self._slicer.first(start, start.order.model_copy(update=changes), trained)

    def _wants_trial(self) -> bool:
        count, limit = len(self._trials), self._spec.budget.trials
        if count >= (limit or MAX_TRIALS) or any(run.order.rung for run in self._own):
            return False
        # More minutes go to a fine-tune that is under way.
        if self._interrupted and limit in (None, self._interrupted.order.notes.budget[0]):
            return False
        if self._uncut_wins() and (len(self._space.precisions) == 1 or count >= _TRIALS_AGAINST_ROUNDING):
            return False
        if not self._table:
            return sum(run.status == "failed" for run in self._own) < _MOST_FAILURES and (
                self._elapsed < self._end or not self.open_runs
            )
        share = (TRIAL_SHARE_WHEN_COUNTED if limit else _TRIAL_SHARE) if self._spec.fine_tune else 1
        if self._is_far_from_goal():
            share = max(share, 0.6)
        if count < 2:
            share = 1
        if self._elapsed + self._overhead > self._start + share * self._span:
            return False
        return bool(limit) or not self._spec.fine_tune or not self._has_stalled()

    def _uncut_wins(self) -> bool:
        """Whether the best trial meets the target with nothing cut, as int8 alone may. No cut would lose less."""
        if not self._goal_check.target or not self._table:
            return False
        best = min(self._table, key=lambda index: self._goal_check.rank(self._table[index]))
        order = self._runs[best].order
        return self._space.is_uncut(order) and self._goal_check.meets(self._table[best])

    def _predicted_timing(self, share: float) -> Timing:
        dense = self._goal_check.dense.latency_ms
        return Timing(
            latency_ms=dense * share,
            latency_interval=(dense * share,) * 2,
            dense_latency_ms=dense,
            speedup=1 / share,
            speedup_interval=(1 / share,) * 2,
            hardware=self._hardware,
            predicted=True,
        )

    def _is_far_from_goal(self) -> bool:
        """Whether no trial reaches the target, or all overshoot it, or all lie on one side of the limit."""
        if (limit := self._goal_check.limit) is None:
            reaching = [entry.cost for entry in self._table.values() if not self._goal_check.shortfall(entry)]
            if reaching and (target := self._goal_check.target) and self._spec.goal.is_timed:
                # Speed beyond the goal is paid for in accuracy.
                return max(reaching) < target * (1 - FAR_OFF) and len(self._trials) < MOST_TRIALS_TO_AIM
            return not reaching
        return len({entry.drop_bound <= limit for entry in allocated_standings(self._trials, self._table)}) < 2

    def _has_stalled(self) -> bool:
        """Whether the latest trials brought nothing that the ones before had not."""
        trials = [run.order.index for run in self._own if run.order.index in self._table]
        if len(trials) <= _PATIENCE:
            return False
        if self._goal_check.target:
            return min(trials, key=lambda index: self._goal_check.rank(self._table[index])) < trials[-_PATIENCE]
        return len(trials) > 2 * _PATIENCE

    @property
    def _interrupted(self) -> FineTune | None:
        """The latest finalist's fine-tune, if an earlier round left it unfinished."""
        earlier = (tune for tune in self._finalists[-1:] if tune.order.notes.budget != self._notes.budget)
        return next((tune for tune in earlier if tune.is_open or tune.saved is not None), None)

    @property
    def _span(self) -> float:
        return max(self._end - self._start, 0)

    @property
    def _overhead(self) -> float:
        """What a run takes apart from fine-tuning."""
        return statistics.median(run.outcome.seconds for run in self._trials if run.outcome)

    def _rivals(self) -> list[TrialScore]:
        """The best and the front, among the runs that have files."""
        table = {
            index: score
            for index, score in self._table.items()
            if (outcome := self._runs[index].outcome) and outcome.has_files
        }
        chosen = set(undominated({index: (entry.cost, entry.drop) for index, entry in table.items()}))
        if table:
            chosen.add(min(table, key=lambda index: self._goal_check.rank(table[index])))
        return [table[index] for index in sorted(chosen)]
