"""How much data each step can afford. It follows from counts, never from a clock, so that a seed fixes the plans."""

import math

from search.space import Effort
from search.spec import JobSpec

# Multiply-accumulates for each step, in a ten-minute job on a few CPU cores.
_CALIBRATION, _PROBES, _VALIDATION, _TEST, _TRAINING = 4e11, 8e11, 2e11, 1.2e12, 1e12
_GPU_GAIN = 30
_CALIBRATION_ELEMENTS = 6e7
_BATCH_ELEMENTS = 2.5e8


def plan_effort(spec: JobSpec, device: str, macs: int, elements: float, widest: int, probes: int, rows: int) -> Effort:
    """Per sample: `elements` is the size of all activations, and `widest` that of the largest."""
    gain = _GPU_GAIN if device.startswith("cuda") else 1
    scale = min((spec.budget.seconds or 600) / 600, 2) * gain
    # Moving a value through memory costs about as much as this many multiply-accumulates.
    work = macs + 20 * elements + 1
    most_validation = 10_000 if spec.goal.max_drop is not None else min(1000 * gain, 5000)
    training_batch = _power_of_two(
        min(_BATCH_ELEMENTS / max(elements, 1), 4e10 * gain / work), 2, 32 if gain == 1 else 64
    )
    steps = _within(_TRAINING * gain / (work * training_batch), 24, 600 * gain)
    return Effort(
        calibration=_within(min(_CALIBRATION * scale / work, _CALIBRATION_ELEMENTS / max(widest, 1)), 8, 512),
        probe=_within(_PROBES * scale / (work * max(probes, 1)), 2, 128),
        validation=_within(
            _VALIDATION * scale * (2 if spec.goal.max_drop is not None else 1) / work, 24, most_validation
        ),
        test=int(max(_TEST * scale / work, 48)),
        scoring_batch=_power_of_two(1.5e6 * gain / max(widest, 1), 2, 64 if gain == 1 else 512),
        training_batch=training_batch,
        steps=min(steps, max(24, 30 * math.ceil(rows / training_batch))),
    )


def _within(value: float, least: int, most: int) -> int:
    return int(max(least, min(value, most)))


def _power_of_two(value: float, least: int, most: int) -> int:
    return int(2 ** math.floor(math.log2(_within(value, least, most))))
