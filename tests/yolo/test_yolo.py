"""Ultralytics checkpoints, in and out."""

import json
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn
from torch.testing import assert_close

import prunery
from pruning.archive.reader import read
from pruning.archive.samples import sample_inputs
from pruning.checkpoint import write_checkpoint
from pruning.cutter import open_cutter
from pruning.data_options import DataOptions
from pruning.libraries import from_ultralytics
from pruning.options import CutOptions
from pruning.runtimes.base import Source
from pruning.runtimes.onnx_runtime import OnnxRuntime
from pruning.tasks.prepared_data import open_splits, prepare_splits

NAMES = {0: "red", 1: "grün"}
ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/yolo.md").read_text()

pytestmark = pytest.mark.usefixtures("dataset")


def small(head, *arguments, **settings):
    """The YAML of a model with few layers."""
    layers = [[-1, 1, "Conv", [32, 3, 2]], [-1, 1, "Conv", [32, 3, 2]], [-1, 1, "Conv", [32, 3, 2]]]
    layers.append([-1, 1, "C2f", [32, True]])
    config = {"nc": len(NAMES), "backbone": layers, "head": [[[3], 1, head, ["nc", *arguments]]], **settings}
    Path("small.yaml").write_text(yaml.safe_dump(config))
    return "small.yaml"


def save_dense(ultralytics, config, task="detect"):
    """best.pt, as a training run leaves it. With its first statistics, a model gives the same for every image."""
    torch.manual_seed(0)
    kind = {"detect": "DetectionModel", "segment": "SegmentationModel", "pose": "PoseModel"}[task]
    model = getattr(ultralytics.nn.tasks, kind)(config, nc=len(NAMES), verbose=False)
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1.0
    model.train()(torch.rand(16, 3, 64, 64))
    ultralytics.utils.torch_utils.initialize_weights(model)
    model.names = NAMES
    torch.save({"model": model.half().requires_grad_(False), "train_args": {"imgsz": 64, "task": task}}, "best.pt")


def size_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


def use_as_documented(ultralytics):
    """Checks the result in pruned/, and returns the parameter count that it has both before and after training."""
    images, model = torch.rand(2, 3, 64, 64), ultralytics.YOLO("pruned/model.pt").model
    model.model[-1].export, count = True, size_of(model)
    assert_close(model(images), prunery.load("pruned")(images), rtol=0.03, atol=0.03)
    assert b"prunery" not in zipfile.ZipFile("pruned/model.pt").read("model/data.pkl")
    assert Path("pruned/model.pt").stat().st_size < Path("best.pt").stat().st_size

    recipe = "".join(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL))
    exec(re.sub(r'data="data.yaml"', r"\g<0>, plots=False", recipe), made := {})
    assert made["found"][0].names == NAMES and made["scores"].names == NAMES
    trained = ultralytics.YOLO(made["model"].trainer.last).model
    assert not torch.equal(trained.model[0].bn.running_mean, model.model[0].bn.running_mean)
    assert size_of(trained) == count
    with pytest.raises(KeyError, match="would rebuild it dense"):
        ultralytics.YOLO("pruned/model.pt").train(data="data.yaml", epochs=1, plots=False)
    return count


@pytest.mark.parametrize("config", ["yolov8n.yaml", "yolo11n.yaml"])
def test_a_model_without_its_branches_predicts_validates_and_trains(ultralytics, config):
    save_dense(ultralytics, config)
    assert from_ultralytics.export("best.pt", "dense.pt2", None) == {"box_format": "yolov8"}
    dense = read(Path("dense.pt2"))
    inputs = sample_inputs(dense.signature, 1)
    cutter = open_cutter(dense, inputs, CutOptions(criterion="l2"))
    cutter.rank_by_weights()
    branches = [branch.name for branch in cutter.analysis.branches]
    cut = cutter.cut(cutter.widths.uniform(0.3).with_choices("drop", dict.fromkeys(branches[1:], 0)))
    write_checkpoint(cut, dense, Path("pruned"))
    OnnxRuntime().build(Source(cut.network, inputs, is_draft=True), Path("pruned"))
    from_ultralytics.write_back("best.pt", "pruned")

    assert len(branches) > 3 and not dense.signature.fixed_batch
    assert use_as_documented(ultralytics) == cut.network.count_parameters() < 0.6 * dense.count_parameters()


