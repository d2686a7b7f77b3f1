"""When a job will end."""

import math
from collections.abc import Sequence

from search.policy.rounds import Round
from search.policy.rungs import BRIEF_STEP_SHARE, brief_rung, finalist_turns
from search.policy.schedule import TRIAL_SHARE_WHEN_COUNTED
from search.records import Preparation, Run
from search.spec import JobSpec


def expected_end(
    spec: JobSpec, preparation: Preparation, runs: Sequence[Run], elapsed: float, slots: int
) -> float | None:
    """On the job's clock. None while there is nothing to estimate from."""
    budget, space, round_ = spec.budget, preparation.space, Round(spec, preparation, runs, elapsed, slots)
    if budget.trials is None or not any(run.outcome for run in round_.trials):
        return budget.seconds
    each, tunes, slots = round_.overhead, round_.own_tunes, round_.slots
    ended = sum(run.status not in ("queued", "running") for run in round_.trials)
    trials_end = elapsed + (0 if tunes else each * math.ceil((budget.trials - ended) / slots))
    is_cut_short = budget.seconds and spec.fine_tune and trials_end > TRIAL_SHARE_WHEN_COUNTED * budget.seconds
    if any(tune.order.steps is None for tune in tunes) or (is_cut_short and not tunes):
        return budget.seconds

    finalists = sum(tune.order.rung == 2 for tune in tunes)
    waiting = [space.effort.steps] * (finalist_turns(round_) - math.ceil(finalists / slots))
    if not finalists:
        waiting += [int(space.effort.steps * BRIEF_STEP_SHARE)] * ((brief_rung(round_)[0] - len(tunes)) // slots)
    if left := [(tune.order.steps or 0) - tune.trained.steps for tune in tunes if tune.is_under_way]:
        waiting.append(max(left))
    tuning = sum(each + round_.step_seconds * steps for steps in waiting) if spec.fine_tune else 0
    return min(trials_end + tuning + space.verify_seconds, budget.seconds or math.inf)
