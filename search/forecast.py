"""When a job will end, for its progress bar. Nothing is decided by it. Importing this does not import torch."""

import math

from search.policy.schedule import SHARE_WITH_A_TRIAL_BUDGET
from search.policy.state import SearchState
from search.policy.training import time_shares


def expected_end(state: SearchState) -> float | None:
    """On the job's clock. None while there is nothing to estimate from."""
    budget, space, tunes = state.spec.budget, state.space, state.own_fine_tunes
    if budget.trials is None or not state.repaired or any(tune.step.steps is None for tune in tunes):
        return budget.seconds
    each, ended = state.trial_seconds, sum(not state.runs[cut.index].is_open for cut in state.cuts)
    trials_end = state.elapsed + (0 if tunes else each * math.ceil((budget.trials - ended) / state.slots))
    if state.spec.fine_tune and not tunes and trials_end > SHARE_WITH_A_TRIAL_BUDGET * (budget.seconds or math.inf):
        return budget.seconds
    paces = [tune.trained.seconds / tune.trained.steps for tune in state.fine_tunes if tune.trained.steps]
    left = [space.effort.steps] * (len(time_shares(state)) - math.ceil(len(tunes) / state.slots))
    left += sorted((tune.step.steps or 0) - tune.trained.steps for tune in tunes if tune.is_under_way)[-1:]
    training = sum(each + (paces or [space.step_seconds])[-1] * steps for steps in left) * state.spec.fine_tune
    return min(trials_end + training + space.verify_seconds, budget.seconds or math.inf)
