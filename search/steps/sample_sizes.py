"""How much data each step can afford. It follows from counts, never from a clock, so that a seed fixes the plans."""

import math
from dataclasses import dataclass

from pruning.cards import Card, Cards, weakest
from pruning.tasks.intervals import rows_to_resolve
from search.space import Effort
from search.spec import JobSpec

# Multiply-accumulates for each step, in a ten-minute job on a few CPU cores.
_CALIBRATION, _PROBES, _VALIDATION, _TEST, _TRAINING = 4e11, 8e11, 2e11, 1.2e12, 1e12
_VALIDATION_TO_RESOLVE = 1.2e12
"""The most that is spent on each trial's score, and so taken from the number of trials, to resolve `max_drop`."""
_SCREENING = 3e12
_MOST_TO_RESOLVE = 10_000
_CALIBRATION_ELEMENTS = 6e7
_MOST_TO_FIT = 3
"""Times the usual calibration rows, where a layer would else be fitted to few more rows than it has inputs."""
_MILD_SHARE, _LEAST_MILD = 0.4, 128
"""Of the rows that can be afforded, for probes and mild cuts. Only the repair of a deep cut gains from more."""
_BATCH_ELEMENTS = 2.5e8

_GAIN_AT_ONE_TFLOPS = 8
"""A card's gain over those cores grows with the root of its speed, since memory and the host do not keep pace."""
_GAIN_BESIDE_A_CARD = 3
"""For a CPU that scores while a card trains. It has the job's whole time for that."""
# Shares of a card's memory: for a training step, and for the widest tensor of all calibration rows and of one batch.
_TRAINING_SHARE, _CALIBRATION_SHARE, _SCORING_SHARE = 0.6, 0.07, 0.02
_TRAINING_BYTES_A_PARAMETER = 24
"""The teacher, the cut, the student, its gradient and Adam's two moments."""
_TRAINING_BYTES_AN_ELEMENT = 3
"""Autograd keeps about half of the activations, and their gradients come and go."""
_USUAL_BATCH, _LARGEST_BATCH = 32, 256
_LEAST_STEPS_AN_EPOCH = 8
_MOST_STEPS_ON_A_CARD = 20_000


@dataclass(frozen=True)
class Workload:
    """`macs`, `elements` and `widest` are per sample."""

    macs: int
    elements: float
    """The size of all activations."""
    widest: int
    """The size of the largest."""
    params: int
    probes: int
    rows: int
    calibrated: int = 0
    """The size of the largest activation that calibrating holds, if that is less than `widest`."""
    passes: int = 1
    """How often scoring runs the model on a row."""
    to_fit: int = 0
    """The rows that repair needs so as not to overfit."""

    @property
    def work(self) -> float:
        """Moving a value through memory costs about as much as 20 multiply-accumulates."""
        return self.macs + 20 * self.elements + 1


