import json

import numpy as np
import pytest
import torch
from torch import nn

import prunery
from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.scoring import Rows
from pruning.tasks.average_precision import mean_average_precision, resampled_precision
from pruning.tasks.intervals import compare
from tests.pruning.data.networks import carrying, dense_metric, everything, items_of, prepare_whole
from tests.pruning.data.samples import pack, picture
from tests.pruning.tasks.detectors import CAT, COCO, DOG, RIGHT, YOLO_FILES, fixed_detector, yolo_rows

IMAGE = {"images/a.png": YOLO_FILES["images/a.png"]}


@pytest.fixture(scope="module")
def yolo():
    return fixed_detector(yolo_rows("yolov8"))


def score(network, tmp_path, members=YOLO_FILES, **options):
    return dense_metric(network, prepare_whole(network, pack(members, tmp_path / "data.zip"), **options))


@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "xyxy"])
def test_a_yolo_head_with_the_right_boxes_scores_100(tmp_path, layout):
    network = fixed_detector(yolo_rows(layout))
    splits = prepare_whole(network, pack(YOLO_FILES, tmp_path / "data.zip"))
    assert (splits.task.name, splits.task.head["format"]) == ("detection", layout)
    assert dense_metric(network, splits) == pytest.approx(100)


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        pytest.param([RIGHT[0]], 50, id="one class missed"),
        pytest.param([RIGHT[0], ([24, 14, 12 * 0.72, 8], 0, 0.8)], 75, id="overlap 0.72 passes 5 of 10 thresholds"),
        pytest.param([*RIGHT, (CAT, 0, 0.95)], 75, id="a surer false dog halves that class's precision"),
        pytest.param([*RIGHT, (CAT, 0, 0.1)], 100, id="a less sure one does not"),
        pytest.param([*RIGHT, ([8, 16, 8 * 0.82, 8], 1, 0.95)], 85, id="suppression keeps the surer, worse cat"),
    ],
)
def test_known_mistakes_cost_what_coco_says(tmp_path, objects, expected):
    assert score(fixed_detector(yolo_rows("yolov8", objects)), tmp_path) == pytest.approx(expected)


@pytest.mark.parametrize("layout", ["detr", "detr-sigmoid"])
def test_a_detr_head_with_the_right_boxes_scores_100(tmp_path, layout):
    logits = torch.tensor([[-5.0, 5, 0], [5, -5, 0], [-5, -5, 9], [-5, -5, 9], [-5, -5, 9]])
    network = fixed_detector(
        logits[:, : 3 if layout == "detr" else 2].clone(), torch.tensor([CAT, DOG, *[CAT] * 3]) / 32
    )
    splits = prepare_whole(network, pack(YOLO_FILES, tmp_path / "data.zip"))
    assert (splits.task.head["format"], dense_metric(network, splits)) == (layout, pytest.approx(100))


def test_images_keep_their_shape_for_a_model_with_a_pixel_mask(tmp_path):
    class Masked(nn.Module):
        def forward(self, pixel_values, pixel_mask):
            zero = 0 * (pixel_values[:, 0] * pixel_mask).mean((1, 2))[:, None, None]
            boxes = torch.tensor([[0.25, 0.5, 0.25, 0.5], [0.75, 0.375, 0.375, 0.5]])
            return {"logits": torch.tensor([[0.0, 5, 0], [5, 0, 0]]) + zero, "pred_boxes": boxes + zero}

    example, dynamic = (
        (torch.rand(2, 3, 8, 9), torch.ones(2, 8, 9).long()),
        {"pixel_values": [2, 3], "pixel_mask": [1, 2]},
    )
    network = read(prunery.export(Masked(), example, tmp_path / "model.pt2", dynamic=dynamic))
    network = carrying(network, labels=["dog", "cat"], resize="shortest", size=(8, 12))
    upright = {"images/b.png": picture("red", (30, 40)), "labels/b.txt": YOLO_FILES["labels/a.txt"]}
    splits = prepare_whole(network, pack(YOLO_FILES | upright, tmp_path / "data.zip"), size=16)
    batch = everything(splits.test)
    assert batch.extents.tolist() == [[12, 24], [21, 16]]
    assert torch.equal(batch.inputs[1], batch.inputs[0][:, 0].long())
    assert dense_metric(network, splits) == pytest.approx(100)
    scored = Rows.sample(splits.test, 2, 2, None, 0).unpadded().batches("cpu")
    assert sorted(each.inputs[0].shape for each in scored) == [(1, 3, 12, 24), (1, 3, 21, 16)]


