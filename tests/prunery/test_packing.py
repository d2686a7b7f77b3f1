import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from prunery import InputError
from prunery._packing import pack
from prunery._progress import Display
from pruning.archive.reader import read

X, Y = torch.randn(10, 4), torch.arange(10)


def packed(tmp_path, data, model="timm:resnet18", example=None):
    (tmp_path / "scratch").mkdir()
    return pack(model, {"dataset": data, "test": None}, example, tmp_path / "scratch", Display())


@pytest.mark.parametrize(
    "data",
    [
        TensorDataset(X, Y),
        DataLoader(TensorDataset(X, Y), batch_size=3),
        [(x.numpy(), int(y)) for x, y in zip(X, Y, strict=True)],
        [{"image": x, "label": int(y), "file": "a.png"} for x, y in zip(X, Y, strict=True)],
        ((X[start : start + 5], Y[start : start + 5]) for start in (0, 5)),
    ],
)
def test_labelled_samples_in_any_form_give_the_same_arrays(data, tmp_path):
    with np.load(packed(tmp_path, data)["dataset"]) as arrays:
        assert sorted(arrays) == ["x", "y"]
        np.testing.assert_array_equal(arrays["x"], X)
        np.testing.assert_array_equal(arrays["y"], Y)


def test_a_module_decides_whether_the_last_part_is_an_input(tmp_path):
    files = packed(tmp_path, TensorDataset(X, X + 1), nn.Bilinear(4, 4, 2))
    assert sorted(np.load(files["dataset"])) == ["x0", "x1"]
    assert list(read(files["model"]).signature.inputs) == ["input1", "input2"]


def test_token_sequences_are_padded_and_their_length_is_dynamic(tmp_path):
    class Bag(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return (super().forward(input_ids) * attention_mask[..., None]).sum(1)

    rows = [{"attention_mask": [1] * n, "input_ids": [5] * n, "labels": [5] * n, "index": n} for n in (1, 4, 3)]
    files = packed(tmp_path, rows, Bag(9, 2))
    arrays = np.load(files["dataset"])
    assert sorted(arrays) == ["attention_mask", "input_ids", "y"]
    assert arrays["attention_mask"].sum(1).tolist() == [1, 4, 3] and arrays["y"][2].tolist() == [5, 5, 5, -100]
    tokens = torch.ones(3, 7).long()
    assert read(files["model"])(tokens, tokens)[0].shape == (3, 2)


def test_a_folder_is_zipped_through_links_but_not_in_circles(tmp_path):
    (tmp_path / "pets" / "cat").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    for file in ("pets/cat/1.png", "pets/.env", "elsewhere/2.png"):
        (tmp_path / file).write_text(file)
    (tmp_path / "pets" / "dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "pets" / "cat" / "up").symlink_to(tmp_path / "pets")
    archive = packed(tmp_path, tmp_path / "pets")["dataset"]
    assert (archive.name, zipfile.ZipFile(archive).namelist()) == ("pets.zip", ["cat/1.png", "dog/2.png"])


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        ([(Image.new("RGB", (2, 2)), 0)], "hf:a/b", "Image where a tensor belongs"),
        ([torch.ones(3, 2, 2), torch.ones(3, 4, 4)], "hf:a/b", "differ in shape"),
        ((X, Y), "hf:a/b", "TensorDataset"),
        ([], "hf:a/b", "no samples"),
        ("nowhere.npz", "hf:a/b", "no file or folder nowhere.npz"),
        (__file__, "nowhere.pt2", "no model file nowhere.pt2"),
        (__file__, nn.Linear(1, 1), "example="),
    ],
)
def test_refusals(data, model, message, tmp_path):
    with pytest.raises(InputError, match=message):
        packed(tmp_path, data, model)
