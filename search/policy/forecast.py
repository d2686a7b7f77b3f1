"""When a job will end."""

import math
import statistics
from collections.abc import Sequence

from search.fine_tunes import fine_tunes
from search.goals import GoalCheck
from search.policy.schedule import BRIEF_STEP_SHARE, CONTENDERS, TRIAL_SHARE_WHEN_COUNTED, brief_rung
from search.records import Preparation, Run
from search.spec import JobSpec


def expected_end(
    spec: JobSpec, preparation: Preparation, runs: Sequence[Run], elapsed: float, slots: int
) -> float | None:
    """On the job's clock. None while there is nothing to estimate from."""
    budget, space = spec.budget, preparation.space
    times = [run.outcome.seconds for run in runs if run.order.rung == 0 and run.outcome]
    if budget.trials is None or not times:
        return budget.seconds
    each, own = statistics.median(times), (budget.trials, budget.minutes)
    tunes = [tune for tune in fine_tunes(runs) if tune.order.notes.budget == own]
    ended = sum(run.order.rung == 0 and run.status not in ("queued", "running") for run in runs)
    trials_end = elapsed + (0 if tunes else each * math.ceil((budget.trials - ended) / slots))
    is_cut_short = budget.seconds and spec.fine_tune and trials_end > TRIAL_SHARE_WHEN_COUNTED * budget.seconds
    if any(tune.order.steps is None for tune in tunes) or (is_cut_short and not tunes):
        return budget.seconds

    finalists = CONTENDERS if GoalCheck.of(spec, preparation).limit is not None else 1
    waiting = [space.effort.steps] * (finalists - sum(tune.order.rung == 2 for tune in tunes))
    if len(waiting) == finalists and budget.trials > 1 and brief_rung(budget.seconds or math.inf, slots, each)[1]:
        waiting += [int(space.effort.steps * BRIEF_STEP_SHARE)] * (min(CONTENDERS, budget.trials) - len(tunes))
    waiting += [(tune.order.steps or 0) - tune.trained.steps for tune in tunes if tune.is_open or tune.saved]
    measured = [tune.trained for tune in fine_tunes(runs) if tune.trained.steps]
    step = measured[-1].seconds / measured[-1].steps if measured else space.step_seconds
    tuning = sum(each + step * steps for steps in waiting) if spec.fine_tune else 0
    return min(trials_end + tuning + space.verify_seconds, budget.seconds or math.inf)
