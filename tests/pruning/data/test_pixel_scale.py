"""Pixels reach a model on the scale that it was trained on, or the job asks."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import prunery
from pruning.archive.reader import read
from tests.pruning.data.networks import everything, network_of, prepare_whole, save
from tests.pruning.data.samples import pack, picture

GENERATOR = torch.Generator().manual_seed(0)
LABELS = torch.arange(80) % 4
NOISE = torch.randn(80, 3, 8, 8, generator=GENERATOR)
PIXELS = (60 + 45 * LABELS.view(-1, 1, 1, 1) + 15 * NOISE).clamp(0, 255).to(torch.uint8)
RAW = PIXELS.float()
CAFFE_MEAN = [104.0, 117.0, 123.0]
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
SCALED = {
    "0-1": RAW / 255,
    "0-255": RAW,
    "-1 to 1": RAW / 127.5 - 1,
    "ImageNet": (RAW / 255 - IMAGENET_MEAN) / IMAGENET_STD,
    "Caffe": RAW - torch.tensor(CAFFE_MEAN).view(3, 1, 1),
}
BLANK = torch.zeros(2, 3, 8, 8)


class Net(nn.Module):
    def __init__(self, prepare=lambda x: x, norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.prepare, self.conv, self.norm = prepare, nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4) if norm else nn.Identity()

    def forward(self, x):
        return self.norm(self.conv(self.prepare(x))).mean((2, 3))


@torch.no_grad()
def normed_on(x):
    model = Net(norm=True)
    for _ in range(60):
        model(x)
    return model


@torch.no_grad()
def classifying(x):
    """By the nearest of the classes' mean brightness."""
    model, centres = Net(), torch.stack([x[label == LABELS].mean() for label in range(4)])
    model.conv.weight.copy_(centres.view(4, 1, 1, 1).expand(4, 3, 3, 3) / 27)
    model.conv.bias.copy_(-centres.square() / 2)
    return model


def fed(network, path, **options):
    splits = prepare_whole(network, path, **options)
    return everything(splits.test).inputs[0]


def asked(network, path, **options):
    with pytest.raises(prunery.InputError) as caught:
        prepare_whole(network, path, **options)
    assert caught.value.code == "pixel_scale"
    return caught.value.remedy


@pytest.fixture
def arrays(tmp_path):
    return save(tmp_path / "pixels.npz", x=PIXELS)


@pytest.mark.parametrize("prepare", [lambda x: x / 255, lambda x: x / 127.5 - 1, lambda x: x - 117])
def test_a_model_that_scales_pixels_itself_gets_them_raw_whatever_its_example(prepare, arrays):
    assert_close(fed(network_of(Net(prepare), NOISE[:2].clone()), arrays), RAW)


def test_a_model_that_standardises_each_image_is_not_taken_for_one(tmp_path):
    network = network_of(Net(lambda x: x / x.square().sum((1, 2, 3), keepdim=True).sqrt()), NOISE[:2].clone())
    assert_close(fed(network, save(tmp_path / "floats.npz", x=RAW / 255)), RAW / 255)


@pytest.mark.parametrize("scale", ["0-1", "0-255", "-1 to 1"])
def test_the_example_of_a_plain_export_shows_the_scale_even_as_a_view(scale, arrays):
    assert_close(fed(network_of(Net(), SCALED[scale][:2]), arrays), SCALED[scale])


def test_image_files_are_scaled_alike_and_the_result_says_how(tmp_path):
    network = read(prunery.export(Net(), RAW[:1], tmp_path / "model.pt2"))
    files = {f"{row:02}.png": picture(image.permute(1, 2, 0).numpy()) for row, image in enumerate(PIXELS)}
    splits = prepare_whole(network, pack(files, tmp_path / "images"))
    assert_close(everything(splits.train).inputs[0], RAW)
    stated = json.loads(splits.extras["preprocessing.json"])
    assert (stated["mean"], stated["std"]) == ([0], [pytest.approx(1 / 255)])


