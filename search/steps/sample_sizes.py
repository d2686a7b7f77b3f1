"""How much data each step can afford. It follows from counts, never from a clock, so that a seed fixes the plans."""

import math

from pruning.tasks.intervals import rows_to_resolve
from search.space import Effort
from search.spec import JobSpec

# Multiply-accumulates for each step, in a ten-minute job on a few CPU cores.
_CALIBRATION, _PROBES, _VALIDATION, _TEST, _TRAINING = 4e11, 8e11, 2e11, 1.2e12, 1e12
_VALIDATION_TO_RESOLVE = 1.2e12
"""The most that is spent on each trial's score, and so taken from the number of trials, to resolve `max_drop`."""
_SCREENING = 3e12
_MOST_TO_RESOLVE = 10_000
_GPU_GAIN = 30
_CALIBRATION_ELEMENTS = 6e7
_BATCH_ELEMENTS = 2.5e8


def plan_effort(
    spec: JobSpec,
    device: str,
    macs: int,
    elements: float,
    widest: int,
    probes: int,
    rows: int,
    calibrated: int = 0,
    passes: int = 1,
) -> Effort:
    """Per sample: `elements` is the size of all activations, and `widest` that of the largest.

    `calibrated` is the largest that calibrating computes, if that is less. Scoring takes `passes` over a row.
    """
    gain = _GPU_GAIN if device.startswith("cuda") else 1
    length = (spec.budget.seconds or 600) / 600
    scale = min(length, 2) * gain
    # Moving a value through memory costs about as much as this many multiply-accumulates.
    work = macs + 20 * elements + 1
    scoring = work * passes
    if spec.goal.max_drop is None:
        validation = _within(_VALIDATION * scale / scoring, 24, min(1000 * gain, 5000))
    else:
        validation = _within(2 * _VALIDATION * scale / scoring, 24, _MOST_TO_RESOLVE)
    test = int(max(_TEST * scale / scoring, 48))
    if (wanted := rows_wanted(spec)) <= _VALIDATION_TO_RESOLVE * length * gain / scoring:
        validation, test = max(validation, wanted), max(test, wanted)
    training_batch = _power_of_two(
        min(_BATCH_ELEMENTS / max(elements, 1), 4e10 * gain / work), 2, 32 if gain == 1 else 64
    )
    steps = _within(_TRAINING * gain / (work * training_batch), 24, 600 * gain)
    return Effort(
        calibration=_within(
            min(_CALIBRATION * scale / work, _CALIBRATION_ELEMENTS / max(calibrated or widest, 1)), 8, 512
        ),
        probe=_within(_PROBES * scale / (work * max(probes, 1)), 2, 128),
        validation=validation,
        test=test,
        screening=int(max(_SCREENING * length * gain / work, 512)),
        scoring_batch=_power_of_two(1.5e6 * gain / max(widest, 1), 2, 64 if gain == 1 else 512),
        training_batch=training_batch,
        steps=min(steps, max(24, 30 * math.ceil(rows / training_batch))),
    )


def rows_wanted(spec: JobSpec) -> int:
    """What `max_drop` asks of the validation and test data. 0 without one, or if that is out of reach."""
    rows = 0 if spec.goal.max_drop is None else rows_to_resolve(spec.goal.max_drop)
    return int(rows) if rows <= _MOST_TO_RESOLVE else 0


def _within(value: float, least: int, most: int) -> int:
    return int(max(least, min(value, most)))


def _power_of_two(value: float, least: int, most: int) -> int:
    return int(2 ** math.floor(math.log2(_within(value, least, most))))
