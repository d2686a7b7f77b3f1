"""The loop around the training step: its learning rate, its curve, and pausing to go on from a file."""

import gc
import math
import time
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from pruning.card_layout import reads_by_stride
from pruning.data.dataset import Dataset
from pruning.matmul import quick_matmul
from pruning.out_of_memory import is_out_of_memory
from pruning.resources import yield_resources
from pruning.scoring import Rows
from pruning.skips import note_skip
from pruning.structure.analysis import Analysis
from pruning.structure.shrink import Candidate
from pruning.tasks.base import Task
from pruning.training.augment import harmless_augmentations
from pruning.training.batches import BatchCache, training_batches
from pruning.training.fall_backs import refuses_bfloat16, refuses_channels_last
from pruning.training.norm_statistics import match_statistics
from pruning.training.optimiser import Optimiser, rate_scales
from pruning.training.precision import has_bfloat16, rounding_is_harmless
from pruning.training.recipe import FROZEN_NORMS, LEAST_BATCH_FOR_NORMS, TRAINED_NORMS, TrainingRecipe
from pruning.training.replay import ReplayedStep, note_eager_training
from pruning.training.state import AVERAGE_EVERY, Setup, TrainingState
from pruning.training.step import TrainingStep
from pruning.training.teacher_student import TeacherStudent

_WARM_UP = 0.04
_FREEZE_NORMS_AT = 0.8
"""A batch's statistics are noise, which the last steps do without, so that they fit the model as it will be run."""
_LOOK_AROUND_STEPS, _LOOK_AROUND_SECONDS = 8, 0.25
"""Whichever comes first, the loop gives way to a timing, frees memory, and asks whether to pause."""
_CURVE_POINTS = 50
_STATISTICS_ROWS = 128


@dataclass(frozen=True)
class DistilConfig:
    """Fine-tuning ends after `seconds` more, or at step `steps`, whichever comes first."""

    data: Dataset
    task: Task
    batch: int
    seconds: float | None
    steps: int | None
    seed: int
    recipe: TrainingRecipe
    steps_done: int = 0
    seconds_done: float = 0
    resume: Path | None = None
    """The state that a pause left."""
    should_pause: Callable[[float], bool] = lambda seconds: False
    """Asked every few steps, with the seconds that this call has trained."""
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


@quick_matmul()
def distil(analysis: Analysis, cut: Candidate, config: DistilConfig, state_file: Path) -> Progress:
    """Train the cut network, in place, to match the dense one's outputs and inner features.

    If it pauses before the end, the network holds the average of the latest steps, and `state_file` is written.
    """
    end = time.monotonic() + (math.inf if config.seconds is None else config.seconds)
    setup = Setup.read(config.resume) if config.resume else _choose_setup(analysis, cut, config)
    while True:
        try:
            return _train(_start(analysis, cut, config, setup), cut.masked, config, end, state_file)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                if setup.batch == 1 or cut.network.signature.fixed_batch:
                    raise
                setup.batch //= 2
                note_skip("Fine-tuning ran out of memory, so it went on with smaller batches.")
            elif setup.channels_last and refuses_channels_last(error):
                setup.channels_last = False
            elif setup.mixed and refuses_bfloat16(error):
                setup.mixed = False
            else:
                raise
        # The failed student is a reference cycle, and would hold its memory through the next attempt.
        config.cache.clear()
        gc.collect()
        torch.cuda.empty_cache()


def _choose_setup(analysis: Analysis, cut: Candidate, config: DistilConfig) -> Setup:
    dense, network, recipe = analysis.network, cut.network, config.recipe
    rows = Rows.sample(config.data, min(config.batch, 32), 32, dense.signature.fixed_batch, config.seed)
    sample = rows.batch(0, dense.device)
    if recipe.train_norms:
        rows = Rows.sample(config.data, _STATISTICS_ROWS, config.batch, dense.signature.fixed_batch, config.seed)
        match_statistics(network, list(rows.batches(dense.device)))
    return Setup(
        batch=config.batch,
        channels_last=any(tensor.ndim == 4 for tensor in network.tensors.values())
        and not reads_by_stride(network.graph),
        mixed=has_bfloat16(dense.device) and rounding_is_harmless(dense, network, config.task, sample),
        changes=harmless_augmentations(dense, config.task, sample, config.data.image_inputs) if recipe.augment else [],
        scales=rate_scales(network),
        first_step=config.steps_done,
    )


