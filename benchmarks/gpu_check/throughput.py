"""Images a second in fine-tuning ResNet-50 at half its widths, against the plainest loop that does the same."""

import math
import time
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.gpu_check import Setting, require
from benchmarks.gpu_check.jobs import Finding
from benchmarks.gpu_check.kernels import cutter_for
from benchmarks.gpu_check.models import ResNet
from pruning.cards import Cards
from pruning.cuda import card_at
from pruning.cutter import Cutter
from pruning.data_options import DataOptions
from pruning.structure.counting import activation_sizes, node_macs
from pruning.tasks.prepared_data import open_splits, prepare_splits
from pruning.training.distil import DistilConfig, distil
from pruning.training.precision import has_bfloat16
from pruning.training.recipe import default_recipe
from pruning.training.step import StepInputs
from search.spec import JobSpec
from search.steps import StepContext
from search.steps.sample_sizes import Workload, plan_effort

_LEAST_SHARE = 0.9
"""Of the plain loop's speed, on a GPU."""
_MEAN, _STD = 0.5, 0.25


@dataclass
class _Meter:
    """It waits for the device only at the two ends of the timed steps."""

    device: str
    warm_up: int
    timed: int
    _steps: int = 0
    _stamps: list[float] = field(default_factory=list)

    def count_step(self) -> None:
        self._steps += 1
        if self._steps in (self.warm_up, self.warm_up + self.timed):
            if self.device != "cpu":
                torch.cuda.synchronize(self.device)
            self._stamps.append(time.perf_counter())

    @property
    def steps_a_second(self) -> float:
        start, end = self._stamps
        return self.timed / (end - start)


def throughput(setting: Setting) -> Finding:
    on_card = setting.kind == "cuda" and not setting.is_quick
    depths, width = ((1, 1), 16) if setting.is_quick else ((3, 4, 6, 3), 64)
    side, warm_up, timed = (224, 10, 24) if on_card else (32, 2, 4)
    torch.manual_seed(0)
    sample = (torch.rand(8, 3, side, side) - _MEAN) / _STD
    teacher = ResNet(depths, width).calibrated(sample)
    with StepContext(setting.device).occupied():
        cutter = cutter_for(teacher, sample, setting.folder, setting.device)
        batch = _planned_batch(cutter, setting.device)
        ours, plain = (_Meter(setting.device, warm_up, timed) for _ in range(2))
        # No image comes twice, so that no cache can help.
        pixels = np.random.default_rng(0).integers(0, 256, (batch * (warm_up + timed + 1), side, side, 3), np.uint8)
        student = ResNet(depths, width // 2)
        params = _fine_tune(cutter, pixels, batch, ours, setting)
        require(params == sum(map(torch.numel, student.parameters())), "The two loops train different students.")
        del cutter
        _plain_loop(teacher, student, torch.from_numpy(pixels[:batch]), plain)
    speed, plain_speed = batch * ours.steps_a_second, batch * plain.steps_a_second
    line = f"{speed:,.0f} images/s at batch {batch} and {side} px: {speed / plain_speed:.0%} of the plain loop."
    require(not on_card or speed >= _LEAST_SHARE * plain_speed, f"{line} The aim is {_LEAST_SHARE:.0%}.")
    return line, {"images_a_second": round(speed), "plain_images_a_second": round(plain_speed), "batch": batch}


def _planned_batch(cutter: Cutter, device: str) -> int:
    """The one that a job with plenty of data would get."""
    sizes, macs = activation_sizes(cutter.analysis).values(), node_macs(cutter.analysis).total()
    load = Workload(macs, sum(sizes), max(sizes), cutter.analysis.network.count_parameters(), probes=1, rows=10**6)
    return plan_effort(JobSpec(), Cards(training=[card_at(device)]), load).training_batch


def _fine_tune(cutter: Cutter, pixels: np.ndarray, batch: int, meter: _Meter, setting: Setting) -> int:
    """From the user's file on disk, as in a job. Returns the student's parameters."""
    paths = [setting.folder / f"{name}.npz" for name in ("train", "validation", "test")]
    for path, rows in zip(paths, (pixels, 255 - pixels[:8], 255 - pixels[8:16]), strict=True):
        np.savez(path, x=rows)
    options = DataOptions.model_validate({"mean": _MEAN, "std": _STD})
    prepare_splits(cutter.analysis.network, *paths, options, 0, setting.folder / "data")
    splits, cut = open_splits(setting.folder / "data"), cutter.cut(cutter.widths.uniform(0.5))

    read = StepInputs.__init__

    def counting(*arguments: Any) -> None:
        """A step's inputs are put together just before it runs."""
        meter.count_step()
        read(*arguments)

    # The timed steps all come before the norms are frozen, which takes a new graph.
    steps = math.ceil((meter.warm_up + meter.timed + 1) / 0.8)
    config = DistilConfig(splits.train, splits.task, batch, None, steps, 0, default_recipe(True, batch))
    with patch.object(StepInputs, "__init__", counting):
        distil(cutter.analysis, cut, config, setting.folder / "state")
    return cut.network.count_parameters()


def _plain_loop(teacher: nn.Module, student: nn.Module, pixels: torch.Tensor, meter: _Meter) -> None:
    """One batch that is already on the device, channels last, bfloat16 where there is any, and fused Adam."""
    device = torch.device(meter.device)
    teacher, student = (model.to(device, memory_format=torch.channels_last) for model in (teacher, student))
    images = ((pixels.to(device) / 255 - _MEAN) / _STD).permute(0, 3, 1, 2)
    optimiser = torch.optim.Adam(student.parameters(), 1e-4, fused=True)
    for _ in range(meter.warm_up + meter.timed):
        with torch.autocast(device.type, torch.bfloat16, has_bfloat16(device)):
            with torch.no_grad():
                target = teacher(images).float().softmax(1)
            loss = F.kl_div(student(images).float().log_softmax(1), target, reduction="batchmean")
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        meter.count_step()
