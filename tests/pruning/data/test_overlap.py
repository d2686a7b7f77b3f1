"""Test rows are found in the training data however each file holds them."""

import numpy as np
import pytest
import torch
from torch import nn

from pruning.data.overlap import found_in
from pruning.data_options import DataOptions
from pruning.tasks.prepared_data import prepare_splits, stored_rows
from tests.pruning.data.networks import save
from tests.pruning.data.samples import colour_network, pack, picture, text_network

IMAGES = np.random.default_rng(0).integers(0, 256, (44, 8, 8, 3), np.uint8)


def seen(network, train, test, **options):
    folder = train.parent / "prepared"
    prepare_splits(network, train, None, test, DataOptions(**options), 0, folder)
    *others, tested = stored_rows(folder).values()
    return found_in(tested, others, folder).tolist()


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize(
    "saved",
    [
        lambda folder, x: save(folder / "test.npz", x=x),
        lambda folder, x: save(folder / "test.npz", x=x.transpose(0, 3, 1, 2)),
        lambda folder, x: pack({f"{n}.png": picture(image) for n, image in enumerate(x)}, folder / "test.zip"),
    ],
    ids=["arrays", "channels first", "png"],
)
def test_images_are_found_in_another_format(tmp_path, saved):
    train, test = save(tmp_path / "train.npz", x=IMAGES[:40]), saved(tmp_path, IMAGES[[3, 41, 39, 42]])

    assert seen(colour_network(), train, test, mean=[0] * 3, std=[1] * 3) == [True, False, True, False]


def test_texts_are_found_whatever_their_labels_and_their_neighbours(tmp_path):
    train = written(tmp_path / "train.csv", "text,label\n" + "".join(f"text {'x' * n},{n % 2}\n" for n in range(1, 41)))
    test = written(tmp_path / "test.csv", "text,label\ntext xx,1\ntext xy,0\ntext,1\ntext xxxxx,1\n")

    assert seen(text_network(), train, test) == [True, False, False, True]


@pytest.mark.parametrize("block", [32, 128])
def test_running_text_is_found_though_its_blocks_start_elsewhere(tmp_path, block):
    text = "".join(np.random.default_rng(0).choice(list("abcdefgh "), 60 * block))
    known, new = text[: 50 * block + 3], text[51 * block :]
    train = written(tmp_path / "train.txt", known)
    test = written(tmp_path / "test.txt", new[: 3 * block] + known[block // 2 :][: 4 * block + 5])
    network = text_network(nn.Embedding.from_pretrained(torch.eye(256)), inputs=1)

    assert seen(network, train, test, max_length=block) == [False] * 3 + [True] * 5
