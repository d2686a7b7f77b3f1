"""The models of the whole jobs, trained on the spot. Their data is scikit-learn's digits, or is drawn."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn

import prunery
from benchmarks.gpu_check import Setting
from benchmarks.gpu_check.models import (
    DETECTOR_PIXELS,
    DETECTOR_STRIDE,
    TOKENS,
    Detector,
    Recurrent,
    ResNet,
    Transformer,
)

_BATCH = 48


@dataclass(frozen=True)
class Example:
    model: Path
    data: Path
    inputs: Tensor
    """A few rows."""
    options: dict[str, Any] = field(default_factory=dict)
    """The spec's `data`."""


def cnn(setting: Setting) -> Example:
    def enlarged(images: Tensor) -> Tensor:
        return F.interpolate(images[:, None], scale_factor=2).repeat(1, 3, 1, 1)

    return _on_digits(lambda: ResNet((2, 1), 16, 10), enlarged, setting)


def wide_cnn(setting: Setting) -> Example:
    """For timing only, so its weights are random. It is so large that kernels, and not launches, take the time."""
    torch.manual_seed(0)
    depths, width, side = ((2, 1), 32, 32) if setting.device == "cpu" else ((3, 4, 6, 3), 64, 96)
    images = torch.randn(160, 3, side, side)
    np.savez(data := setting.folder / "images.npz", x=images.numpy())
    model = prunery.export(
        ResNet(depths, width, 10).calibrated(images[:32]), (images[:2],), setting.folder / "dense.pt2"
    )
    return Example(model, data, images[:4])


def transformer(setting: Setting) -> Example:
    def tokens(images: Tensor) -> Tensor:
        """One for each run of four pixels: its place, and which of them are inked."""
        inked = (images > 0).reshape(-1, TOKENS, 4)
        return 16 * torch.arange(TOKENS) + (inked * 2 ** torch.arange(4)).sum(2)

    return _on_digits(Transformer, tokens, setting)


def lstm(setting: Setting) -> Example:
    return _on_digits(Recurrent, lambda images: images, setting)


def detector(setting: Setting) -> Example:
    """Each image holds one red or green square."""
    random, count, data = np.random.default_rng(0), 300, setting.folder / "squares"
    pixels = random.integers(0, 80, (count, DETECTOR_PIXELS, DETECTOR_PIXELS, 3), dtype=np.uint8)
    sides, kinds = random.integers(10, 17, count), random.integers(0, 2, count)
    corners = random.integers(0, DETECTOR_PIXELS - sides[:, None], (count, 2))
    boxes = np.column_stack([corners + sides[:, None] / 2, sides, sides])
    for part in ("images", "labels"):
        (data / part).mkdir(parents=True)
    for row, ((left, top), side, kind) in enumerate(zip(corners, sides, kinds, strict=True)):
        pixels[row, top : top + side, left : left + side, kind] = 255
        Image.fromarray(pixels[row]).save(data / "images" / f"{row}.png")
        (data / "labels" / f"{row}.txt").write_text(" ".join(map(str, [kind, *boxes[row] / DETECTOR_PIXELS])))

    def loss(outputs: Tensor, truth: Tensor) -> Tensor:
        column, row = (truth[:, :2] // DETECTOR_STRIDE).long().T
        rows, cells = torch.arange(len(truth), device=truth.device), row * DETECTOR_PIXELS // DETECTOR_STRIDE + column
        scores = torch.zeros_like(outputs[:, 4:])
        scores[rows, truth[:, 4].long(), cells] = 1
        return 20 * F.binary_cross_entropy(outputs[:, 4:], scores) + F.l1_loss(outputs[rows, :4, cells], truth[:, :4])

    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255
    truth = torch.from_numpy(np.column_stack([boxes, kinds])).float()
    return Example(_trained(Detector, loss, images, truth, setting), data, images[:3], {"mean": 0, "std": 1})


def _on_digits(build: Callable[[], nn.Module], encode: Callable[[Tensor], Tensor], setting: Setting) -> Example:
    digits = load_digits()
    x, y = encode(torch.from_numpy(digits.images).float() / 8 - 1), torch.from_numpy(digits.target)
    np.savez(setting.folder / "digits.npz", x=x.numpy(), y=y.numpy())
    return Example(_trained(build, F.cross_entropy, x, y, setting), setting.folder / "digits.npz", x[:3])


def _trained(
    build: Callable[[], nn.Module], loss: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, setting: Setting
) -> Path:
    """Exported on the CPU, as most users do."""
    torch.manual_seed(0)
    model, steps = build().to(setting.device), 80 if setting.is_quick else 150
    optimiser = torch.optim.Adam(model.parameters())
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 1.5e-2 * (1 - step / steps)
        rows = torch.randint(len(x), (_BATCH,))
        optimiser.zero_grad()
        loss(model(x[rows].to(setting.device)), y[rows].to(setting.device)).backward()
        optimiser.step()
    return prunery.export(model.cpu().eval(), (x[:2].clone(),), setting.folder / "dense.pt2")
