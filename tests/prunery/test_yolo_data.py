"""What `yolo:` and a data.yaml do without Ultralytics. tests/yolo has the rest."""

import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from prunery import InputError
from prunery._progress import open_display
from prunery.libraries import yolo
from prunery.libraries.yolo_data import pack_yolo_data


@pytest.fixture
def pack(tmp_path, monkeypatch):
    """Packs set/data.yaml from another working folder, and returns the members."""
    monkeypatch.chdir(tmp_path)
    for name in ("a/images/1.jpg", "a/labels/1.txt", "b/images/1.jpg", "b/images/.hidden.jpg", "b/images/notes.txt"):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(name)
    Path("set/list.txt").write_text("./b/images/1.jpg\r\n\r\n")

    def packed(text):
        Path("set/data.yaml").write_text(text)
        with open_display(False) as display:
            archive = zipfile.ZipFile(pack_yolo_data(Path("set/data.yaml"), tmp_path, display))
        return {name: archive.read(name).decode() for name in archive.namelist()}

    return packed


@pytest.mark.parametrize(
    "splits",
    [
        "train: a/images\nval: b/images\ntest:",
        "train: ../a/images\nval: ../b/images",
        "path: set\ntrain: [a/images]\nval: list.txt\ntest: a/images",
    ],
)
def test_the_splits_are_found_however_their_paths_are_written(pack, splits):
    assert pack(f"{splits}\nnames: [no, 010]\ndownload: touch ran") == {
        "data.yaml": "names: [no, 010]\n",
        "images/train/0-1.jpg": "a/images/1.jpg",
        "labels/train/0-1.txt": "a/labels/1.txt",
        "images/val/0-1.jpg": "b/images/1.jpg",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: c/images", "c/images, which is not there"),
        ("train: a/labels", "points to no images"),
        ("goal: {speedup: 2}", "has no train, val or test"),
        ("train: [", "not valid YAML"),
    ],
)
def test_a_faulty_file_is_explained(pack, text, message):
    with pytest.raises(InputError, match=message):
        pack(text)


def test_a_missing_checkpoint_is_not_fetched():
    with pytest.raises(InputError, match=r"There is no .* file yolov8n"):
        yolo.checkpoint_of("yolo:yolov8n.pt")


@pytest.mark.skipif(find_spec("ultralytics") is not None, reason="Ultralytics is installed")
def test_without_ultralytics_the_remedy_is_to_install_it(tmp_path):
    with pytest.raises(InputError, match="pip install ultralytics"):
        yolo.export(tmp_path / "best.pt", tmp_path / "dense.pt2")
