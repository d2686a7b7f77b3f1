"""Finding objects, scored by COCO's mean average precision."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from prunery.errors import InputError
from pruning.data.batch import Batch
from pruning.tasks.average_precision import found_objects, mean_average_precision, resampled_precision
from pruning.tasks.base import Evidence, Items, Resampler, Task, near_chance
from pruning.tasks.box_formats import BoxLayout, infer_box_layout
from pruning.tasks.f1 import f1_score
from pruning.tasks.label_mapping import class_numbers, classes_in_use, match_names
from pruning.tasks.losses import softened_kl
from pruning.tasks.parts import Tally, counted_class_tally, naming
from pruning.tasks.registry import task

TEMPERATURE = 2.0
_CHANCE = 1.0
_PART_METRIC = "F1 of the objects found"
"""Average precision is no sum over images, and on one class it is mostly noise."""


@task(rank=10)
@dataclass(frozen=True)
class Detection(Task):
    name = "detection"
    metric_name = "mAP"
    needs = (
        "YOLO or COCO labels, and raw predictions laid out like YOLO's (boxes and scores from 0 to 1 in one output) "
        "or DETR's (logits, and boxes from 0 to 1)"
    )

    head: dict[str, Any]
    """The fields of a `BoxLayout`."""
    mapping: dict[str, int] = field(default_factory=dict)
    classes: list[int] | None = None

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        splits = evidence.labels.values()
        if not splits or any(labels.kind != "boxes" for labels in splits):
            return None
        for labels in splits:
            if not any(chunk.size for chunk in labels.chunks()):
                raise InputError("data_empty", f"A split of {labels.title} has no boxes.", "Give more labelled images.")
        head = infer_box_layout(evidence, len(evidence.labels["validation"].names or ()) or None)
        if head is None:
            return None
        used = {
            labels.names[int(code)]
            for labels in splits
            for chunk in labels.chunks()
            for code in np.unique(chunk[..., 0])
            if labels.names and code >= 0
        }
        found = cls(asdict(head), match_names(evidence, head.classes, used))

        def kinds(labels: np.ndarray, names: list[str] | None) -> np.ndarray:
            return class_numbers(labels[..., 0][labels[..., 0] >= 0], names, found.mapping)

        return replace(found, classes=classes_in_use(evidence, head.classes, kinds))

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor:
        labels[..., 0] = class_numbers(labels[..., 0], names, self.mapping)
        return torch.from_numpy(labels)

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        """KL on every candidate's scores, plus smooth L1 on its box weighted by the dense model's confidence."""
        head = BoxLayout(**self.head)
        extents = _extents(batch)
        (corners, scores), (dense_corners, dense_scores) = (
            head.candidates(x, extents) for x in (outputs, dense_outputs)
        )
        confidence = dense_scores.amax(2)
        objects = confidence.sum().clamp_min(len(confidence))
        if head.format == "detr":
            score_loss = softened_kl(outputs[head.output], dense_outputs[head.output], TEMPERATURE).sum()
        else:
            score_loss = softened_kl(scores.logit(1e-6)[..., None], dense_scores.logit(1e-6)[..., None], 1).sum()
        sizes = (dense_corners[..., 2:] - dense_corners[..., :2]).abs().clamp_min(4).repeat(1, 1, 2)
        shift = torch.nn.functional.smooth_l1_loss(corners / sizes, dense_corners / sizes, reduction="none", beta=0.1)
        return (score_loss + (shift.sum(2) * confidence).sum()) / objects

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        assert batch.target is not None
        found = BoxLayout(**self.head).detections(outputs, _extents(batch), self.classes)
        return [(rows, truth[truth[:, 0] >= 0]) for rows, truth in zip(found, batch.target.cpu().numpy(), strict=True)]

    def metric(self, items: Items, dense_items: Items) -> float:
        return mean_average_precision(items)

    def resampler(self, items: Items, dense_items: Items) -> Resampler:
        return partial(resampled_precision, items)

    def scored_outputs(self, count: int) -> list[int]:
        """Queries come in no fixed order, so whatever else a DETR returns cannot be compared value by value."""
        head = BoxLayout(**self.head)
        return list(range(count)) if head.format.startswith("detr") else [head.output]

    def tallies(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[Tally]:
        name = naming(class_names, self.mapping)
        return [counted_class_tally(_PART_METRIC, *self._counts(items, dense_items), name, f1_score)]

    def row_tallies(self, items: Items, dense_items: Items) -> list[Tally]:
        ours, dense = (counts.sum(1).astype(float) for counts in self._counts(items, dense_items))
        return [Tally("rows", _PART_METRIC, [""], np.zeros(len(items), int), ours, dense, f1_score)]

    def _counts(self, items: Items, dense_items: Items) -> tuple[np.ndarray, np.ndarray]:
        classes = 1 + int(max(rows[:, 0].max(initial=0) for scene in (*items, *dense_items) for rows in scene))
        ours, dense = (np.stack([found_objects(scene, classes) for scene in side]) for side in (items, dense_items))
        return ours, dense

    def check_dense(self, dense_items: Items) -> None:
        if (score := self.metric(dense_items, dense_items)) >= _CHANCE:
            return
        classless = [tuple(rows * [0, 1, 1, 1, 1, 1] for rows in scene) for scene in dense_items]
        if self.metric(classless, classless) > 5 * _CHANCE:
            likely = "It finds the objects, so the classes are probably numbered otherwise."
        else:
            likely = f"Probably the preprocessing differs, or box_format is not {self.head['format']}."
        raise near_chance(f"{score:.1f} mAP", likely)


def _extents(batch: Batch) -> Tensor:
    """Unlabelled training data may be arrays, whose images fill the input."""
    pixels = next(x for x in batch.inputs if x.ndim == 4)
    return torch.tensor([pixels.shape[2:]] * len(pixels)) if batch.extents is None else batch.extents
