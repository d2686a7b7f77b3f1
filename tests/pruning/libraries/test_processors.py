"""Image files must reach a model as they would through its own processor."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import prunery
from pruning.archive.reader import read
from pruning.data.preprocessing import PREPROCESSING_FILE
from pruning.libraries.parity import compare, image_probes
from tests.pruning.data.networks import everything, prepare
from tests.pruning.data.samples import pack, picture

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
from_timm = pytest.importorskip("pruning.libraries.from_timm")
from_transformers = pytest.importorskip("pruning.libraries.from_transformers")

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)).resize((500, 375), 3)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("model"), nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return read(prunery.export(model, torch.randn(2, 3, 8, 9), folder / "model.pt2", dynamic={"input": [2, 3]}))


def by(processor):
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


@pytest.fixture
def mismatch(network):
    def check(preprocessing, transform):
        probes = list(image_probes(lambda image: {"input": transform(image)[None]}, lambda _: {}))
        return compare(network.with_extras({PREPROCESSING_FILE: preprocessing.as_text()}), probes)

    return check


@pytest.fixture(scope="module")
def gap(network, tmp_path_factory):
    """The mean difference from the expected pixels, as a share of their spread."""
    members = {f"{split}/0/a.png": picture(np.asarray(PHOTO)) for split in ("train", "val", "test")}

    def measure(preprocessing, expected):
        data = pack(members, tmp_path_factory.mktemp("data") / "a.zip")
        ours = everything(prepare(network.with_extras({PREPROCESSING_FILE: preprocessing.as_text()}), data).test)
        assert ours.inputs[0][0].shape == expected.shape
        return float((ours.inputs[0][0] - expected).abs().mean() / expected.std())

    return measure


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("MobileViT", "EfficientNet", "DeiT", "Levit", "PoolFormer", "ConvNext", "CLIP")),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True, "resample": 0}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ViT", {"size": {"height": 96, "width": 160}, "do_rescale": False}),
        ("Detr", {"size": {"shortest_edge": 150, "longest_edge": 300}}),
    ],
)
def test_a_transformers_processor_is_followed(gap, mismatch, name, settings):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    preprocessing = from_transformers.preprocessing_for(processor, 3)
    assert not mismatch(preprocessing, by(processor))
    assert gap(preprocessing, processor(PHOTO, return_tensors="pt")["pixel_values"][0]) < 0.03


@pytest.mark.parametrize(("mode", "share"), [("center", 0.95), ("center", 1.15), ("squash", 0.875), ("squash", 1.15)])
def test_a_timm_config_is_followed(gap, mismatch, mode, share):
    config = timm.data.resolve_data_config({"crop_mode": mode, "crop_pct": share})
    preprocessing = from_timm.preprocessing_for(config)
    assert not mismatch(preprocessing, timm.data.create_transform(**config))
    assert gap(preprocessing, timm.data.create_transform(**config)(PHOTO)) < 0.001


def test_sides_that_are_rounded_to_a_stride_are_the_same_picture(mismatch):
    size = {"shortest_edge": 400, "longest_edge": 800}
    processor = transformers.Mask2FormerImageProcessor(size=size, size_divisor=16)
    assert not mismatch(from_transformers.preprocessing_for(processor, 3), by(processor))


def test_what_cannot_be_followed_is_found(mismatch):
    padding = transformers.ViTImageProcessor(do_pad=True, pad_size={"height": 320, "width": 320})
    assert mismatch(from_transformers.preprocessing_for(padding, 3), by(padding)).stage == "pixels"
    border = timm.data.resolve_data_config({"crop_mode": "border", "crop_pct": 0.8})
    found = mismatch(from_timm.preprocessing_for(border), timm.data.create_transform(**border))
    assert "of the range from black to white" in found.detail
