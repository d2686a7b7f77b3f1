"""An image for each image, as in denoising and super-resolution, scored by the peak signal-to-noise ratio."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from prunery.errors import InputError
from pruning.data.batch import Batch
from pruning.data.outputs import image_axis
from pruning.tasks.base import Evidence, Items, SummedTask, near_chance
from pruning.tasks.registry import task

_RANGES = ([0.0, 1.0], [-1.0, 1.0], [0.0, 255.0])
"""The usual values of black and white."""
_LEAST_ERROR = 1e-10
"""A perfect image counts as 100 dB."""
_SAMPLE_ROWS = 4


@task(rank=35)
@dataclass(frozen=True)
class ImageToImage(SummedTask):
    """The mean over the images, in decibels, on all channels and after clipping to black and white."""

    name = "image-to-image"
    metric_name = "PSNR"
    needs = "an output that is an image, and a target image of the same size for each sample"

    output: int
    axis: int
    """The output's axis of colours."""
    target_axis: int
    target_range: list[float]
    bgr: bool
    black: list[float]
    white: list[float]
    """In the output: one value, or one for each channel."""

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        if (axis := image_axis(evidence.prediction.shape)) is None or not evidence.labels or not evidence.sample:
            return None
        labels = evidence.labels["validation"]
        first, from_files = labels.first(), labels.kind == "images"
        if labels.kind not in ("images", "values") or (target_axis := image_axis(first.shape)) is None:
            return None
        target_axis = 3 if from_files else target_axis
        ours, theirs = evidence.prediction.movedim(axis, 3).shape[1:], np.moveaxis(first, target_axis, 3).shape[1:]
        if ours != theirs and from_files:
            detail = f"The model returns {ours[0]}x{ours[1]} pixels where the targets have {theirs[0]}x{theirs[1]}."
            raise InputError("data_shape", detail, "Give pairs whose sizes differ by the model's own factor.")
        if ours != theirs or not (from_files or evidence.options.task or _are_pictures(evidence, first, ours[2])):
            return None
        target_range = [0.0, 255.0] if first.dtype.kind in "iu" else _range_of(first)
        found = cls(evidence.output, axis, target_axis, target_range, from_files and evidence.preprocessing.bgr, [], [])
        return found._with_output_range(evidence)

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor:
        """Channels last, from 0 to 1."""
        (black, white), pixels = self.target_range, torch.from_numpy(labels).movedim(self.target_axis, 3).float()
        return ((pixels.flip(3) if self.bgr else pixels) - black) / (white - black)

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        """The mean squared difference, in percent of the range."""
        return (100 * (self._pixels(outputs[self.output]) - self._pixels(dense_outputs[self.output]))).square().mean()

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        """With the PSNR of a plain image in the target's mean colour."""
        assert batch.target is not None
        ours = _psnr(self._pixels(outputs[self.output].detach()), batch.target)
        return torch.stack([ours, _psnr(batch.target.mean((1, 2), keepdim=True), batch.target)], 1).tolist()

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        return np.array([(psnr, 1) for psnr, _ in items])

    def score(self, totals: np.ndarray) -> np.ndarray:
        return totals[..., 0] / totals[..., 1]

    def whole_drop(self, dense_metric: float) -> float:
        return max(dense_metric, 1.0)

    def check_dense(self, dense_items: Items) -> None:
        psnr, plain = np.median(dense_items, 0)
        if psnr <= min(plain, 20):
            score = f"{psnr:.1f} dB, no better than a plain image of the mean colour ({plain:.1f})"
            raise near_chance(score, "Probably the pairs are mixed up, or the model takes pixels on another scale.")

    def _pixels(self, images: Tensor) -> Tensor:
        black, white = (torch.tensor(end, device=images.device) for end in (self.black, self.white))
        return (images.movedim(self.axis, 3).float() - black) / (white - black)

    def _with_output_range(self, evidence: Evidence) -> Self:
        """A model does not say what its output's range is, so take the one that fits some validation images best."""
        assert evidence.sample is not None
        images, labels = evidence.sample(self.output, _SAMPLE_ROWS)
        assert labels is not None
        ranges = [([black], [white]) for black, white in (*_RANGES, self.target_range)]
        mean, std = np.broadcast_arrays(evidence.preprocessing.mean or [0.0], evidence.preprocessing.std or [1.0])
        if len(mean) in (1, images.shape[self.axis]):
            ranges.append(((-mean / std).tolist(), ((1 - mean) / std).tolist()))
        choices, targets = (
            [replace(self, black=black, white=white) for black, white in ranges],
            self.targets(labels, None),
        )
        best = max(choices, key=lambda choice: float(_psnr(choice._pixels(images), targets).mean()))
        if best != choices[0]:
            evidence.warn(
                f"In the model's output, {best.black[0]:.3g} was taken for black and {best.white[0]:.3g} for white."
            )
        return best


def _psnr(pixels: Tensor, targets: Tensor) -> Tensor:
    errors = (pixels.clamp(0, 1) - targets).square().mean((1, 2, 3)).nan_to_num(1)
    return -10 * errors.clamp_min(_LEAST_ERROR).log10()


def _range_of(targets: np.ndarray) -> list[float]:
    low, high = float(targets.min()), float(targets.max())
    return next((ends for ends in _RANGES if ends[0] <= low and high <= ends[1]), [low, max(high, low + 1)])


def _are_pictures(evidence: Evidence, targets: np.ndarray, channels: int) -> bool:
    """Arrays on the output's own scale may as well be depths or heat maps, and so are values to regress."""
    are_bytes = targets.dtype.kind in "iu" and channels == 3 and 1 < targets.max() <= 255
    if are_bytes and (targets.shape[1:] != evidence.prediction.shape[1:] or evidence.prediction.max() < 16):
        return True
    if targets.dtype.kind == "f" and (targets != targets.round()).any():
        evidence.warn("The labels are shaped like images. To score them by PSNR, set the task to image-to-image.")
    return False
