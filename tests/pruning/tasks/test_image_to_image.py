import io

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from torch import nn

from prunery.errors import InputError
from tests.pruning.data.networks import carrying, dense_metric, everything, items_of, network_of, prepare_whole, save
from tests.pruning.data.samples import pack, picture

RANDOM = np.random.default_rng(0)
SMALL = RANDOM.integers(20, 230, (4, 8, 8, 3), np.uint8)
ENLARGED = SMALL.repeat(2, 1).repeat(2, 2)
LARGE = (ENLARGED + RANDOM.integers(-3, 4, ENLARGED.shape) * np.arange(1, 5)[:, None, None, None]).astype(np.uint8)


def psnr(ours, targets):
    return np.mean(10 * np.log10(255**2 / np.square(ours.astype(float) - targets).mean((1, 2, 3))))


@pytest.fixture(scope="module")
def enlarger():
    return network_of(nn.Upsample(scale_factor=2), torch.rand(2, 3, 8, 8))


def pairs(inputs="LR/{}.png", targets="HR/{}.png", large=LARGE):
    files = ((inputs, SMALL), (targets, large))
    return {name.format(n): picture(pixels) for name, images in files for n, pixels in enumerate(images)}


def parquet():
    columns = {name: [{"bytes": picture(each)} for each in images] for name, images in (("hr", LARGE), ("lr", SMALL))}
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO())
    return {"train.parquet": buffer.getvalue()}


LAYOUTS = {
    "folders": pairs(),
    "div2k": pairs("DIV2K_train_LR_bicubic/X2/000{}x2.png", "DIV2K_train_HR/000{}.png"),
    "scenes": pairs("train/scene{}/blur/1.png", "train/scene{}/sharp/1.png"),
    "endings": pairs("img_{}_noisy.png", "img_{}_gt.png"),
    "parquet": parquet(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_psnr(enlarger, tmp_path, layout):
    splits = prepare_whole(enlarger, pack(LAYOUTS[layout], tmp_path / "a.zip"))
    assert (splits.task.name, len(splits.test)) == ("image-to-image", 4)
    assert dense_metric(enlarger, splits) == pytest.approx(psnr(ENLARGED, LARGE), abs=1e-3)
    splits.task.check_dense(items_of(enlarger, splits))


def test_an_output_that_is_normalised_like_the_input_is_scaled_back(enlarger, tmp_path):
    network = carrying(enlarger, mean=[0.4, 0.5, 0.6], std=[0.2, 0.3, 0.25], bgr=True)
    splits = prepare_whole(network, pack(pairs(), tmp_path / "a.zip"))
    assert dense_metric(network, splits) == pytest.approx(psnr(ENLARGED, LARGE), abs=1e-3)


def test_a_model_of_any_size_takes_the_images_whole_or_a_patch_unscaled(tmp_path):
    network = network_of(nn.Upsample(scale_factor=2), torch.rand(2, 3, 20, 24), dynamic=(0, 2, 3))
    whole = prepare_whole(network, path := pack(pairs(), tmp_path / "a.zip"))
    assert dense_metric(network, whole) == pytest.approx(psnr(ENLARGED, LARGE), abs=1e-3)
    patches = everything(prepare_whole(network, path, size=4).test)
    np.testing.assert_allclose(255 * patches.inputs[0].movedim(1, 3), SMALL[:, 2:6, 2:6], atol=1e-3)
    np.testing.assert_allclose(255 * patches.target, LARGE[:, 4:12, 4:12], atol=1e-3)


def test_arrays_of_bytes_are_pictures_and_floats_are_on_request(enlarger, tmp_path):
    as_bytes = prepare_whole(enlarger, save(tmp_path / "a.npz", x=SMALL, y=LARGE))
    path = save(tmp_path / "b.npz", x=SMALL, y=LARGE.transpose(0, 3, 1, 2) / 255)
    for splits in as_bytes, prepare_whole(enlarger, path, task="image-to-image"):
        assert dense_metric(enlarger, splits) == pytest.approx(psnr(ENLARGED, LARGE), abs=1e-3)
    assert prepare_whole(enlarger, path).task.name == "regression"


@pytest.mark.parametrize(
    ("members", "words"),
    [
        (pairs("A/{}.png", "B/{}.png"), "folders named input and target"),
        (pairs(large=SMALL), "returns 16x16 pixels where the targets have 8x8"),
        (pairs(large=LARGE[:, :12]), "is 8x8, but its target is 12x16"),
        (pairs(large=LARGE[::-1]), "pairs are mixed up"),
        (pairs("LR/X2/{}.png") | pairs("LR/X4/{}.png"), "could each belong to the same pair"),
    ],
)
def test_a_fault_is_named(enlarger, tmp_path, members, words):
    with pytest.raises(InputError, match=words):
        splits = prepare_whole(enlarger, pack(members, tmp_path / "a.zip"))
        splits.task.check_dense(items_of(enlarger, splits))