@pytest.mark.parametrize("scale", ["0-1", "0-255", "-1 to 1", "ImageNet"])
def test_the_first_norm_overrules_a_random_example(scale, arrays):
    assert_close(fed(network_of(normed_on(SCALED[scale]), NOISE[:2].clone()), arrays), SCALED[scale])


def test_brighter_images_than_the_norm_has_seen_keep_their_scale(tmp_path):
    network, bright = network_of(normed_on(SCALED["0-1"]), NOISE[:2].clone()), PIXELS // 2 + 127
    assert_close(fed(network, save(tmp_path / "bright.npz", x=bright)), bright / 255)


@pytest.mark.parametrize("scale", ["0-1", "0-255", "-1 to 1"])
def test_the_labels_overrule_a_random_example(scale, tmp_path):
    network = network_of(classifying(SCALED[scale]), NOISE[:2].clone())
    assert_close(fed(network, save(tmp_path / "labelled.npz", x=PIXELS, y=LABELS)), SCALED[scale])


def test_without_a_clue_the_job_asks_and_takes_the_answer(arrays):
    network = network_of(Net(), BLANK)
    assert "input_range 0,255" in asked(network, arrays)
    for scale, ends in {"0-1": (0, 1), "0-255": (0, 255), "-1 to 1": (-1, 1)}.items():
        assert_close(fed(network, arrays, input_range=ends), SCALED[scale])


def test_a_mean_that_only_the_user_knows_is_asked_for(arrays):
    caffe = network_of(Net(), SCALED["Caffe"][:2].clone())
    assert "input_range 0,255 with that mean" in asked(caffe, arrays)
    assert_close(fed(caffe, arrays, input_range=(0, 255), mean=CAFFE_MEAN), SCALED["Caffe"], atol=1e-4, rtol=0)
    assert "mean and std" in asked(network_of(Net(), SCALED["ImageNet"][:8].clone()), arrays)


@pytest.mark.parametrize(("given", "wanted", "ends"), [("0-255", "0-1", (0, 1)), ("0-1", "0-255", (0, 255))])
def test_floats_that_are_255_times_off_are_asked_about(given, wanted, ends, tmp_path):
    network, floats = network_of(Net(), SCALED[wanted][:2].clone()), save(tmp_path / "off.npz", x=SCALED[given])
    assert "input_range {},{}".format(*ends) in asked(network, floats)
    assert_close(fed(network, floats, input_range=ends), SCALED[wanted])
    assert torch.equal(fed(network, save(tmp_path / "ready.npz", x=SCALED[wanted])), SCALED[wanted])


def test_floats_are_taken_as_ready_beside_a_random_example(tmp_path):
    network = network_of(Net(), torch.randn_like(RAW[:2]))
    assert torch.equal(fed(network, save(tmp_path / "floats.npz", x=RAW)), RAW)


def test_floats_up_to_255_are_scaled_before_a_mean_for_0_to_1(tmp_path):
    network, floats = network_of(Net(), BLANK), save(tmp_path / "floats.npz", x=RAW)
    assert_close(fed(network, floats, mean=0.5, std=0.5), SCALED["-1 to 1"])
    assert_close(fed(network, floats, mean=127.5, std=127.5), SCALED["-1 to 1"])


def test_flattened_pixels_are_asked_about_and_normalised_too(tmp_path):
    flat = save(tmp_path / "flat.npz", x=PIXELS.flatten(1))
    network = network_of(nn.Linear(192, 4), SCALED["0-1"].flatten(1)[:2])
    assert "input_range 0,1" in asked(network, flat)
    assert_close(fed(network, flat, input_range=(0, 1)), SCALED["0-1"].flatten(1))
    assert_close(fed(network, flat, mean=0.5, std=0.5), SCALED["-1 to 1"].flatten(1))
    assert torch.equal(fed(network_of(nn.Linear(192, 4), RAW.flatten(1)[:2]), flat), RAW.flatten(1))
