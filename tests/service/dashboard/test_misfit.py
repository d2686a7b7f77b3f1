"""The form's check of data against a model, held against the engine that reads the data."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import prunery
from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.data.formats import describe
from pruning.data_options import DataOptions
from pruning.options import CutOptions
from pruning.tasks.prepared_data import prepare_splits
from search.steps.offline import inspect_model
from service.dashboard.misfit import misfit

ROWS = 40


def arrays(*row, dtype=np.float32):
    def save(folder):
        x = np.random.default_rng(0).uniform(0, 255, (ROWS, *row)).astype(dtype)
        np.savez(folder / "data.npz", x=x, y=np.arange(ROWS) % 2)
        return folder / "data.npz"

    return save


def table(features):
    def save(folder):
        header = [*(f"f{n}" for n in range(features)), "label"]
        rows = [header, *([*(row + n / 8 for n in range(features)), row % 2] for row in range(ROWS))]
        (folder / "data.csv").write_text("".join(f"{','.join(map(str, row))}\n" for row in rows))
        return folder / "data.csv"

    return save


def images(folder):
    (folder / "images").mkdir()
    for index in range(ROWS):
        Image.new("RGB", (12, 12), (index, 0, 0)).save(folder / "images" / f"{index}.png")
    return folder / "images"


def text(folder):
    (folder / "data.txt").write_text("A line of words.\n" * ROWS)
    return folder / "data.txt"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    prunery.export(nn.Linear(6, 2), (torch.randn(2, 6),), folder / "features")
    convolution = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())
    prunery.export(convolution, (torch.randn(2, 3, 8, 8),), folder / "pictures")
    return {path.name: (read(path), inspect_model(path, CutOptions())) for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("model", "save", "fits"),
    [
        ("features", arrays(6), True),
        ("features", arrays(7), False),
        ("features", table(6), True),
        ("features", table(3), False),
        ("features", images, False),
        ("features", text, False),
        ("pictures", arrays(8, 8, 3), True),
        ("pictures", arrays(16, 16, 3, dtype=np.uint8), True),
        ("pictures", arrays(3, 16, 16), False),
        ("pictures", images, True),
        ("pictures", table(6), False),
    ],
)
def test_the_form_objects_where_the_engine_would(model, save, fits, models, tmp_path):
    (network, summary), path = models[model], save(tmp_path)
    objection = misfit(summary, path.name, describe(path))
    try:
        prepare_splits(network, path, None, None, DataOptions(resize="stretch"), 0, tmp_path / "splits")
        refusal = None
    except InputError as error:
        refusal = error.detail
    assert (objection is None, refusal is None) == (fits, fits), (objection, refusal)