def _start(analysis: Analysis, cut: Candidate, config: DistilConfig, setup: Setup) -> TrainingState:
    network, recipe = cut.network, config.recipe
    if recipe.train_norms and (network.signature.fixed_batch or setup.batch) < LEAST_BATCH_FOR_NORMS:
        recipe = FROZEN_NORMS.model_copy(update={"rate": recipe.rate * FROZEN_NORMS.rate / TRAINED_NORMS.rate})
    # The state may come from a worker whose processor has bfloat16.
    mixed = setup.mixed and has_bfloat16(network.device)
    models = TeacherStudent(analysis, cut, config.task, recipe, setup.channels_last, mixed)
    state = TrainingState(setup, models, Optimiser(models.student, setup.scales), network)
    if config.resume:
        state.load(config.resume)
    return state


def _can_replay(device: torch.device, data: Dataset) -> bool:
    has_one_shape = data.lengths is None and data.extents is None
    if device.type == "cuda" and not has_one_shape:
        note_eager_training("its batches differ in shape")
    return device.type == "cuda" and has_one_shape


def _train(
    state: TrainingState, masked: Collection[str], config: DistilConfig, end: float, state_file: Path
) -> Progress:
    setup, models, optimiser = state.setup, state.models, state.optimiser
    rows = Rows.sample(config.data, len(config.data), setup.batch, models.student.signature.fixed_batch, config.seed)
    eager_step = TrainingStep(models, optimiser, config.data.image_inputs, setup.changes, masked)
    if replays := _can_replay(models.student.device, config.data):
        # A short batch repeats a row, so that all have the graph's shape.
        rows = replace(rows, fixed_batch=rows.fixed_batch or max(map(len, rows.chunks)))
    train_step = ReplayedStep(eager_step) if replays else eager_step
    start, step = time.monotonic(), config.steps_done
    points, losses = list[tuple[int, float, Tensor]](), list[Tensor]()

    def seconds() -> float:
        return config.seconds_done + time.monotonic() - start

    def progress() -> float:
        """Of the whole fine-tune, in the middle of the next step."""
        total = config.seconds_done + end - start
        return max(seconds() / total if end > start else 1, (step + 0.5) / (config.steps or math.inf), 1e-9)

    drawn = math.floor(progress() * _CURVE_POINTS) if step else -1
    batches = training_batches(rows, models, bool(setup.changes), config.seed, step, config.cache)
    looked_around, device = start, models.student.device
    with closing(batches):
        while (share := progress()) < 1:
            is_due = step % _LOOK_AROUND_STEPS == 0 or time.monotonic() - looked_around > _LOOK_AROUND_SECONDS
            if is_due and step > config.steps_done:
                yield_resources()
                if config.should_pause((looked_around := time.monotonic()) - start):
                    break
            if share >= _FREEZE_NORMS_AT and models.has_live_norms:
                models.freeze_norms()
                train_step = ReplayedStep(eager_step) if replays else eager_step
            peak, step = models.recipe.peak_rate((step + 0.5) / share), step + 1
            rate = peak * min(share / _WARM_UP, (step - setup.first_step) / 5, 1) * (1 - share)
            losses.append(train_step(next(batches), torch.full((), rate, device=device)))
            if step % AVERAGE_EVERY == 0:
                state.update_average(step)
            if progress() >= 1 or share * _CURVE_POINTS >= drawn + 1:
                points.append((step, seconds(), torch.stack(losses).nan_to_num(math.nan, math.nan).nanmean()))
                drawn, losses = math.floor(share * _CURVE_POINTS), []
    if optimiser.skipped_steps:
        note_skip("Some steps of fine-tuning were skipped, because their gradients were not finite.")
    curve = [(at, after, float(loss)) for at, after, loss in points if loss.isfinite()]
    done = Progress(step, seconds(), curve, is_finished=share >= 1)
    if done.is_finished:
        state.end_average()
    else:
        state.save(state_file)
    return done
