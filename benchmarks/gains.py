"""What a job's fine-tuning gained, and how much of it was in vain, read from the job's runs."""

from collections.abc import Sequence
from typing import Any

from search.fine_tunes import FineTune, fine_tunes
from search.runs import Run

_GAIN = 0.999


def seconds_in_vain(tune: FineTune) -> float:
    """Of the slices after the last one that lowered the loss, their scoring included."""
    best, seconds = tune.steps[0].earlier.loss, 0.0
    for _, result in tune.results:
        best, seconds = (result.loss, 0.0) if result.loss < _GAIN * best else (best, seconds + result.seconds)
    return seconds


def gains(runs: Sequence[Run], winner: int) -> dict[str, Any]:
    """Divergences are on the validation data."""
    tunes, best = fine_tunes(runs), runs[winner]
    repaired = next(run for run in runs if run.step.trial == best.step.trial)
    return {
        "repaired_divergence": round(repaired.outcome.divergence, 5),
        "divergence": round(best.outcome.divergence, 5),
        "seconds_in_vain": round(sum(map(seconds_in_vain, tunes))),
        "fine_tunes": [
            {
                "trial": tune.step.trial,
                "recipe": str(tune.step.recipe),
                "steps": tune.trained.steps,
                "loss": round(tune.loss, 5),
            }
            for tune in tunes
        ],
    }