FORMS = {
    "yolo with data.yaml": IMAGE | {"labels/a.txt": YOLO_FILES["labels/a.txt"], "data.yaml": b"names: [cat, dog]"},
    "yolo beside the images": {name.rpartition("/")[2]: content for name, content in YOLO_FILES.items()},
    "yolo from Windows": YOLO_FILES
    | {
        name: (YOLO_FILES[name].decode() + "\n").replace("\n", "\r\n").encode("utf-8-sig")
        for name in YOLO_FILES
        if "txt" in name
    },
    "yolo polygons": YOLO_FILES | {"labels/a.txt": b"0 .125 .25 .375 .25 .2 .75\n1 0.75 0.375 0.375 0.5"},
    "yolo without names": IMAGE | {"labels/a.txt": b"1 0.25 0.5 0.25 0.5\n0 0.75 0.375 0.375 0.5\n"},
    "coco": IMAGE | {"annotations/instances.json": json.dumps(COCO).encode()},
    "coco with resized images": {"a.png": picture("red", (128, 64)), "a.json": json.dumps(COCO).encode("utf-16")},
    "coco with an unused category": IMAGE
    | {"a.json": json.dumps(COCO | {"categories": [{"id": 0, "name": "pets"}, *COCO["categories"]]}).encode()},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_labels_gives_the_same_boxes(yolo, tmp_path, form):
    splits = prepare_whole(yolo, pack(FORMS[form], tmp_path / "data.zip"))
    assert everything(splits.test).target.tolist() == [[[1, 4, 12, 12, 20, 0], [0, 18, 10, 30, 18, 0]]]


def test_an_image_without_a_label_file_is_empty(yolo, tmp_path):
    splits = prepare_whole(yolo, pack(YOLO_FILES | {"images/0.png": IMAGE["images/a.png"]}, tmp_path / "data.zip"))
    assert dense_metric(yolo, splits) == pytest.approx(50)
    assert any("no label file" in warning for warning in splits.warnings)


@pytest.mark.parametrize(
    ("line", "words"),
    [(b"0 16 16 16 16", "in pixels"), (b"cat 0.5 0.5 0.1 0.1", "not a YOLO label"), (b"2 0.5 0.5 0.1 0.1", "class 2")],
)
def test_a_bad_label_line_is_named(yolo, tmp_path, line, words):
    with pytest.raises(InputError, match=f"Line 2 of data.zip/labels/a.txt.*{words}"):
        score(yolo, tmp_path, YOLO_FILES | {"labels/a.txt": b"0 .5 .5 .1 .1\n" + line})


def test_swapped_classes_are_diagnosed(yolo, tmp_path):
    splits = prepare_whole(yolo, pack(YOLO_FILES | {"classes.txt": b"dog\ncat"}, tmp_path / "data.zip"))
    with pytest.raises(InputError, match="finds the objects"):
        splits.task.check_dense(items_of(yolo, splits))


def test_the_divergence_pulls_boxes_and_scores_towards_the_dense_model(yolo, tmp_path):
    splits = prepare_whole(yolo, pack(YOLO_FILES, tmp_path / "data.zip"))
    batch, dense = everything(splits.train), yolo_rows("yolov8")[None]
    ours = yolo_rows("yolov8", [([9, 16, 8, 8], 1, 0.5), RIGHT[1]])[None].requires_grad_()
    assert splits.task.divergence([dense], [dense], batch) == 0
    splits.task.divergence([ours], [dense], batch).backward()
    assert ours.grad[0, 0, 0] > 0 > ours.grad[0, 5, 0]
    comparison = compare(splits.task, splits.task.collect([ours], batch), items_of(yolo, splits), seed=0)
    assert comparison.drop == pytest.approx(20) and not comparison.settles(1)


def test_resampling_agrees_with_pycocotools_on_the_repeated_images():
    random, scenes = np.random.default_rng(0), []
    for _ in range(12):
        count = random.integers(0, 5)
        corners = random.uniform(0, 50, (count, 2))
        truth = np.column_stack([random.integers(0, 3, count), corners, corners + 20, random.random(count) < 0.2])
        found = np.repeat(truth, 2, axis=0)
        found[:, 1:5] += random.normal(0, 2, (2 * count, 4))
        found[:, 5] = random.random(2 * count)
        scenes.append((found, truth))
    draws = np.vstack([np.ones(12, int), random.multinomial(12, np.full(12, 1 / 12), 4)])
    expected = [mean_average_precision([scenes[i] for i in np.repeat(np.arange(12), counts)]) for counts in draws]
    assert 0 < expected[0] < 100
    assert resampled_precision(scenes, draws) == pytest.approx(expected)
