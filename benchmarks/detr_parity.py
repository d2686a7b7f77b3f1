"""Prunery's dense mAP for DETR against transformers' own processor and post-processing, on the same COCO images.

    python -m benchmarks.detr_parity --data DIR [--images 128] [--size 320]

DIR holds coco128.zip. The reference shares no code with Prunery: it reads the labels itself, works in the original
images' pixels, and calls pycocotools as its tutorial does. The exit code is 1 if the two differ by over half a point.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from pruning.archive.reader import read
from pruning.data_options import DataOptions
from pruning.libraries import fetch
from pruning.scoring import Rows, Scorer
from pruning.tasks.prepared_data import open_splits, prepare_splits

MODEL = "facebook/detr-resnet-50"
TOLERANCE = 0.5


def first_images(source: Path, count: int, target: Path) -> Path:
    with zipfile.ZipFile(source) as whole, zipfile.ZipFile(target, "w") as part:
        images = sorted(name for name in whole.namelist() if name.startswith("images/val2017/"))[:count]
        for name in ["classes.txt", *images, *map(label_file, images)]:
            part.writestr(name, whole.read(name))
    return target


def label_file(image: str) -> str:
    return image.replace("images/", "labels/").rpartition(".")[0] + ".txt"


def prunery_map(data: Path, size: int, scratch: Path) -> float:
    fetch(f"hf:{MODEL}", scratch / "model.pt2")
    network = read(scratch / "model.pt2")
    prepare_splits(network, data, data, data, DataOptions(size=[size]), 0, scratch / "splits")
    splits = open_splits(scratch / "splits")
    rows = Rows.sample(splits.test, len(splits.test), 4, None, 0).unpadded()
    return Scorer(network, splits.task, rows, "cpu", 0).dense_score.dense_metric


def transformers_map(data: Path, size: int) -> float:
    edges = {"shortest_edge": size, "longest_edge": round(size * 1333 / 800)}
    processor = AutoImageProcessor.from_pretrained(MODEL, size=edges)
    model = AutoModelForObjectDetection.from_pretrained(MODEL).eval()
    numbers = {name: number for number, name in model.config.id2label.items()}
    images, truth, found = [], [], []
    with zipfile.ZipFile(data) as archive:
        classes = archive.read("classes.txt").decode().splitlines()
        for place, name in enumerate(name for name in archive.namelist() if name.startswith("images/")):
            image = Image.open(archive.open(name)).convert("RGB")
            images.append({"id": place})
            for line in archive.read(label_file(name)).decode().splitlines():
                kind, *shares = line.split()
                x, y, width, height = np.array(shares, float) * (image.size * 2)
                box = {"bbox": [x - width / 2, y - height / 2, width, height], "area": width * height, "iscrowd": 0}
                truth.append(
                    {"id": len(truth) + 1, "image_id": place, "category_id": numbers[classes[int(kind)]], **box}
                )
            outputs = model(**processor(images=image, return_tensors="pt"))
            (result,) = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
            columns = (result[key].tolist() for key in ("scores", "labels", "boxes"))
            for score, kind, (left, top, right, bottom) in zip(*columns, strict=True):
                corner_and_size = [left, top, right - left, bottom - top]
                found.append({"image_id": place, "category_id": kind, "bbox": corner_and_size, "score": score})
    categories = [{"id": number} for number in model.config.id2label]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {"info": {}, "images": images, "annotations": truth, "categories": categories}
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * float(evaluation.stats[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--images", type=int, default=128, help="how many of val2017")
    parser.add_argument("--size", type=int, default=320, help="the shortest side; the model's own is 800")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        data = first_images(arguments.data / "coco128.zip", arguments.images, Path(folder, "coco.zip"))
        ours, theirs = prunery_map(data, arguments.size, Path(folder)), transformers_map(data, arguments.size)
    print(json.dumps({"images": arguments.images, "size": arguments.size, "prunery": ours, "transformers": theirs}))
    sys.exit(abs(ours - theirs) > TOLERANCE)


if __name__ == "__main__":
    main()
