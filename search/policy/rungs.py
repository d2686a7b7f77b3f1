"""Which fine-tune starts next, by successive halving: brief ones compare recipes and plans, then finalists train."""

import math
from typing import Any

from pruning.training.recipe import TrainingRecipe
from search.fine_tunes import FineTune, leading_finalist
from search.policy.promotion import Promoter
from search.policy.recipes import STEPS_TO_JUDGE_TRAINED_NORMS, RecipeSearch
from search.policy.recovery import Recovery
from search.policy.rounds import Round
from search.policy.slicing import Slicer
from search.policy.standings import latest_timings
from search.policy.trials import next_trial
from search.records import Run, RunRequest, Trained

BRIEF_STEP_SHARE = 1 / 8
"""Of a finalist's steps, where the clock does not decide."""
_BRIEF_SHARE = 0.14
_BRIEFS = ((5, 30), (12, 400))
"""Up to so many brief fine-tunes, if each can have so many steps. Fewer steps than the first tell nothing."""
_FEW_BRIEFS = 3
"""Under a step budget or a limit on the drop, and when none gains."""
_LEAST_TRIALS_OF_TUNING = 1.5
"""A fine-tune must train for longer than it takes to score it."""
_MOST_TIMED = 6
"""Contenders that are timed for longer, if each in turn misses the speed-up."""
_MOST_FAILURES, _MOST_STALLS = 4, 3
_TIME_SHARES_UNDER_A_LIMIT = (0.4, 0.7, 1.0)
"""Of the time left, for each finalist in turn. What the first leaves goes to mending its miss, or to a deeper cut."""
_BOLDNESS = (1.0, 0.8, 1.25, 0.65, 1.5)
"""For finalists that train side by side under a limit."""
_AFTER_A_MISS = 0.85
_MOST_AIMED_TRIALS, _AIMED_TRIAL_SHARE = 2, 0.3
"""Before a finalist under a limit, and the most of its time that each may take."""
_FRONT_POINTS = 3
_WORTH_JOINING = 0.3
"""A worker gets a finalist of its own while this share of the round is left."""


def brief_rung(round_: Round) -> tuple[int, float]:
    """How many brief fine-tunes the round has, and the seconds of each."""
    seconds, overhead, slots = _BRIEF_SHARE * round_.span, round_.overhead, round_.slots
    turns, telling = 0, STEPS_TO_JUDGE_TRAINED_NORMS * round_.trains_norms
    if round_.is_counted and BRIEF_STEP_SHARE * round_.space.effort.steps < telling:
        return 0, seconds / 4
    for most, steps in _BRIEFS:
        least = overhead + max(_LEAST_TRIALS_OF_TUNING * overhead, max(steps, telling) * round_.space.step_seconds)
        turns = max(turns, int(min(seconds / max(least, 1e-9), math.ceil(most / slots))))
    count = turns * slots
    if round_.spec.budget.trials or round_.goal_check.limit is not None:
        count = min(count, max(_FEW_BRIEFS, slots), round_.spec.budget.trials or count)
    return (count, seconds / turns - overhead) if count > 1 else (0, seconds / 4)


def finalist_turns(round_: Round) -> int:
    """How many finalists train one after another, at most."""
    if round_.goal_check.target:
        return 1
    return (
        math.ceil(_FRONT_POINTS / round_.slots) if round_.goal_check.limit is None else len(_TIME_SHARES_UNDER_A_LIMIT)
    )