def plan_effort(spec: JobSpec, cards: Cards, load: Workload) -> Effort:
    """The batch suits the weakest card that trains. Every worker repairs and scores, so rows must suit them all."""
    everyone = [*cards.training, *cards.timing]
    # int8 files are calibrated and scored on the CPU, whatever else the worker has.
    card = weakest(everyone) if all(everyone) and spec.precision == "float" else None
    gain = gain_of(card) if card else _GAIN_BESIDE_A_CARD if any(everyone) else 1
    is_tested_on_cpu = spec.latency.device == "cpu" and spec.latency.runtime != "torch"
    test_gain = min(gain, _GAIN_BESIDE_A_CARD) if is_tested_on_cpu else gain

    length, work, widest = (spec.budget.seconds or 600) / 600, load.work, max(load.widest, 1)
    scale, scoring = min(length, 2) * gain, work * load.passes
    if spec.goal.max_drop is None:
        validation = _within(_VALIDATION * scale / scoring, 24, 5000 if card else 1000)
    else:
        validation = _within(2 * _VALIDATION * scale / scoring, 24, _MOST_TO_RESOLVE)
    test = int(max(_TEST * min(length, 2) * test_gain / scoring, 48))
    if (wanted := rows_wanted(spec)) <= _VALIDATION_TO_RESOLVE * length * gain / scoring:
        validation, test = max(validation, wanted), max(test, wanted)

    held = _floats(card, _CALIBRATION_SHARE) if card else _CALIBRATION_ELEMENTS
    at_once = _floats(card, _SCORING_SHARE) if card else 1.5e6
    trainer = weakest(cards.training)
    batch = _training_batch(trainer, load)
    # A counted fine-tune may go to any of the workers that train, and must end on the slowest.
    steps = _steps(trainer if all(cards.training) else None, load)
    usual = min(afforded := _CALIBRATION * scale / work, 1024 if card else 512)
    calibration = min(max(usual, min(load.to_fit, _MOST_TO_FIT * usual)), held / (load.calibrated or widest))
    return Effort(
        calibration=_within(calibration, 8, max(int(_MILD_SHARE * afforded), load.to_fit, _LEAST_MILD)),
        deep_calibration=int(calibration),
        probe=_within(_PROBES * scale / (work * max(load.probes, 1)), 2, 128),
        validation=validation,
        test=test,
        screening=int(max(_SCREENING * length * gain / work, 512)),
        scoring_batch=_power_of_two(at_once / widest, 2, 512 if card else 64),
        training_batch=batch,
        cpu_training_batch=_training_batch(None, load) if trainer else None,
        steps=min(steps, max(24, 30 * math.ceil(load.rows / batch))),
    )


def gain_of(card: Card | None) -> float:
    """About how many times faster it is than a few CPU cores."""
    return _GAIN_AT_ONE_TFLOPS * math.sqrt(card.tflops) if card else 1


def on_device(effort: Effort, device: str) -> Effort:
    """A worker without a card cannot afford the batch that was planned for one."""
    batch = effort.cpu_training_batch if device == "cpu" else None
    return effort.model_copy(update={"training_batch": batch or effort.training_batch})


def divided(effort: Effort, divisor: int) -> Effort:
    """For less memory. The validation and test rows stay, so that scores can still be compared."""
    least = {"calibration": 4, "deep_calibration": 0, "probe": 2, "scoring_batch": 1}
    return effort.model_copy(update={name: max(getattr(effort, name) // divisor, n) for name, n in least.items()})


def rows_wanted(spec: JobSpec) -> int:
    """What `max_drop` asks of the validation and test data. 0 without one, or if that is out of reach."""
    rows = 0 if spec.goal.max_drop is None else rows_to_resolve(spec.goal.max_drop)
    return int(rows) if rows <= _MOST_TO_RESOLVE else 0


def _training_batch(card: Card | None, load: Workload) -> int:
    elements = max(load.elements, 1)
    if card is None:
        return _power_of_two(min(_BATCH_ELEMENTS / elements, 4e10 / load.work), 2, _USUAL_BATCH)
    room = _TRAINING_SHARE * card.memory_gb * 1e9 - _TRAINING_BYTES_A_PARAMETER * load.params
    # Up to some 50 ms a step, a card waits for the host and a larger batch is free. Beyond that it costs steps.
    useful = max(min(1e10 * gain_of(card) / load.work, load.rows / _LEAST_STEPS_AN_EPOCH), _USUAL_BATCH)
    return _power_of_two(min(room / (_TRAINING_BYTES_AN_ELEMENT * elements), useful), 2, _LARGEST_BATCH)


def _steps(card: Card | None, load: Workload) -> int:
    steps = _TRAINING * gain_of(card) / (load.work * _training_batch(card, load))
    return _within(steps, 24, _MOST_STEPS_ON_A_CARD if card else 600)


def _floats(card: Card, share: float) -> float:
    return share * card.memory_gb * 1e9 / 4


def _within(value: float, least: int, most: int) -> int:
    return int(max(least, min(value, most)))


def _power_of_two(value: float, least: int, most: int) -> int:
    return int(2 ** math.floor(math.log2(_within(value, least, most))))
