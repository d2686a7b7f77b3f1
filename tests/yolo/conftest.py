"""These tests need Ultralytics, which is AGPL. `make test-yolo` runs them in an environment of their own."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

collect_ignore = [] if find_spec("ultralytics") else ["test_yolo.py"]


@pytest.fixture(scope="session")
def ultralytics(tmp_path_factory):
    """The library, with no downloads, installs or reports, and with settings that are not the developer's."""
    settings = tmp_path_factory.mktemp("settings")
    os.environ.update(YOLO_CONFIG_DIR=str(settings), YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    import matplotlib
    import ultralytics.nn.tasks

    ultralytics.settings.update(sync=False, runs_dir=str(settings / "runs"))
    # It would fetch this font whenever it opens a dataset.
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    shutil.copy(font, ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf")
    return ultralytics


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """In the working folder: photo.jpg, and data.yaml for pictures of one square each, outlined as a polygon."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for split, count in (("train", 16), ("val", 8)):
        for kind in ("images", "labels"):
            Path(kind, split).mkdir(parents=True)
        for number in range(count):
            pixels, (x, y) = random.integers(0, 99, (64, 64, 3), np.uint8), random.integers(0, 32, 2)
            pixels[y : y + 32, x : x + 32, number % 2] = 255
            Image.fromarray(pixels).save(f"images/{split}/{number}.jpg")
            corners = np.array([x, y, x + 32, y, x + 32, y + 32, x, y + 32]) / 64
            Path(f"labels/{split}/{number}.txt").write_text(" ".join(map(str, [number % 2, *corners])))
    shutil.copy("images/val/0.jpg", "photo.jpg")
    Path("data.yaml").write_text("train: images/train\nval: images/val\nnames: [red, grün]\n", "utf-8")
