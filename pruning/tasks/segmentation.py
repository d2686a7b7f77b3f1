"""One class for each pixel, voxel or token, scored by the mean intersection over union."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pruning.data.batch import Batch
from pruning.data.source import NO_LABEL
from pruning.tasks.base import Evidence, Items, SummedTask, near_chance
from pruning.tasks.label_mapping import class_numbers, classes_in_use, is_whole
from pruning.tasks.losses import are_probabilities, as_logits, finite_logits, indices_on, softened_kl, token_mean
from pruning.tasks.parts import Tally, counted_class_tally, naming
from pruning.tasks.registry import task

TEMPERATURE = 2.0
VOID = 255
"""Marks unscored pixels in Pascal VOC, Cityscapes and most data since."""


@task(rank=40)
@dataclass(frozen=True)
class Segmentation(SummedTask):
    name = "segmentation"
    metric_name = "mIoU"
    needs = "class scores for each pixel, and masks of class numbers"

    output: int
    axis: int
    """The output's axis of classes: 1 or -1."""
    width: int
    """The size of that axis."""
    rank: int
    """The number of axes of one mask."""
    probabilities: bool
    mapping: dict[str, int] = field(default_factory=dict)
    classes: list[int] | None = None

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        scores = evidence.prediction
        if scores.ndim < 3 or not evidence.labels:
            return None
        if any(each.kind not in ("values", "masks") or each.names is not None for each in evidence.labels.values()):
            return None
        axes = {_class_axis(scores, labels.first(), evidence) for labels in evidence.labels.values()}
        if len(axes) > 1 or (axis := axes.pop()) is None:
            return None
        width, mapping = scores.shape[axis], dict(evidence.options.label_map)
        if (
            width <= 2
            and not mapping
            and not any((chunk == 1).any() for chunk in evidence.labels["validation"].chunks())
        ):
            mapping = {str(VOID): 1}
        found = cls(evidence.output, axis, width, scores.ndim - 2, are_probabilities(scores, axis), mapping)

        def scored(labels: np.ndarray, names: list[str] | None) -> np.ndarray:
            return (numbers := found._numbers(labels))[numbers != NO_LABEL]

        return replace(found, classes=classes_in_use(evidence, max(width, 2), scored))

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor:
        return torch.from_numpy(self._numbers(labels))

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        each = softened_kl(self._logits(outputs), self._logits(dense_outputs), TEMPERATURE, axis=1)
        return token_mean(each, batch.mask if each.ndim == 2 else None)

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        assert batch.target is not None
        count, items = max(self.width, 2), []
        for row, (logits, labels) in enumerate(zip(self._logits(outputs).detach(), batch.target, strict=True)):
            if logits.shape[1:] != labels.shape:
                logits = F.interpolate(finite_logits(logits[None]), labels.shape, mode="bilinear")[0]
            best = ((logits[0] > 0).long() if len(logits) == 1 else logits.argmax(0)).cpu()
            best, labels = torch.tensor(self.classes)[best] if self.classes else best, labels.cpu()
            real = labels != NO_LABEL
            if batch.mask is not None and batch.mask[row].shape == labels.shape:
                real &= batch.mask[row].cpu()
            best, labels = best[real], labels[real]
            counts = [values.bincount(minlength=count) for values in (labels[best == labels], best, labels)]
            items.append(torch.stack(counts).numpy().astype(np.int32))
        return items

    def score(self, totals: np.ndarray) -> np.ndarray:
        """The mean is over the classes that the masks hold, so that it is the same mean for every candidate."""
        both, predicted, true = np.moveaxis(totals.reshape(*totals.shape[:-1], 3, -1), -2, 0)
        return 100 * (both / np.maximum(predicted + true - both, 1)).sum(-1) / np.maximum((true > 0).sum(-1), 1)

    def tallies(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[Tally]:
        ours, dense = (np.stack(side).swapaxes(1, 2) for side in (items, dense_items))
        return [counted_class_tally("IoU", ours, dense, naming(class_names), self.score)]

    def predicted_classes(self, outputs: Sequence[Tensor], batch: Batch) -> list[set[Hashable]]:
        logits = self._logits(outputs)
        return [set(row.unique().tolist()) for row in (logits[:, 0] > 0 if self.width == 1 else logits.argmax(1))]

    def check_dense(self, dense_items: Items) -> None:
        both, predicted, true = self.statistics(dense_items, dense_items).sum(0).reshape(3, -1)
        pixels = max(true.sum(), 1)
        accuracy, chance = both.sum() / pixels, predicted @ true / pixels**2
        if (true > 0).sum() > 1 and accuracy <= chance + 0.05 * (1 - chance):
            score = f"{self.metric(dense_items, dense_items):.1f} mIoU, with no more pixels right than by chance"
            raise near_chance(score, "Probably the masks number the classes otherwise, or the preprocessing differs.")

    def _logits(self, outputs: Sequence[Tensor]) -> Tensor:
        logits = as_logits(outputs[self.output].movedim(self.axis, 1), self.probabilities, axis=1)
        return logits[:, indices_on(logits.device, tuple(self.classes))] if self.classes else logits

    def _numbers(self, labels: np.ndarray) -> np.ndarray:
        if labels.ndim == self.rank + 2:
            labels = _without_class_axis(labels, self.axis)
        numbers = class_numbers(labels, None, self.mapping)
        return np.where((numbers < 0) | ((numbers == VOID) & (self.width <= VOID)), NO_LABEL, numbers)


def _without_class_axis(labels: np.ndarray, axis: int) -> np.ndarray:
    """Masks saved with a channel of one, or one-hot."""
    single = next((place for place in (1, -1) if labels.shape[place] == 1), None)
    return labels.argmax(axis) if single is None else labels.squeeze(single)


def _class_axis(scores: Tensor, labels: np.ndarray, evidence: Evidence) -> int | None:
    if not is_whole(labels):
        return None
    per_token = scores.ndim == 3 and not evidence.batch.inputs[0].is_floating_point()
    for axis in (-1,) if per_token else (1, -1):
        width, grid = scores.shape[axis], tuple(scores.movedim(axis, 1).shape[2:])
        masks = labels
        if labels.ndim == scores.ndim:
            single = 1 in (labels.shape[1], labels.shape[-1])
            if not single and (labels.shape[axis] != width or (labels.sum(axis) != 1).any() or labels.min() < 0):
                continue
            masks = _without_class_axis(labels, axis)
        if width == 1 and not np.isin(masks, (NO_LABEL, 0, 1, VOID)).all() and evidence.options.task is None:
            continue
        coarser = axis == 1 and len(grid) == masks.ndim - 1 == 2 and tuple(scores.shape[1:3]) != masks.shape[1:]
        if masks.shape[1:] == grid or coarser:
            return axis
    return None
