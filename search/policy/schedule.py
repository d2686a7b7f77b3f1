"""What a job does next. Importing this does not import torch.

A round spends one budget: first trials, then brief fine-tunes, then the finalists. Extending a job starts another
round, which knows every earlier result and carries on training the leading finalist.
"""

from collections.abc import Sequence

from search.policy.proposals import FAR_OFF, MOST_TRIALS_TO_AIM
from search.policy.rounds import Round
from search.policy.rungs import Rungs
from search.policy.standings import allocated_standings, best_run
from search.policy.trials import next_trial
from search.records import Finish, Preparation, Run, RunRequest, Wait
from search.spec import MAX_TRIALS, JobSpec

_TRIAL_SHARE, TRIAL_SHARE_WHEN_COUNTED = 0.2, 0.45
_TRIAL_SHARE_WITHOUT_TIMING = 0.08
"""Where a plan's cost is known in advance, fine-tuning all but erases what further trials gain."""
_TRIAL_SHARE_WHEN_SHORT, _TRIAL_SHARE_WHEN_PAST = 0.6, 0.3
"""While every trial misses the goal, and while those that reach it go far past it."""
_COMPARISON_SHARE, _CHEAP_SECONDS = 0.06, 10.0
"""The most that the uniform cut may take from fine-tuning: this share of the round, or these seconds."""
_PATIENCE = 40
"""Trials without a gain after which the time goes to fine-tuning."""
_TRIALS_AGAINST_ROUNDING = 4
"""Trials in which another precision may beat an uncut model that meets the goal."""
_MOST_FAILURES = 4
"""Failed trials with no success, after which a round gives them up."""


def decide(
    spec: JobSpec, preparation: Preparation, runs: Sequence[Run], elapsed: float, slots: int
) -> RunRequest | Wait | Finish:
    """`elapsed` is the job's seconds so far, and `slots` the number of workers that can serve it."""
    round_ = Round(spec, preparation, runs, elapsed, slots)
    rungs = Rungs(round_)
    order = rungs.next_slice()
    if order is None and _wants_trial(round_):
        order = next_trial(round_, lambda proposer: proposer.propose(rungs.recoverable()))
    if order is None and spec.fine_tune:
        order = rungs.next_fine_tune()
    if order is not None:
        return order
    return Wait() if round_.open_runs else Finish(winner=best_run(spec, preparation, runs))


def _wants_trial(round_: Round) -> bool:
    count, limit, spec = len(round_.trials), round_.spec.budget.trials, round_.spec
    if count >= (limit or MAX_TRIALS) or any(run.order.rung for run in round_.own_runs):
        return False
    # More minutes go to a fine-tune that is under way.
    if round_.interrupted and limit in (None, round_.interrupted.order.notes.budget[0]):
        return False
    if round_.uncut_wins and (len(round_.space.precisions) == 1 or count >= _TRIALS_AGAINST_ROUNDING):
        return False
    if not round_.table:
        failures = sum(run.status == "failed" for run in round_.own_runs)
        return failures < _MOST_FAILURES and (round_.elapsed < round_.end or not round_.open_runs)
    share = _TRIAL_SHARE_WITHOUT_TIMING if spec.goal.macs or spec.goal.params else _TRIAL_SHARE
    share = (TRIAL_SHARE_WHEN_COUNTED if limit else share) if spec.fine_tune else 1
    if _is_far_from_goal(round_):
        share = max(share, _TRIAL_SHARE_WHEN_SHORT)
    elif _overshoots(round_):
        share = max(share, _TRIAL_SHARE_WHEN_PAST)
    if count < 2 and not _is_comparison_too_dear(round_):
        share = 1
    if round_.elapsed + round_.overhead > round_.start + share * round_.span:
        return False
    return bool(limit) or not spec.fine_tune or not _has_stalled(round_)


def _is_comparison_too_dear(round_: Round) -> bool:
    """Where the first trial is sure to meet the goal, the second only shows what the allocation gained."""
    spec = round_.spec
    is_known = bool(spec.goal.macs or spec.goal.params) and spec.fine_tune and not spec.budget.trials
    return is_known and round_.overhead > max(_COMPARISON_SHARE * round_.span, _CHEAP_SECONDS)


def _is_far_from_goal(round_: Round) -> bool:
    """Whether no trial reaches the target, or all lie on one side of the limit."""
    goal_check, table = round_.goal_check, round_.table
    if (limit := goal_check.limit) is None:
        return all(map(goal_check.shortfall, table.values()))
    return len({entry.drop_bound <= limit for entry in allocated_standings(round_.trials, table)}) < 2


def _overshoots(round_: Round) -> bool:
    """Speed beyond the goal is paid for in accuracy."""
    target, is_early = round_.goal_check.target, len(round_.trials) < MOST_TRIALS_TO_AIM
    reaching = [entry.cost for entry in round_.table.values() if not round_.goal_check.shortfall(entry)]
    return bool(target and round_.spec.goal.is_timed and is_early and max(reaching) < target * (1 - FAR_OFF))


def _has_stalled(round_: Round) -> bool:
    """Whether the latest trials brought nothing that the ones before had not."""
    trials = [run.order.index for run in round_.own_runs if run.order.index in round_.table]
    if len(trials) <= _PATIENCE:
        return False
    if round_.goal_check.target:
        return min(trials, key=lambda index: round_.goal_check.rank(round_.table[index])) < trials[-_PATIENCE]
    return len(trials) > 2 * _PATIENCE
