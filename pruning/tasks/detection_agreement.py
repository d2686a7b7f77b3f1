"""Agreement with the dense model for YOLO's raw predictions, with any masks, keypoints or angles."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor

from pruning.data.batch import Batch
from pruning.tasks.agreement import OutputAgreement
from pruning.tasks.base import Evidence
from pruning.tasks.measures import Numbers
from pruning.tasks.registry import task

_SCORES_KEPT = 1024


@task(rank=70)
@dataclass(frozen=True)
class DetectionAgreement(OutputAgreement):
    """Centres, sizes, class scores and the rest count alike. As one output, pixel positions would drown the scores."""

    name = "detection-agreement"
    metric_name = "detection agreement"
    needs = "box_format yolov8, a model that carries its class names, and a first output of [4 + classes + more, boxes]"

    classes: int = 0

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        options, classes = evidence.options, len(evidence.preprocessing.labels)
        raw, *others = evidence.outputs.values()
        if options.task is None and evidence.labels:
            return None
        if options.box_format != "yolov8" or raw.ndim != 3 or not 0 < classes <= raw.shape[1] - 4:
            return None
        names = ["scores", "centres", "sizes", *["extras"] * (raw.shape[1] > 4 + classes), *list(evidence.outputs)[1:]]
        pieces = enumerate(zip(names, _parts([raw, *others], classes), strict=True))
        measures = [Numbers(output=place, name=name, scales=[_deviation(piece)]) for place, (name, piece) in pieces]
        return cls([measure.model_dump() for measure in measures], classes)

    def scored_outputs(self, count: int) -> list[int]:
        return list(range(count))

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        return super().divergence(_parts(outputs, self.classes), _parts(dense_outputs, self.classes), batch)

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        scores, *others = _parts(outputs, self.classes)
        # Nearly all scores are zero, so a sample would miss the objects. Each class's best in a region does not.
        return super().collect([F.adaptive_max_pool1d(scores, max(1, _SCORES_KEPT // self.classes)), *others], batch)

    def predicted_classes(self, outputs: Sequence[Tensor], batch: Batch) -> list[set[Hashable]]:
        return super().predicted_classes(_parts(outputs, self.classes), batch)


def _deviation(values: Tensor) -> float:
    return float(values.float().std(correction=0).clamp_min(1e-6))


def _parts(outputs: Sequence[Tensor], classes: int) -> list[Tensor]:
    centres, sizes, scores, rest = outputs[0].tensor_split([2, 4, 4 + classes], 1)
    return [scores, centres, sizes, *([rest] if rest.numel() else []), *outputs[1:]]
