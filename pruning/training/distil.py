"""The fine-tuning loop. It can pause after any step, and go on from a file."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from pruning.data.dataset import Dataset
from pruning.graph.analysis import Analysis
from pruning.graph.shrink import Cut
from pruning.repair.batch_norm import batch_norms
from pruning.resources import yield_resources
from pruning.scoring import Rows
from pruning.skips import note_skip
from pruning.tasks.base import Task
from pruning.training.augment import CHANGES, harmless_changes
from pruning.training.batches import BatchCache, training_batches
from pruning.training.optimiser import Optimiser, rate_scales
from pruning.training.precision import has_bfloat16, rounding_is_harmless
from pruning.training.state import Setup, TrainingState
from pruning.training.teacher_student import TeacherStudent

# How far one step may move a layer's output, relative to its size. Batch norm absorbs much larger steps.
RELATIVE_LR_WITH_NORMS, RELATIVE_LR = 0.35, 0.02
_LEAST_BATCH_FOR_NORMS = 32
"""A heavy model gets a smaller batch and too few steps to recover from noisy statistics, so its norms stay frozen."""
_WARM_UP = 0.04
_CURVE_POINTS = 50


@dataclass(frozen=True)
class DistilConfig:
    """Fine-tuning ends after `seconds` more, or at step `steps`, whichever comes first."""

    data: Dataset
    task: Task
    batch: int
    seconds: float | None
    steps: int | None
    seed: int
    masked: Collection[str] = ()
    """Tensors whose zeros stay zero."""
    steps_done: int = 0
    seconds_done: float = 0
    resume: Path | None = None
    """The state that a pause left."""
    should_pause: Callable[[float], bool] = lambda seconds: False
    """Asked after each step, with the seconds that this call has trained."""
    cache: BatchCache = field(default_factory=dict)
    """May be passed on to the call that resumes."""


Point = tuple[int, float, float]
"""Step, seconds and the mean divergence on the training batches."""


@dataclass(frozen=True)
class Progress:
    """Steps and seconds count from the start of the fine-tune. The curve is this call's part."""

    steps: int
    seconds: float
    curve: list[Point]
    is_finished: bool


def distil(analysis: Analysis, cut: Cut, config: DistilConfig, state_file: Path) -> Progress:
    """Train the cut network, in place, to match the dense one's outputs and inner features.

    `state_file` is written if it pauses before the end.
    """
    end, setup = time.monotonic() + (math.inf if config.seconds is None else config.seconds), None
    while True:
        state = TrainingState.load(config.resume, cut.network) if config.resume else _fresh(analysis, cut, config)
        setup = setup or state.setup
        try:
            return _train(analysis, cut, config, replace(state, setup=setup), end, state_file)
        except torch.OutOfMemoryError:
            if setup.batch == 1 or cut.network.signature.fixed_batch:
                raise
            setup.batch //= 2
            note_skip("Fine-tuning ran out of memory, so it went on with smaller batches.")
        except RuntimeError:
            # A graph may view its activations in a way that only their original layout allows, or insist on a dtype.
            if not setup.channels_last and not setup.mixed:
                raise
            setup.channels_last, setup.mixed = False, setup.mixed and setup.channels_last
        config.cache.clear()


def _fresh(analysis: Analysis, cut: Cut, config: DistilConfig) -> TrainingState:
    dense, network = analysis.network, cut.network
    rows = Rows.sample(config.data, min(config.batch, 32), 32, dense.signature.fixed_batch, config.seed)
    sample = rows.batch(0, dense.device)
    setup = Setup(
        batch=config.batch,
        channels_last=any(tensor.ndim == 4 for tensor in network.tensors.values()),
        mixed=has_bfloat16(dense.device) and rounding_is_harmless(dense, network, config.task, sample),
        changes=harmless_changes(dense, config.task, sample, config.data.image_inputs),
        scales=rate_scales(network),
        first_step=config.steps_done,
    )
    return TrainingState(network, setup, {}, None)


def _train(
    analysis: Analysis, cut: Cut, config: DistilConfig, state: TrainingState, end: float, state_file: Path
) -> Progress:
    network, setup, fixed_batch = cut.network, state.setup, cut.network.signature.fixed_batch
    batch_size = min(fixed_batch or setup.batch, len(config.data))
    train_norms = bool(batch_norms(network)) and batch_size >= _LEAST_BATCH_FOR_NORMS
    peak = RELATIVE_LR_WITH_NORMS if train_norms else RELATIVE_LR
    # The state may come from a worker whose processor has bfloat16.
    mixed = setup.mixed and has_bfloat16(network.device)
    models = TeacherStudent(analysis, cut, config.task, train_norms, setup.channels_last, mixed)
    models.loss_means, optimiser = state.loss_means, Optimiser(models.student, setup.scales, state.moments)
    zeros = [(tensor, tensor == 0) for name, tensor in models.student.tensors.items() if name in config.masked]
    rows = Rows.sample(config.data, len(config.data), setup.batch, fixed_batch, config.seed)
    changes = [CHANGES[name] for name in setup.changes]
    batches = training_batches(rows, models, changes, config.seed, config.steps_done, config.cache)

    start, step, curve, losses = time.monotonic(), config.steps_done, list[Point](), list[Tensor]()

    def seconds() -> float:
        return config.seconds_done + time.monotonic() - start

    def progress() -> float:
        """Of the whole fine-tune, in the middle of the next step."""
        total = config.seconds_done + end - start
        return max(seconds() / total if end > start else 1, (step + 0.5) / (config.steps or math.inf))

    drawn = math.floor(progress() * _CURVE_POINTS) if step else -1
    while (share := progress()) < 1:
        if step > config.steps_done and config.should_pause(time.monotonic() - start):
            break
        step += 1
        rate = peak * min(share / _WARM_UP, (step - setup.first_step) / 5, 1) * (1 - share)
        loss, divergence = models.loss(*next(batches))
        if optimiser.step(loss, rate):
            losses.append(divergence.detach())
        else:
            note_skip("Some steps of fine-tuning were skipped, because their gradients were not finite.")
        with torch.no_grad():
            for tensor, zero in zeros:
                tensor.masked_fill_(zero, 0)
        if losses and (progress() >= 1 or share * _CURVE_POINTS >= drawn + 1):
            curve.append((step, seconds(), float(torch.stack(losses).mean())))
            drawn, losses = math.floor(share * _CURVE_POINTS), []
        yield_resources()
    done = Progress(step, seconds(), curve, is_finished=share >= 1)
    with torch.no_grad():
        for tensor, trained in zip(network.tensors.values(), models.student.tensors.values(), strict=True):
            tensor.copy_(trained)
    if not done.is_finished:
        TrainingState(network, setup, optimiser.moments, models.loss_means).save(state_file)
    return done
