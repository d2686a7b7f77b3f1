"""Cutting a fine-tune into slices: how long each trains, and which are scored."""

import itertools
import math

from pruning.training.recipe import TrainingRecipe
from search.fine_tunes import FineTune
from search.policy.state import SearchState
from search.records import Trained
from search.runs import Run, Slice, Train

_LONGEST_SECONDS, _SECONDS_WITHOUT_A_CLOCK, _LEAST_SLICES = 60.0, 20.0, 12
"""What a crash may cost, unless saving so often would take more than its share."""
_OVERHEAD_SHARE = 0.05
"""Of the training time, for saving and resuming. Scoring gets as much again."""
_HANDOVER_SECONDS, _PARAMS_SAVED_A_SECOND = 0.5, 25e6
"""A guess at what saving and resuming takes, until one slice has followed another."""
_SCORING_MARGIN = 1.25
"""For loading and storing the files."""


def first_slice(
    state: SearchState, trial: int, recipe: TrainingRecipe, share: float, after: FineTune | None = None
) -> Train | None:
    """From the trial's best files. `after` an ended fine-tune, it goes on where a single longer one would be."""
    start = state.runs[state.best_runs(with_files=True).get(trial, state.cuts[trial].index)]
    trained = after.trained if after and start in after.slices else Trained()
    if (seconds := _training_seconds(state, start, share)) <= 0 or not start.outcome:
        return None
    figures = {"curve": [], "timing": state.timings[trial], "size_mb": state.sizes.get(trial)}
    step = Train(
        **state.next_step(trial),
        plan=start.step.plan,
        source=start.step.index if start.has_files else None,
        recipe=recipe,
        slice=Slice(first=len(state.runs), trained=trained),
        seconds=seconds if math.isfinite(seconds) else None,
        steps=trained.steps + state.space.effort.steps if state.has_step_budget else None,
        earlier=start.outcome.model_copy(update=figures),
    )
    return _sliced(state, step, FineTune([]))


def next_slice(state: SearchState, tune: FineTune, share: float = 1) -> Train:
    """One that is out of time still gets a last slice, which scores it. One of an earlier round gets a new length."""
    step, steps = tune.step, tune.step.steps
    seconds = math.inf if step.slice.deadline is None else step.slice.deadline - state.elapsed
    if step.round != state.round:
        seconds = _training_seconds(state, tune.slices[0], share)
        steps = (steps or tune.trained.steps + state.space.effort.steps) if state.has_step_budget else None
    changes = state.next_step(step.trial) | {
        "source": None,
        "slice": Slice(first=step.slice.first, resumes=tune.saved, trained=tune.trained),
        "seconds": max(seconds, 0) if math.isfinite(seconds) else None,
        "steps": steps,
    }
    if not steps and (kept := [result for _, result in tune.results if result.has_files]):
        changes["earlier"] = kept[-1].model_copy(update={"curve": [], "timing": step.earlier.timing})
    return _sliced(state, step.model_copy(update=changes), tune)


def _training_seconds(state: SearchState, start: Run, share: float) -> float:
    """What is left after scoring, and after repairing again a trial that has no files."""
    scoring = start.outcome.scoring_seconds * _SCORING_MARGIN if start.outcome and start.has_files else 0
    return share * (state.end - state.elapsed) - min(scoring or math.inf, state.trial_seconds)


def _sliced(state: SearchState, step: Train, tune: FineTune) -> Train:
    shortest, done = _saving_seconds(step, tune) / _OVERHEAD_SHARE, step.slice.trained.seconds
    seconds: float | None = max(_SECONDS_WITHOUT_A_CLOCK, shortest)
    if (left := step.seconds) is not None:
        wanted = min(_LONGEST_SECONDS, (done + left) / _LEAST_SLICES)
        count = min(math.ceil(left / max(wanted, 1e-9)), math.floor(left / shortest))
        seconds = left / count if count > 1 else None
    scored = [result.slice.trained.seconds for _, result in tune.results if result.slice and result.slice.is_scored]
    unscored = done + (seconds or 0) - max(scored, default=tune.began if tune.slices else done)
    written = (run.outcome for run in reversed(state.runs.values()) if run.outcome and run.has_files)
    is_scored = next((result.scoring_seconds for result in written), 0) <= _OVERHEAD_SHARE * unscored
    changes = {"seconds": seconds, "is_scored": is_scored, "deadline": None if left is None else step.clock + left}
    return step.model_copy(update={"slice": step.slice.model_copy(update=changes)})


def _saving_seconds(step: Train, tune: FineTune) -> float:
    """The least time between two slices that went to neither training nor scoring. It includes the store's."""
    gaps = [
        after.clock - one.clock - result.scoring_seconds - (result.slice.trained.seconds - one.slice.trained.seconds)
        for run, (one, after) in zip(tune.slices, itertools.pairwise([*tune.steps, step]), strict=True)
        if (result := run.outcome) and result.slice
    ]
    guess = _HANDOVER_SECONDS + step.earlier.params / _PARAMS_SAVED_A_SECOND
    # The first slice's gap also holds a repair, and opening the job, so it only counts beside a second.
    return max(min(gaps), _HANDOVER_SECONDS / 2) if len(gaps) > 1 else guess
