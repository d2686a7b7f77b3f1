"""The layouts in which detectors give their raw predictions, read as boxes and class scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pruning.data_options import BoxFormat
from pruning.tasks.base import Evidence
from pruning.tasks.label_mapping import ANY_CLASS

MAX_DETECTIONS = 100
MIN_SCORE = 0.001
NMS_OVERLAP = 0.7
_NMS_CANDIDATES = 3000


@dataclass(frozen=True)
class BoxLayout:
    format: BoxFormat
    output: int
    boxes: int
    """The output that holds the boxes; YOLO has one for both."""
    classes: int
    transposed: bool = False
    """Whether candidates run along the last axis."""

    def candidates(self, outputs: Sequence[Tensor], extents: Tensor) -> tuple[Tensor, Tensor]:
        """Corners in input pixels, [images, candidates, 4], and scores from 0 to 1, [images, candidates, classes]."""
        raw = outputs[self.output].float()
        if self.format in ("detr", "detr-sigmoid"):
            scores = raw.softmax(-1)[..., :-1] if self.format == "detr" else raw.sigmoid()
            return _corners(outputs[self.boxes].float()) * extents.to(raw.device).flip(1).repeat(1, 2)[:, None], scores
        raw = raw.transpose(1, 2) if self.transposed else raw
        if self.format == "xyxy":
            return raw[..., :4], raw[..., 4:5]
        return _corners(raw[..., :4]), raw[..., 4:] if self.format == "yolov8" else raw[..., 4:5] * raw[..., 5:]

    def detections(self, outputs: Sequence[Tensor], extents: Tensor, among: list[int] | None) -> list[np.ndarray]:
        """For each image, rows of class, left, top, right, bottom and score, by descending score."""
        found = []
        all_corners, all_scores = (x.detach().cpu().nan_to_num(0, 0, 0) for x in self.candidates(outputs, extents))
        for image, (corners, scores) in enumerate(zip(all_corners, all_scores, strict=True)):
            if among is not None and self.format != "xyxy":
                scores = scores * torch.isin(torch.arange(scores.shape[1]), torch.tensor(among))
            if self.format in ("detr", "xyxy"):
                best, classes = scores.max(1)
                classes = outputs[self.output][image, :, 5].detach().cpu() if self.format == "xyxy" else classes
                rows = torch.column_stack([classes, corners, best])[best.argsort(descending=True, stable=True)]
            else:
                best, places = scores.flatten().topk(min(scores.numel(), _NMS_CANDIDATES))
                rows = torch.column_stack([places % scores.shape[1], corners[places // scores.shape[1]], best])
            if not self.format.startswith("detr"):
                rows[:, 1:5] = rows[:, 1:5].clamp_min(0).minimum(extents[image].cpu().flip(0).repeat(2))
                rows = rows[rows[:, 5] > MIN_SCORE]
            kept = _nms(rows.numpy()) if self.format.startswith("yolo") else rows.numpy()
            found.append(kept[:MAX_DETECTIONS].copy())
        return found


def infer_box_layout(evidence: Evidence, data_classes: int | None) -> BoxLayout | None:
    outputs, asked = list(evidence.outputs.values()), evidence.options.box_format
    named = len(evidence.preprocessing.labels)
    grids = [place for place, output in enumerate(outputs) if output.ndim == 3 and output.is_floating_point()]
    if not grids:
        return None
    place = evidence.output if evidence.output in grids else grids[0]
    boxes = next((i for i in reversed(grids) if outputs[i].shape[2] == 4), None)
    if boxes is not None and (asked or "detr").startswith("detr"):
        beside = [i for i in (place, *grids) if i != boxes and outputs[i].shape[1] == outputs[boxes].shape[1]]
        if beside and outputs[boxes].min() >= 0 and outputs[boxes].max() <= 1:
            logits = outputs[beside[0]]
            # Without names to count, a last class that wins most queries is DETR's "no object".
            spare = (
                named == logits.shape[2] - 1
                if named
                else (logits.argmax(2) == logits.shape[2] - 1).float().mean() > 0.5
            )
            layout = asked or ("detr" if spare else "detr-sigmoid")
            return BoxLayout(layout, beside[0], boxes, logits.shape[2] - (layout == "detr"))
    return _yolo_layout(outputs[place], place, asked, named or data_classes)


def _yolo_layout(raw: Tensor, place: int, asked: BoxFormat | None, classes: int | None) -> BoxLayout | None:
    """Among layouts whose scores lie in 0-1, prefer one with the data's class count, else the most common."""
    fitting: list[BoxLayout] = []
    for transposed in (True, False) if raw.shape[1] < raw.shape[2] else (False, True):
        rows = raw.transpose(1, 2) if transposed else raw
        width = rows.shape[2]
        decoded = width == 6 and not transposed and _are_scores(rows[..., 4]) and (rows[..., 5] % 1 == 0).all()
        if decoded and (asked == "xyxy" or (rows[..., 2:4] >= rows[..., :2]).all()):
            fitting.append(BoxLayout("xyxy", place, place, ANY_CLASS))
        if width >= 5 and _are_scores(rows[..., 4:]):
            usual = [BoxLayout("yolov8", place, place, width - 4, transposed)]
            usual.insert(int(transposed), BoxLayout("yolov5", place, place, width - 5, transposed))
            fitting += [fit for fit in usual if fit.classes]
    fitting = [fit for fit in fitting if asked in (None, fit.format)]
    return next((fit for fit in fitting if fit.classes in (classes, ANY_CLASS)), fitting[0] if fitting else None)


def _are_scores(values: Tensor) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _corners(centred: Tensor) -> Tensor:
    return torch.cat([centred[..., :2] - centred[..., 2:] / 2, centred[..., :2] + centred[..., 2:] / 2], -1)


def _nms(rows: np.ndarray) -> np.ndarray:
    """Greedy non-maximum suppression within each class. torchvision has one, but is only an extra."""
    kept: list[np.ndarray] = []
    while len(rows) and len(kept) < MAX_DETECTIONS:
        best, rows = rows[0], rows[1:]
        kept.append(best)
        shared = (np.minimum(best[3:5], rows[:, 3:5]) - np.maximum(best[1:3], rows[:, 1:3])).clip(0).prod(1)
        either = (best[3:5] - best[1:3]).prod() + (rows[:, 3:5] - rows[:, 1:3]).prod(1) - shared
        rows = rows[(rows[:, 0] != best[0]) | (shared <= NMS_OVERLAP * either)]
    return np.array(kept, np.float32).reshape(-1, 6)
