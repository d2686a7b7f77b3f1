"""YOLO's label files, class names and data.yaml."""

import math
from dataclasses import dataclass, field, replace
from posixpath import dirname, join, normpath
from typing import Any

import numpy as np

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.images.boxes import Boxes
from pruning.data.images.folders import PathInfo
from pruning.data.source import Role, role_of_folder
from pruning.data.text.lines import read_text
from pruning.data.text.mappings import parse_mapping

_SMALL_FILE = 16 * 2**20
_LINE = "Write one object a line: class, centre x, centre y, width, height, the last four as shares of the image."
Line = tuple[str, list[float]]
"""Where an object is written, for messages, and its class and values."""


@dataclass(frozen=True)
class YoloConfig:
    file: str = ""
    content: dict[str, Any] = field(default_factory=dict)


def yolo_config(files: Files) -> YoloConfig:
    """The YAML file that names the classes, else one that names the splits."""
    found = []
    for name in sorted(files.with_suffix(".yaml", ".yml"), key=lambda name: not name.endswith("data.yaml")):
        try:
            content = parse_mapping(read_text(files, name, 2**20))
        except ValueError as error:
            raise InputError("data_unreadable", f"{files.title_of(name)} {error}", "Correct it.") from error
        if isinstance(content, dict) and content.get("names") is not None:
            return YoloConfig(name, content)
        if isinstance(content, dict) and content.get("train"):
            found.append(YoloConfig(name, content))
    return found[0] if found else YoloConfig()


def yolo_names(files: Files, config: YoloConfig) -> list[str] | None:
    if isinstance(names := config.content.get("names"), dict):
        names = [names.get(str(number)) for number in range(len(names))]
    if names is not None:
        if not isinstance(names, list) or not all(isinstance(each, str | int) for each in names):
            detail = f"The names in {files.title_of(config.file)} are not one name for each class from 0."
            raise InputError("label_names", detail, "Write them as names: [cat, dog].")
        return list(map(str, names))
    for name in files.with_suffix("classes.txt", ".names"):
        return [line.strip() for line in read_text(files, name, _SMALL_FILE).strip().splitlines()]
    return None


def with_listed_splits(files: Files, config: YoloConfig, images: dict[str, PathInfo]) -> dict[str, PathInfo]:
    """The images, in the splits that `train:`, `val:` and `test:` put them in. An image is in one split only."""
    targets = {*images, *files.with_suffix(".txt")}
    for folder in {dirname(name) for name in images}:
        targets |= {folder.rsplit("/", cut)[0] for cut in range(folder.count("/") + 1)}
    roles: dict[str, Role] = {}
    for key, entries in config.content.items():
        if not (role := role_of_folder(str(key))):
            continue
        for entry in filter(lambda entry: isinstance(entry, str), entries if isinstance(entries, list) else [entries]):
            base = join(dirname(config.file), str(config.content.get("path") or ""))
            found = _locate(entry, [base, dirname(config.file)], targets)
            if found is None:
                files.warn(f"{files.title_of(config.file)} has {key}: {entry[:200]}, which is not in the data.")
            elif found.lower().endswith(".txt"):
                lines = read_text(files, found, _SMALL_FILE).splitlines()
                for path in filter(None, (_locate(line, [dirname(found)], targets) for line in lines if line.strip())):
                    roles.setdefault(path, role)
            elif roles.setdefault(found, role) != role:
                files.warn(f"{files.title_of(config.file)} lists {found} twice, and it serves as {roles[found]} data.")
    followed = set(roles.values())

    def role_of(name: str) -> Role | None:
        path = name
        while path and path not in roles:
            path = dirname(path)
        return roles.get(path) or (None if images[name].role in followed else images[name].role)

    return {name: replace(place, role=role_of(name)) for name, place in images.items()}


def _locate(path: str, bases: list[str], targets: set[str]) -> str | None:
    """A path from another machine, or one with Roboflow's `../`, is found by its longest ending that exists."""
    parts = normpath(path.strip().replace("\\", "/")).split("/")
    # A last part such as `images` alone would match the folder of every split.
    endings = ["/".join(parts[start:]) for start in range(max(0, len(parts) - 20), len(parts))]
    endings = [ending for ending in endings if ending != "images" or parts[-2:-1] in ([], [".."]) or path[:1] in "/\\"]
    paths = (normpath(join(base, ending)) for ending in endings for base in (*bases, ""))
    return next(filter(targets.__contains__, paths), None)


def yolo_boxes(files: Files, label_files: list[str], names: list[str] | None, config: YoloConfig) -> dict[str, Boxes]:
    """By label file. A polygon counts as the box around it, and keypoints after a box are left out."""
    lines = {name: _read_lines(files, name, names) for name in label_files}
    pose = "kpt_shape" in config.content or _are_poses([values[1:] for own in lines.values() for _, values in own])
    if pose and "kpt_shape" not in config.content:
        files.warn(f"The labels of {files.title} were read as boxes with keypoints, not as polygons.")
    return {
        name: Boxes(np.array([_box(*line, pose) for line in own]).reshape(-1, 6), (1, 1)) for name, own in lines.items()
    }


def _read_lines(files: Files, name: str, names: list[str] | None) -> list[Line]:
    lines = []
    for number, line in enumerate(read_text(files, name, _SMALL_FILE).splitlines(), 1):
        if not line.strip():
            continue
        where = f"Line {number} of {files.title_of(name)}"
        try:
            values = list(map(float, line.split()))
        except ValueError:
            values = []
        if len(values) < 5 or not all(map(math.isfinite, values)) or not values[0].is_integer():
            raise InputError("label_form", f"{where} is not a YOLO label: {line[:80]!r}.", _LINE)
        if not 0 <= values[0] < (len(names) if names is not None else 2**24):
            detail = f"{where} has the class {values[0]:g}, which the list of class names does not have."
            raise InputError("label_range", detail, "Correct the line, or complete classes.txt or data.yaml.")
        lines.append((where, values))
    return lines


def _box(where: str, line: list[float], pose: bool) -> list[float]:
    kind, *values = line[:5] if pose else line
    if len(values) % 2:
        remedy = f"{_LINE} For keypoints, give kpt_shape in data.yaml."
        raise InputError("label_form", f"{where} is not a YOLO label: it has {len(line)} values.", remedy)
    if min(values) < -0.5 or max(values) > 1.5:
        raise InputError("label_form", f"{where} seems to be in pixels: {values[:4]}.", _LINE)
    if len(values) == 4:
        x, y, width, height = values
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return [kind, min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]), 0]


def _are_poses(objects: list[list[float]]) -> bool:
    """Whether every object is a box and as many keypoints, each with a visibility or inside the box."""
    if len({len(values) for values in objects}) != 1 or len(objects[0]) < 6:
        return False
    centres, sizes, rest = np.split(np.array(objects), [2, 4], axis=1)
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():
        return True
    if rest.shape[1] % 2:
        return False
    points, reach = rest.reshape(len(rest), -1, 2), 0.6 * sizes
    inside = (np.abs(points - centres[:, None]) <= reach[:, None]).all(2) | (points == 0).all(2)
    in_image = (np.abs(centres - 0.5) + sizes / 2 <= 0.52).all(1)
    # A small polygon lies within its own first two corners read as a box, but then so does the second corner.
    apart = (np.abs(sizes - centres) > reach).any(1)
    return bool((inside.all(1) & in_image).mean() >= 0.9 and apart.any())
