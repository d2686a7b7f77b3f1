"""Detectors whose predictions are known, and one 64x32 image with a cat and a dog for them."""

import torch
from torch import Tensor, nn

from pruning.graph.network import Network
from tests.pruning.data.networks import carrying, network_of
from tests.pruning.data.samples import picture

YOLO_FILES = {
    "images/a.png": picture("red", (64, 32)),
    "labels/a.txt": b"0 0.25 0.5 0.25 0.5\n1 0.75 0.375 0.375 0.5\n",
    "classes.txt": b"cat\ndog\n",
}
COCO = {
    "images": [{"id": 7, "file_name": "a.png", "width": 64, "height": 32}],
    "categories": [{"id": 17, "name": "cat"}, {"id": 18, "name": "dog"}],
    "annotations": [
        {"id": 1, "image_id": 7, "category_id": 17, "bbox": [8, 8, 16, 16]},
        {"id": 2, "image_id": 7, "category_id": 18, "bbox": [36, 4, 24, 16]},
    ],
}
# Letterboxed to 32x32, the image is halved and moved down by 8. The model's class 0 is the dog.
CAT, DOG = [8.0, 16.0, 8.0, 8.0], [24.0, 14.0, 12.0, 8.0]
RIGHT = [(CAT, 1, 0.9), (DOG, 0, 0.8)]


class Fixed(nn.Module):
    def __init__(self, *outputs: Tensor) -> None:
        super().__init__()
        self.outputs = nn.ParameterList(outputs)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [output + 0 * x.mean((1, 2, 3))[:, None, None] for output in self.outputs]


def fixed_detector(*outputs: Tensor) -> Network:
    return carrying(network_of(Fixed(*outputs), torch.rand(2, 3, 32, 32)), labels=["dog", "cat"])


def yolo_rows(layout: str, objects: list[tuple[list[float], int, float]] = RIGHT) -> Tensor:
    """Twenty candidates, of which all but `objects` (centre and size, class, score) are empty."""
    rows = torch.zeros(20, 7 if layout == "yolov5" else 6)
    for row, ((x, y, width, height), kind, score) in zip(rows, objects, strict=False):
        if layout == "xyxy":
            row[:] = torch.tensor([x - width / 2, y - height / 2, x + width / 2, y + height / 2, score, kind])
        else:
            row[:4], row[kind - 2] = torch.tensor([x, y, width, height]), score
    if layout == "yolov5":
        rows[:, 4] = 0.9
    return rows.T.contiguous() if layout == "yolov8" else rows
