"""The fine-tuning loop."""

import itertools
import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.data.dataset import Dataset
from pruning.graph.analysis import Analysis
from pruning.graph.network import Network
from pruning.graph.shrink import Cut
from pruning.repair.batch_norm import batch_norms
from pruning.resources import yield_resources
from pruning.scoring import Rows
from pruning.tasks.base import Task
from pruning.training.augment import augment, harmless_changes
from pruning.training.precision import has_bfloat16, rounding_is_harmless
from pruning.training.teacher_student import TeacherStudent

# How far one step may move a layer's output, relative to its size. Batch norm absorbs much larger steps.
RELATIVE_LR_WITH_NORMS, RELATIVE_LR = 0.35, 0.02
_LEAST_BATCH_FOR_NORMS = 32
"""A heavy model gets a smaller batch and too few steps to recover from noisy statistics, so its norms stay frozen."""
_WARM_UP = 0.04
_CURVE_POINTS = 50
_CACHE_BYTES = 512 * 2**20


@dataclass(frozen=True)
class DistilConfig:
    """Fine-tuning ends at whichever of `seconds` and `steps` comes first."""

    data: Dataset
    task: Task
    batch: int
    seconds: float | None
    steps: int | None
    seed: int
    masked: Collection[str] = ()
    """Tensors whose zeros stay zero."""


Point = tuple[int, float, float]
"""Step, seconds and the mean divergence on the training batches."""


def distil(analysis: Analysis, cut: Cut, config: DistilConfig) -> list[Point]:
    """Train the cut network, in place, to match the dense one's outputs and inner features."""
    start, channels_last = time.monotonic(), any(tensor.ndim == 4 for tensor in cut.network.tensors.values())
    dense = analysis.network
    sample = Rows.sample(config.data, min(config.batch, 32), 32, dense.signature.fixed_batch, config.seed)
    mixed = has_bfloat16(dense.device) and rounding_is_harmless(
        dense, cut.network, config.task, sample.batch(0, dense.device)
    )
    while True:
        try:
            return _attempt(analysis, cut, config, channels_last, mixed, start)
        except torch.OutOfMemoryError:
            if config.batch == 1 or cut.network.signature.fixed_batch:
                raise
            config = replace(config, batch=config.batch // 2)
        except RuntimeError:
            # A graph may view its activations in a way that only their original layout allows, or insist on a dtype.
            if not channels_last and not mixed:
                raise
            channels_last, mixed = False, mixed and channels_last


def _attempt(
    analysis: Analysis, cut: Cut, config: DistilConfig, channels_last: bool, mixed: bool, start: float
) -> list[Point]:
    network = cut.network
    batch_size = min(network.signature.fixed_batch or config.batch, len(config.data))
    train_norms = bool(batch_norms(network)) and batch_size >= _LEAST_BATCH_FOR_NORMS
    models = TeacherStudent(analysis, cut, config.task, train_norms, channels_last, mixed)
    optimiser = _optimiser(models.student, RELATIVE_LR_WITH_NORMS if train_norms else RELATIVE_LR)
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    zeros = [(tensor, tensor == 0) for name, tensor in models.student.tensors.items() if name in config.masked]

    curve, losses = list[Point](), list[Tensor]()
    for step, (batch, teacher_outputs) in enumerate(_batches(analysis.network, models, config), start=1):
        progress = _progress(config, step - 0.5, time.monotonic() - start)
        if progress >= 1:
            break
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * min(progress / _WARM_UP, step / 5, 1) * (1 - progress)
        loss, divergence = models.loss(batch, teacher_outputs)
        optimiser.zero_grad()
        loss.backward()
        if torch.nn.utils.clip_grad_norm_(weights, 5.0, foreach=True).isfinite():
            optimiser.step()
            losses.append(divergence.detach())
        with torch.no_grad():
            for tensor, zero in zeros:
                tensor.masked_fill_(zero, 0)
        if losses and progress * _CURVE_POINTS >= len(curve):
            curve.append((step, time.monotonic() - start, float(torch.stack(losses).mean())))
            losses.clear()
        yield_resources()
    with torch.no_grad():
        for tensor, trained in zip(network.tensors.values(), models.student.tensors.values(), strict=True):
            tensor.copy_(trained)
    return curve


def _progress(config: DistilConfig, steps: float, seconds: float) -> float:
    by_clock = 0 if config.seconds is None else seconds / max(config.seconds, 1e-9)
    return max(by_clock, steps / (config.steps or math.inf))


def _optimiser(student: Network, relative_lr: float) -> torch.optim.Optimizer:
    """Adam, with each tensor's rate set by its own scale and fan-in, so that no model needs a rate chosen for it."""
    groups = []
    for weight in student.module.parameters():
        if weight.requires_grad and weight.numel():
            scale = float(weight.detach().float().norm()) / math.sqrt(max(int(weight.count_nonzero()), 1))
            fan_in = weight[0].numel() if weight.squeeze().ndim > 1 else 0
            peak = relative_lr * (scale / math.sqrt(max(fan_in, 64)) if fan_in else max(scale, 0.1) / 50)
            groups.append({"params": [weight], "peak": peak})
    half = any(weight.dtype == torch.float16 for weight in student.module.parameters())
    return torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-4 if half else 1e-8, fused=True)


def _batches(dense: Network, models: TeacherStudent, config: DistilConfig) -> Iterator[tuple[Batch, list[Tensor]]]:
    """Endless batches with what the teacher makes of them. Those that would come again unchanged are kept."""
    device, images, random = dense.device, config.data.image_inputs, np.random.default_rng(config.seed)
    generator = torch.Generator().manual_seed(config.seed)
    rows = Rows.sample(config.data, len(config.data), config.batch, dense.signature.fixed_batch, config.seed)
    changes = harmless_changes(dense, config.task, rows.batch(0, device), images)
    room = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _CACHE_BYTES * (not changes)
    kept: dict[int, tuple[Batch, list[Tensor]]] = {}
    for position in itertools.chain.from_iterable(random.permutation(len(rows.chunks)) for _ in itertools.count()):
        batch, teacher_outputs = kept.get(position) or (rows.batch(position, device), [])
        if not changes and not teacher_outputs:
            teacher_outputs = models.run_teacher(batch)
        if position not in kept and room > 0:
            kept[position] = batch, teacher_outputs
            room -= sum(tensor.nbytes for tensor in (*batch.inputs, *teacher_outputs))
        if changes:
            batch = augment(batch, images, changes, generator)
            teacher_outputs = models.run_teacher(batch)
        yield batch, teacher_outputs