class Rungs:
    def __init__(self, round_: Round) -> None:
        self._round, self._slicer = round_, Slicer(round_.runs, round_.notes)
        self._recipes = RecipeSearch(round_.space, round_.tunes, round_.spec.seed)
        self._failed = [tune.order.trial for tune in round_.own_tunes if tune.has_failed]
        self._briefs, self._finalists = (
            [tune for tune in round_.own_tunes if tune.order.rung == rung and not tune.has_failed] for rung in (1, 2)
        )

    def next_slice(self) -> RunRequest | None:
        """A fine-tune that is out of time still gets a last slice, which scores what it has learnt."""
        for tune in self._round.own_tunes:
            if tune.saved is not None and not tune.is_open and tune.order.slice:
                deadline = tune.order.slice.deadline
                seconds = None if deadline is None else max(deadline - self._round.elapsed, 0)
                return self._slicer.next(tune, seconds, tune.order.steps)
        return None

    def next_fine_tune(self) -> RunRequest | None:
        round_, interrupted = self._round, self._round.interrupted
        if not round_.table or any(run.order.rung == 0 for run in round_.open_runs):
            return None
        promoter = self._promoter()
        if len(self._failed) >= _MOST_FAILURES or not promoter.repaired or round_.uncut_wins:
            return None
        if interrupted and interrupted.is_open:
            return None
        limit, earlier = round_.goal_check.limit, None if round_.own_tunes else leading_finalist(round_.tunes)
        is_overtaken = promoter.contender() in {run.order.trial for run in round_.own_runs}
        if earlier and (interrupted if limit is not None else not is_overtaken):
            share = 1 if limit is None else _TIME_SHARES_UNDER_A_LIMIT[0]
            return self._finalist(earlier.order.trial, self._carried_on(earlier), share)
        recovery = None if limit is None else Recovery(limit, promoter, round_.tunes, round_.trains_norms)
        if not any(tune.order.rung == 2 for tune in round_.own_tunes) and (order := self._brief(promoter, recovery)):
            return order
        if any(tune.is_under_way for tune in self._briefs):
            return None
        if recovery:
            return self._under_limit(recovery)
        return self._for_target(promoter) if round_.goal_check.target else self._along_front(promoter)

    def recoverable(self) -> float | None:
        """Under a limit, the divergence after repair that the first finalist should bring just within it."""
        round_, limit = self._round, self._round.goal_check.limit
        if limit is None or not round_.spec.fine_tune or not round_.table:
            return None
        recovery = Recovery(limit, self._promoter(), round_.tunes, round_.trains_norms)
        return recovery.recoverable(self._steps_in(_TIME_SHARES_UNDER_A_LIMIT[0]))

    def _promoter(self) -> Promoter:
        """The time of a failed fine-tune goes to another trial that reaches the goal, or else to another try."""
        arguments = self._round.goal_check, self._round.space, self._round.runs
        others = Promoter(*arguments, without=self._failed)
        best = others.contender()
        return others if not self._failed or (best is not None and others.is_safe(best)) else Promoter(*arguments)

    def _brief(self, promoter: Promoter, recovery: Recovery | None) -> RunRequest | None:
        round_, recipes, (count, seconds) = self._round, self._recipes, brief_rung(self._round)
        taken = [tune.order.trial for tune in self._briefs]
        if recovery:
            trial = taken[0] if taken else recovery.aim(self._steps_in(_TIME_SHARES_UNDER_A_LIMIT[0]))
        else:
            trial = promoter.contender()
        if trial is None:
            return None
        if len(taken) < (count if recipes.has_gained else min(count, max(_FEW_BRIEFS, round_.slots))):
            # Recipes are compared on one plan, and kinds of plan under one recipe. Each gets half of the turns.
            other = promoter.other_kind(taken) if recipes.has_gained and 2 * len(set(taken)) <= count else None
            if other is not None and trial in taken:
                return self._start(other, 1, recipes.best(), seconds)
            return self._start(trial, 1, recipes.propose(), seconds)
        # However short the budget, a promised speed is timed for longer before a finalist gets the rest.
        is_settled = round_.open_runs or any(each in promoter.repaired and promoter.is_safe(each) for each in taken)
        is_worth_timing = len(round_.table) > 1 and trial not in taken and (not taken or promoter.is_safe(trial))
        if round_.spec.goal.is_timed and not is_settled and is_worth_timing and len(set(taken)) < _MOST_TIMED:
            return self._start(trial, 1, recipes.best(), seconds)
        return None

    def _for_target(self, promoter: Promoter) -> RunRequest | None:
        finalists, round_ = self._finalists, self._round
        trial = promoter.finalist({tune.order.trial for tune in self._briefs})
        if trial is None or any(tune.is_finished for tune in finalists):
            return None
        if not finalists:
            return self._finalist(trial, self._recipes.best())
        if sum(tune.is_under_way for tune in finalists) >= round_.slots:
            return None
        is_carried_on = any(
            tune.slices[0].order.notes.budget != round_.notes.budget or tune.began for tune in finalists
        )
        is_early = round_.end - round_.elapsed >= _WORTH_JOINING * round_.span
        if len(finalists) < round_.slots and is_early and not is_carried_on:
            return self._finalist(trial, self._recipes.around_best(len(finalists)), carries_on=False)
        return self._after_stall(1)

    def _after_stall(self, share: float) -> RunRequest | None:
        """The rest of a stalled finalist's time goes to a gentler recipe, from the best point so far."""
        stalled = [tune for tune in self._finalists if tune.has_stalled]
        in_vain = sum(not tune.has_gained for tune in stalled) + (bool(self._briefs) and not self._recipes.has_gained)
        if not stalled or in_vain > self._round.slots or len(stalled) >= _MOST_STALLS * self._round.slots:
            return None
        tune, tried = stalled[-1], {tune.order.training for tune in self._finalists}
        recipe = self._carried_on(tune)
        return None if recipe in tried else self._finalist(tune.order.trial, recipe, share, carries_on=False)

    def _under_limit(self, recovery: Recovery) -> RunRequest | None:
        """The drop after each finalist decides how deep a cut trains next."""
        running = [tune.order.trial for tune in self._finalists if tune.is_under_way]
        turn = len(self._finalists) // self._round.slots
        if len(running) >= self._round.slots or turn >= len(_TIME_SHARES_UNDER_A_LIMIT):
            return None
        share, boldness = _TIME_SHARES_UNDER_A_LIMIT[turn], _BOLDNESS[len(running) % len(_BOLDNESS)]
        if recovery.has_passed:
            # There is a result to fall back on, and time that is kept for mending a miss does less than it does now.
            share = 1
        elif turn:
            boldness *= _AFTER_A_MISS
        if (turn or not running) and (order := self._aimed_trial(recovery, share, boldness)):
            return order
        if (trial := recovery.aim(self._steps_in(share), boldness, without=running)) is None:
            # No deeper cut is left to try, so what time remains lowers the winner's drop.
            trial, share = recovery.leader(), 1
            done = [tune for tune in self._finalists if tune.order.trial == trial]
            is_spent = self._round.is_counted or len(done) > 1 or any(tune.has_stalled for tune in done)
            if trial is None or running or (done and is_spent):
                return None
        own = [tune for tune in self._round.tunes if tune.order.rung == 2 and tune.order.trial == trial]
        return self._finalist(trial, self._carried_on(own[-1]) if own else self._recipes.best(), share)

    def _aimed_trial(self, recovery: Recovery, share: float, boldness: float) -> RunRequest | None:
        """The best plan, cut for the next finalist. Earlier trials knew less of both the plans and the training."""
        round_, steps = self._round, self._steps_in(share)
        made = next((count for count, run in enumerate(reversed(round_.own_runs)) if run.order.rung), math.inf)
        has_time = round_.overhead < _AIMED_TRIAL_SHARE * share * (round_.end - round_.elapsed)
        if round_.spec.budget.trials or not has_time or made >= _MOST_AIMED_TRIALS:
            return None
        if not recovery.has_room(steps, boldness) or (made and recovery.is_close(steps, boldness)):
            return None
        return next_trial(round_, lambda proposer: proposer.propose_at(recovery.aim_of_a_new_cut(steps, boldness)))

    def _along_front(self, promoter: Promoter) -> RunRequest | None:
        started = {tune.order.trial for tune in self._finalists}
        waiting = [trial for trial in promoter.front_points() if trial not in started][: _FRONT_POINTS - len(started)]
        running = sum(tune.is_under_way for tune in self._finalists)
        if running >= self._round.slots:
            return None
        if not waiting:
            return None if running else self._after_stall(1)
        turns = math.ceil((running + len(waiting)) / self._round.slots)
        return self._finalist(waiting[0], self._recipes.best(), 1 / turns)

    def _carried_on(self, tune: FineTune) -> TrainingRecipe:
        recipe = tune.order.training or self._recipes.default
        return self._recipes.gentler(recipe, tune.has_gained) if tune.has_stalled else recipe

    def _steps_in(self, share: float) -> float:
        """Of a finalist that gets this share of the time left."""
        round_ = self._round
        if round_.is_counted:
            return round_.space.effort.steps
        return max(share * (round_.end - round_.elapsed) - round_.overhead, 0) / max(round_.step_seconds, 1e-6)

    def _finalist(
        self, trial: int, recipe: TrainingRecipe, share: float = 1, carries_on: bool = True
    ) -> RunRequest | None:
        round_ = self._round
        seconds = share * (round_.end - round_.elapsed) - round_.overhead_from(self._best_point(trial))
        return self._start(trial, 2, recipe, seconds, carries_on)

    def _start(
        self, trial: int, rung: int, recipe: TrainingRecipe, seconds: float, carries_on: bool = False
    ) -> RunRequest | None:
        """The first slice of a fine-tune, or the next of one that was interrupted."""
        round_ = self._round
        start = self._best_point(trial) if rung == 2 else round_.trials[trial]
        overhead = round_.overhead_from(start) if rung == 2 else round_.overhead
        if (seconds := min(seconds, round_.end - round_.elapsed - overhead)) <= 0:
            return None
        clock = seconds if math.isfinite(seconds) else None
        steps = max(int(round_.space.effort.steps * (1 if rung == 2 else BRIEF_STEP_SHARE)), 1)
        if carries_on and (tune := round_.interrupted) and tune.order.trial == trial:
            last_step = tune.order.steps or tune.trained.steps + steps
            return self._slicer.next(tune, clock, last_step if round_.is_counted else None)
        # A finalist that trains again goes on where one longer fine-tune would be, at that point's learning rate.
        before = [tune for tune in round_.tunes if start in tune.slices and carries_on and start.order.rung == 2]
        trained = before[0].trained if before and not before[0].has_stalled else Trained()
        is_timed = any(tune.order.trial == trial for tune in self._briefs)
        notes = {"timing": latest_timings(round_.runs)[trial], "size_mb": round_.table[start.order.index].size_mb}
        changes: dict[str, Any] = {
            "index": len(round_.runs),
            "rung": rung,
            "training": recipe,
            "timed": rung == 1 and round_.space.cost == "latency" and not is_timed,
            "previous": start.order.index if start.outcome and start.outcome.has_files else None,
            "seconds": clock,
            "steps": trained.steps + steps if round_.is_counted else None,
            "notes": round_.notes.model_copy(update=notes),
        }
        return self._slicer.first(start, start.order.model_copy(update=changes), trained)

    def _best_point(self, trial: int) -> Run:
        """Not of a fine-tune that is under way, whose files may be let go at any moment."""
        round_ = self._round
        passing = {run.order.index for tune in round_.own_tunes if tune.is_under_way for run in tune.slices}
        results = (round_.runs[index] for index in reversed(round_.table) if index not in passing)
        saved = [run for run in results if run.order.trial == trial and run.outcome and run.outcome.has_files]
        return min(saved, key=lambda run: round_.table[run.order.index].divergence, default=round_.trials[trial])
