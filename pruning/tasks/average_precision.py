"""COCO's mean average precision by pycocotools, and the same figure for resampled images."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from pruning.tasks.box_formats import MAX_DETECTIONS

ImageBoxes = tuple[np.ndarray, np.ndarray]
"""One image's detections and true boxes: rows of class and four corners, then the score or whether it is a crowd."""
_SURE, _SAME_OBJECT = 0.25, 0.5
"""The score from which a detection is usually shown, and the overlap from which it has found its object."""


def mean_average_precision(samples: Sequence[ImageBoxes]) -> float:
    """Over the overlaps 0.5 to 0.95, from 0 to 100."""
    evaluation = _match(samples)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation.accumulate()
    precision = evaluation.eval["precision"]
    return 100 * float(precision[precision >= 0].mean()) if (precision >= 0).any() else 0.0


def resampled_precision(samples: Sequence[ImageBoxes], draws: np.ndarray) -> np.ndarray:
    """The mAP with each image counted as often as each row of `draws` says.

    Which detection matches which box does not depend on the other images, so pycocotools matches once. Its own
    accumulation would take longer for one resample than this takes for hundreds.
    """
    evaluation, by_class = _match(samples), defaultdict(list)
    for result in filter(None, evaluation.evalImgs):
        by_class[result["category_id"]].append(result)
    total, classes = np.zeros(len(draws)), np.zeros(len(draws))
    for results in by_class.values():
        images = [result["image_id"] for result in results]
        objects = draws[:, images] @ [np.count_nonzero(result["gtIgnore"] == 0) for result in results]
        order = np.argsort(-np.concatenate([result["dtScores"] for result in results]), kind="stable")
        weights = draws[:, np.repeat(images, [len(result["dtScores"]) for result in results])[order]]
        matched = np.hstack([result["dtMatches"] for result in results])[:, order] > 0
        counted = ~np.hstack([result["dtIgnore"] for result in results])[:, order].astype(bool)
        for hits, scored in zip(matched & counted, counted, strict=True):
            true, seen = weights[:, hits].cumsum(1), (weights * scored).cumsum(1)[:, hits]
            best_from_here = np.maximum.accumulate((true / np.maximum(seen, 1))[:, ::-1], axis=1)[:, ::-1]
            levels = np.searchsorted(evaluation.params.recThrs, true / np.maximum(objects, 1)[:, None], "right")
            total += (best_from_here * np.diff(levels, axis=1, prepend=0)).sum(1)
        classes += objects > 0
    return 100 * total / np.maximum(classes, 1) / len(evaluation.params.recThrs) / len(evaluation.params.iouThrs)


def found_objects(scene: ImageBoxes, classes: int) -> np.ndarray:
    """[classes, 3]: one image's right, sure and true boxes. A crowd is none of them."""
    sure, true = scene[0][scene[0][:, 5] >= _SURE], scene[1][scene[1][:, 5] == 0]
    right = np.zeros(len(true), bool)
    if len(sure) and len(true):
        boxes = (np.hstack([rows[:, 1:3], rows[:, 3:5] - rows[:, 1:3]]).astype(float) for rows in (sure, true))
        overlaps = mask.iou(*boxes, [0] * len(true)) * (sure[:, :1] == true[:, 0])
        right[overlaps.argmax(1)[overlaps.max(1) >= _SAME_OBJECT]] = True
    return np.stack([np.bincount(rows[:, 0].astype(int), minlength=classes) for rows in (true[right], sure, true)], 1)


def _match(samples: Sequence[ImageBoxes]) -> COCOeval:
    classes = sorted({int(kind) for _, truth in samples for kind in truth[:, 0]})

    def dataset(side: int, last: str) -> COCO:
        rows = [(image, row) for image, sample in enumerate(samples) for row in sample[side].tolist()]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(len(samples))],
            "categories": [{"id": kind} for kind in classes],
            "annotations": [
                {
                    "id": number,
                    "image_id": image,
                    "category_id": int(kind),
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
                    last: value,
                }
                for number, (image, (kind, left, top, right, bottom, value)) in enumerate(rows, 1)
            ],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(dataset(1, "iscrowd"), dataset(0, "score"), "bbox")
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[-np.inf, np.inf]], ["all"]
        evaluation.params.maxDets = [MAX_DETECTIONS]
        evaluation.evaluate()
    return evaluation
