import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from prunery.errors import InputError
from pruning.data.formats import describe
from tests.pruning.data.networks import carrying, dense_metric, everything, network_of, prepare, prepare_whole
from tests.pruning.data.samples import colour_network, pack, picture

COLOURS = ["red", "green", "blue"]
CLEAN = {f"{colour}/{number}.png": picture(colour) for colour in COLOURS for number in range(3)}


@pytest.fixture(scope="module")
def nameless():
    return colour_network()


@pytest.fixture(scope="module")
def network(nameless):
    return carrying(nameless, labels=["red, crimson", "green", "blue"], label_ids=["n3", "n2", "n1"], mean=[0])


def renamed(change):
    return {change(name): content for name, content in CLEAN.items()}


def pixels_of(network, tmp_path, content, name="a.png", **options):
    path = pack({name: content}, tmp_path / "one.zip")
    return everything(prepare_whole(network, path, **options).train).inputs[0][0]


FORMS = {
    "folder": ("data", CLEAN),
    "zip": ("data.zip", CLEAN),
    "tar": ("data.tar", CLEAN),
    "tar.gz": ("data.tar.gz", CLEAN),
    "wrapping folders": ("data.zip", renamed(lambda name: f"My Data/v2/{name}")),
    "a lone train folder": ("data.zip", renamed(lambda name: f"train/{name}")),
    "an images folder": ("data.zip", renamed(lambda name: f"images/{name}") | {"README.txt": b"Colours"}),
    "dot slash": ("data.tar", renamed(lambda name: f"./{name}")),
    "backslashes": ("data.zip", renamed(lambda name: name.replace("/", "\\"))),
    "upper case": ("DATA.ZIP", renamed(str.upper)),
    "subfolders in classes": ("data.zip", renamed(lambda name: name.replace("/", "/2024/"))),
    "desktop clutter": (
        "data.zip",
        renamed(lambda name: f"data/{name}")
        | {f"__MACOSX/data/{name.replace('/', '/._')}": b"\0\5\26\7" for name in CLEAN}
        | {".DS_Store": b"\0", "data/red/.DS_Store": b"\0", "data/red/Thumbs.db": b"\0"}
        | {"data/.ipynb_checkpoints/0.png": picture("red")},
    ),
    "synonyms": ("data.zip", renamed(lambda name: name.replace("red", "Crimson"))),
    "ids": ("data.zip", renamed(lambda name: f"n{3 - COLOURS.index(name[:-6])}{name[-6:]}")),
    "numbers": ("data.zip", renamed(lambda name: f"{COLOURS.index(name[:-6])}{name[-6:]}")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_read_and_matched_to_the_models_classes(network, tmp_path, form):
    name, members = FORMS[form]
    splits = prepare_whole(network, pack(members, tmp_path / name))
    assert (len(splits.train), splits.task.name, dense_metric(network, splits)) == (9, "classification", 100)
    assert [warning for warning in splits.warnings if "serves as" not in warning] == []
    assert describe(tmp_path / name)["rows"] == 9


@pytest.mark.parametrize("test_folder", ["test", "heldout"])
def test_folders_name_the_splits(network, tmp_path, test_folder):
    members = renamed(lambda name: f"train/{name}") | renamed(lambda name: f"Val/{name.replace('2', '1')}")
    path = pack(members | {f"{test_folder}/blue/0.png": picture("blue")}, tmp_path / "data.zip")
    for splits in (prepare(network, path), prepare(network, path, test=path)):
        assert [len(split) for split in (splits.train, splits.validation, splits.test)] == [9, 6, 1]
        assert (splits.warnings, splits.validation_given) == ([], True)


def test_a_val_folder_given_as_test_data_is_not_searched_on(network, tmp_path):
    path = pack(renamed(lambda name: f"train/{name}") | {"val/blue/0.png": picture("navy")}, tmp_path / "data.zip")
    splits = prepare(network, path, test=path)
    assert (len(splits.train) + len(splits.validation), len(splits.test), splits.validation_given) == (9, 1, False)


def test_an_unlabelled_test_folder_does_not_cost_the_labels(network, tmp_path):
    path = pack(renamed(lambda name: f"train/{name}") | {"test/0.png": picture("red")}, tmp_path / "data.zip")
    splits = prepare(network, path)
    assert splits.task.name == "classification"
    assert "data.zip (test) has no labels and was not used." in splits.warnings


def test_a_class_may_be_called_train_or_mask(nameless, tmp_path):
    path = pack(renamed(lambda name: name.replace("red", "train").replace("green", "mask")), tmp_path / "data.zip")
    assert dense_metric(nameless, prepare_whole(nameless, path, label_map={"train": 0, "mask": 1, "blue": 2})) == 100


def test_a_flat_folder_is_scored_by_agreement(network, tmp_path):
    splits = prepare(network, pack(renamed(lambda name: name.replace("/", "")), tmp_path / "flat"))
    assert (splits.task.name, splits.train.image_inputs) == ("agreement", (0,))


class TestClassNames:
    def test_sort_order_is_announced_and_caught_when_wrong(self, nameless, tmp_path):
        members = {f"{colour}/{number}.png": picture(colour) for colour in COLOURS for number in range(9)}
        splits = prepare_whole(nameless, pack(members, tmp_path / "data.zip"))
        assert any("sorted order: 'blue', 'green', 'red'" in warning for warning in splits.warnings)
        batch = everything(splits.test)
        with pytest.raises(InputError, match=r"near chance.*numbered in another order"):
            splits.task.check_dense(splits.task.collect(nameless(*batch.inputs), batch))

    def test_some_of_the_classes_cannot_go_by_order(self, nameless, tmp_path):
        path = pack({name: content for name, content in CLEAN.items() if "green" not in name}, tmp_path / "data.zip")
        with pytest.raises(InputError, match=r"names 2 classes.*has 3"):
            prepare(nameless, path)

    def test_a_misspelt_folder_gets_the_nearest_name(self, network, tmp_path):
        path = pack(renamed(lambda name: name.replace("green", "gren")), tmp_path / "data.zip")
        with pytest.raises(InputError, match="nearest to 'gren' is 'green'"):
            prepare(network, path)
        assert dense_metric(network, prepare_whole(network, path, label_map={"gren": 1})) == 100

    def test_a_name_of_two_classes_is_refused(self, nameless, tmp_path):
        with pytest.raises(InputError, match="'red' could be class 0 or 3"):
            prepare(carrying(nameless, labels=[*COLOURS, "red"]), pack(CLEAN, tmp_path / "data.zip"))

    def test_absent_classes_are_warned_of_and_can_be_left_out_of_the_metric(self, network, tmp_path):
        path = pack({"red/0.png": picture((90, 200, 0)), "blue/0.png": picture("blue")}, tmp_path / "data.zip")
        everyone, present = prepare_whole(network, path), prepare_whole(network, path, classes="present")
        assert (dense_metric(network, everyone), dense_metric(network, present)) == (50, 100)
        assert all(any("2 of the model's 3" in line for line in each.warnings) for each in (everyone, present))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "PNG"), ("LA", "PNG"), ("RGBA", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGB", "WEBP")],
)
def test_every_colour_mode_gives_the_same_pixels(network, tmp_path, mode, kind):
    colour = (102, 102, 102) if mode.startswith("L") else (204, 102, 51)
    pixels = pixels_of(network, tmp_path, picture(colour, mode=mode, kind=kind, quality=100), f"a.{kind}")
    torch.testing.assert_close(pixels, torch.tensor(colour).view(3, 1, 1).expand(3, 8, 8) / 255, atol=0.02, rtol=0)


def test_sixteen_bits_are_scaled_not_clipped(network, tmp_path):
    pixels = pixels_of(network, tmp_path, picture(np.full((8, 8), 0x3333, np.uint16)))
    torch.testing.assert_close(pixels, torch.full((3, 8, 8), 0.2))


def test_exif_rotation_is_applied(network, tmp_path):
    upright = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = pixels_of(network, tmp_path, picture(np.rot90(upright).copy(), exif=exif))
    torch.testing.assert_close(pixels, torch.from_numpy(upright).permute(2, 0, 1) / 255)


@pytest.mark.parametrize("shape", [(31, 50), (50, 31), (20, 20)])
def test_resizing_matches_torchvision(nameless, tmp_path, shape):
    transforms = pytest.importorskip("torchvision.transforms")
    content = picture(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    steps = [transforms.Resize(10), transforms.CenterCrop(8), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
    pixels = pixels_of(carrying(nameless, crop_share=0.8), tmp_path, content, mean=0.5, std=0.25)
    torch.testing.assert_close(pixels, transforms.Compose(steps)(Image.open(io.BytesIO(content))))


def test_size_is_free_for_a_dynamic_model_and_travels_with_the_result(network, tmp_path):
    path = pack(CLEAN, tmp_path / "data.zip")
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    splits = prepare_whole(network_of(pool, torch.rand(2, 3, 8, 8), dynamic=(0, 2, 3)), path, size=[6, 10], std=0.5)
    assert everything(splits.train).inputs[0].shape == (9, 3, 6, 10)
    assert {"size": [6, 10], "std": [0.5]}.items() <= json.loads(splits.extras["preprocessing.json"]).items()
    with pytest.raises(InputError, match="6x10, but the model was exported for 8x8"):
        prepare(network, path, size=[6, 10])


def test_a_mean_in_pixel_values_is_questioned(network, tmp_path):
    with pytest.raises(InputError, match=r"Did you mean \[0.5\]"):
        prepare(network, pack(CLEAN, tmp_path / "data.zip"), mean=127.5)


def test_unreadable_images_are_named_and_counted(network, tmp_path):
    broken = {"red/cut.png": CLEAN["red/0.png"][:45], "blue/page.jpg": b"<html>"}
    splits = prepare_whole(network, pack(CLEAN | broken, tmp_path / "data.zip"))
    (warning,) = [warning for warning in splits.warnings if "could not be read" in warning]
    assert all(words in warning for words in ("2 of the 11", "red/cut.png", "blue/page.jpg"))
    assert (len(splits.train), dense_metric(network, splits)) == (9, 100)
    with pytest.raises(InputError, match="2 of the 2 images"):
        prepare(network, pack(broken, tmp_path / "broken.zip"))