def test_the_command_in_the_docs_on_a_segment_model_with_two_heads(ultralytics, monkeypatch):
    monkeypatch.setenv("PRUNERY_ENGINE", "tests.service.brief_engine")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    save_dense(ultralytics, small("Segment", 8, 16, end2end=True), "segment")
    command = re.search(r"^prunery run .*", GUIDE, re.MULTILINE)[0]
    command = command.replace(
        "--speedup 1.5 --minutes 30", "--macs 0.6 --trials 1 --no-fine-tune --precision int8 --home home"
    )
    program = [sys.executable, "-c", "from service.cli import main; main()"]
    ran = subprocess.run([*program, *shlex.split(command)[1:]], capture_output=True, text=True)

    assert ran.returncode == 0 and "one-to-one head is left out" in ran.stderr, ran.stderr
    report = json.loads(Path("pruned/report.json").read_text())
    assert report["metric_name"] == "detection agreement" and 0 < report["pruned"]["metric"] < 100
    assert use_as_documented(ultralytics) == report["pruned"]["params"] < report["dense"]["params"]


def test_keypoints_count_as_much_as_boxes(ultralytics):
    save_dense(ultralytics, small("Pose", [3, 2], kpt_shape=[3, 2]), "pose")
    options = DataOptions(**from_ultralytics.export("best.pt", "dense.pt2", [32, 64]))
    dense = read(Path("dense.pt2"))
    prepare_splits(dense, Path("images"), None, None, options, 0, Path("prepared"))
    splits = open_splits(Path("prepared"))
    task, batch = splits.task, splits.train.batch(torch.arange(8).numpy())
    (raw,) = dense(*batch.inputs)
    moved = torch.cat([raw[:, :-6], raw[:, -6:] + 1000], 1)

    assert task.metric(task.collect([moved], batch), task.collect([raw], batch)) == pytest.approx(75)
    assert json.loads(dense.extras["ultralytics.json"])["kpt_shape"] == "[3, 2]"


def save_classifier(ultralytics, *later):
    from ultralytics.data.augment import classify_transforms

    layers = {"backbone": [[-1, 1, "Conv", [8, 3, 2]]], "head": [[-1, 1, "Classify", ["nc"]]]}
    model = ultralytics.nn.tasks.ClassificationModel({"nc": 2, **layers}, verbose=False)
    model.transforms = classify_transforms(64, mean=(0.5, 0.4, 0.3), std=(0.2, 0.25, 0.5))
    model.transforms.transforms += later
    torch.save({"model": model, "train_args": {"imgsz": 64, "task": "classify"}}, "best.pt")


def test_a_classifier_is_fed_by_the_transforms_in_its_checkpoint_or_stopped(ultralytics):
    from torchvision.transforms import RandomVerticalFlip

    save_classifier(ultralytics)
    from_ultralytics.export("best.pt", "dense.pt2", None)
    carried = json.loads(read(Path("dense.pt2")).extras["preprocessing.json"])
    assert (carried["mean"], carried["std"], carried["size"]) == ([0.5, 0.4, 0.3], [0.2, 0.25, 0.5], [64, 64])

    save_classifier(ultralytics, RandomVerticalFlip(1.0))
    with pytest.raises(prunery.InputError, match="They differ in the pixels"):
        from_ultralytics.export("best.pt", "dense.pt2", None)


def test_mistakes_are_named(ultralytics):
    save_dense(ultralytics, small("Detect"))
    with pytest.raises(prunery.InputError, match="stride is 8"):
        from_ultralytics.export("best.pt", "dense.pt2", 50)
    with pytest.raises(prunery.InputError, match="Ultralytics cannot open"):
        from_ultralytics.export(str(Path("photo.jpg").rename("photo.pt")), "dense.pt2", None)
    with pytest.raises(prunery.InputError, match="prunery run yolo:"):
        read(Path("best.pt"))
    with pytest.raises(prunery.InputError, match="Pass its checkpoint"):
        prunery.prune(ultralytics.YOLO("best.pt"), "data.yaml", home="home")
