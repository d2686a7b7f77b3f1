"""The files that a YOLO data.yaml points to, wherever they lie, as one zip in the usual layout."""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from prunery._progress import Display
from prunery.errors import InputError

YAML_SUFFIXES = (".yaml", ".yml")
_SPLITS = ("train", "val", "test")
_IMAGES = (".bmp", ".heic", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_DESCRIBING = ("names", "nc", "kpt_shape")
"""The rest says where files lie, or is a `download` script, which is never run."""


def pack_yolo_data(file: Path, folder: Path, display: Display) -> Path:
    """A split that repeats an earlier one, as in coco128.yaml, is left out, so that the job holds out its own."""
    config, described = _read(file)
    splits: dict[str, list[Path]] = {}
    for split in filter(config.get, _SPLITS):
        entries = config[split] if isinstance(config[split], list) else [config[split]]
        images = sorted({image for entry in entries for image in _images(_locate(file, config, split, entry))})
        if not images:
            raise InputError("data_empty", f"{split} in {file} points to no images.", "Check the path.")
        if images not in splits.values():
            splits[split] = images
    target, total = folder / f"{file.stem}.zip", sum(map(len, splits.values()))
    members = ((split, place, image) for split, images in splits.items() for place, image in enumerate(images))
    with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
        archive.writestr("data.yaml", described)
        for done, (split, place, image) in enumerate(members):
            display.show(f"Packing {file}", done / total)
            # Several folders may hold the same name.
            stem = f"{split}/{place}-{os.fsencode(image.stem).decode(errors='replace')}"
            try:
                archive.write(image, f"images/{stem}{image.suffix}")
                if (labels := _labels_of(image)).is_file():
                    archive.write(labels, f"labels/{stem}.txt")
            except (FileNotFoundError, PermissionError) as error:
                detail = f"{error.filename}, from {split} in {file}, cannot be read: {error.strerror}."
                raise InputError("file_not_readable", detail, "Correct the list, or the file.") from error
    return target


def _read(file: Path) -> tuple[dict[str, Any], str]:
    """Its values as text, and as YAML what it says about the labels, with every name still as it was typed."""
    try:
        node = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise InputError("data_unreadable", f"{file} is not valid YAML: {error}", "Correct it.") from error
    entries = node.value if isinstance(node, yaml.MappingNode) else []
    given = [(key, value) for key, value in entries if not value.tag.endswith(":null")]
    config = yaml.BaseLoader("").construct_document(yaml.MappingNode("", given))
    if not any(map(config.get, _SPLITS)):
        remedy = "Give a YOLO data.yaml, with lines such as train: images/train and val: images/val."
        raise InputError("data_format", f"{file} has no train, val or test.", remedy)
    describing = [(key, value) for key, value in given if key.value in _DESCRIBING]
    return config, yaml.serialize(yaml.MappingNode("tag:yaml.org,2002:map", describing), allow_unicode=True)


def _locate(file: Path, config: dict[str, Any], split: str, entry: Any) -> Path:
    """Ultralytics looks for a relative `path` in the working folder and in datasets/. People often mean the file's."""
    root, here = Path(str(config.get("path", ""))).expanduser(), file.absolute().parent
    roots = (
        [here / root, Path.cwd() / root, Path.cwd() / "datasets" / root, here.parent / root] if root.parts else [here]
    )
    # Roboflow writes ../train/images for a folder beside the file.
    places = [os.path.abspath(base / name) for name in (str(entry), str(entry).removeprefix("../")) for base in roots]
    if (found := next(filter(os.path.exists, places), None)) is None:
        detail = f"{split} in {file} points to {places[0]}, which is not there."
        raise InputError("file_not_found", detail, "Set path in it to the dataset's folder. Nothing is downloaded.")
    return Path(found)


def _images(place: Path) -> Iterator[Path]:
    """Those in a folder, or those that a text file lists."""
    if place.is_dir():
        paths = (Path(folder, name) for folder, _, names in os.walk(place, followlinks=True) for name in names)
    else:
        lines = (line.strip() for line in place.read_text("utf-8-sig", "surrogateescape").splitlines())
        paths = (_listed_path(line, place.parent) for line in lines)
    return (path for path in paths if path.suffix.lower() in _IMAGES and not path.name.startswith("."))


def _listed_path(line: str, folder: Path) -> Path:
    """Ultralytics counts from the list's folder only after ./, and otherwise from the working folder."""
    return Path(os.path.abspath(line if not line.startswith("./") and os.path.exists(line) else folder / line))


def _labels_of(image: Path) -> Path:
    before, found, after = image.as_posix().rpartition("/images/")
    return (Path(f"{before}/labels/{after}") if found else image).with_suffix(".txt")
