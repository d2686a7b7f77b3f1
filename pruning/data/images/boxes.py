"""Detection labels: YOLO text files and COCO JSON."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated

import numpy as np
import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.images.folders import PathInfo
from pruning.data.source import Role, listed, role_of_file
from pruning.data.text.lines import read_text

_SMALL_FILE = 16 * 2**20
_COCO_FILE = 2**30
_YOLO_LINE = "Write one object a line: class, centre x, centre y, width, height, the last four as shares of the image."


@dataclass(frozen=True)
class Boxes:
    rows: np.ndarray
    """Class, left, top, right, bottom, crowd."""
    span: tuple[float, float] | None
    """The image's width and height in the rows' units; None for its own pixels."""


@dataclass(frozen=True)
class CocoFile:
    boxes: dict[str, Boxes]
    """By image."""
    names: list[str]
    numbers: list[int]
    missing: list[str]


def yolo_names(files: Files) -> list[str] | None:
    for name in files.with_suffix(".yaml", ".yml"):
        try:
            content = yaml.safe_load(read_text(files, name, 2**20))
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise InputError("data_unreadable", f"{files.title_of(name)} is not valid YAML.", "Correct it.") from error
        names = content.get("names") if isinstance(content, dict) else None
        if isinstance(names, dict):
            names = [names.get(number, names.get(str(number))) for number in range(len(names))]
        if names is not None:
            if not isinstance(names, list) or not all(isinstance(each, str | int) for each in names):
                detail = f"The names in {files.title_of(name)} are not one name for each class from 0."
                raise InputError("label_names", detail, "Write them as names: [cat, dog].")
            return list(map(str, names))
    for name in files.with_suffix("classes.txt", ".names"):
        return [line.strip() for line in read_text(files, name, _SMALL_FILE).strip().splitlines()]
    return None


def yolo_boxes(files: Files, name: str, names: list[str] | None) -> Boxes:
    """A polygon, as segmentation tools write it, counts as the box around it."""
    rows = []
    for number, line in enumerate(read_text(files, name, _SMALL_FILE).splitlines(), 1):
        if not line.strip():
            continue
        where = f"Line {number} of {files.title_of(name)}"
        try:
            kind, *values = map(float, line.split())
        except ValueError:
            kind, values = 0, []
        if len(values) < 4 or len(values) % 2 or not all(map(math.isfinite, values)) or not kind.is_integer():
            raise InputError("label_form", f"{where} is not a YOLO label: {line[:80]!r}.", _YOLO_LINE)
        if min(values) < -0.5 or max(values) > 1.5:
            raise InputError("label_form", f"{where} seems to be in pixels: {line[:80]!r}.", _YOLO_LINE)
        if not 0 <= kind < (len(names) if names is not None else 2**24):
            detail = f"{where} has the class {kind:g}, which the list of class names does not have."
            raise InputError("label_range", detail, "Correct the line, or complete classes.txt or data.yaml.")
        if len(values) == 4:
            x, y, width, height = values
            values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        rows.append([kind, min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]), 0])
    return Boxes(np.array(rows, np.float64).reshape(-1, 6), (1, 1))


class _Entry(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _Image(_Entry):
    id: str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(_Entry):
    image_id: str
    category_id: int
    bbox: tuple[float, float, Annotated[float, Field(ge=0)], Annotated[float, Field(ge=0)]]
    iscrowd: bool = False


class _Category(_Entry):
    id: int = Field(ge=0, lt=2**31)
    name: str


class _Coco(_Entry):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def coco_files(files: Files, images: dict[str, PathInfo]) -> dict[Role | None, CocoFile]:
    by_name: dict[str, list[str]] = defaultdict(list)
    for image in images:
        by_name[PurePosixPath(image).name.lower()].append(image)
    found: dict[Role | None, CocoFile] = {}
    # COCO itself ships keypoints and captions beside the instances.
    for name in sorted(files.with_suffix(".json"), key=lambda name: "instances" not in name):
        role = role_of_file(name)
        if role not in found and (coco := _parse_coco(files, name)):
            placed = _place_coco(coco, files.title_of(name), role, by_name, images)
            found |= {role: placed} if placed.boxes else {}
            if not placed.boxes and len(files.with_suffix(".json")) == 1:
                detail = f"None of the images that {files.title_of(name)} lists is there: {listed(placed.missing, 3)}."
                raise InputError("data_missing", detail, "Put the images in the same folder or archive.")
    return found


def _parse_coco(files: Files, name: str) -> _Coco | None:
    text = read_text(files, name, _COCO_FILE)
    if '"annotations"' not in text or '"bbox"' not in text:
        return None
    try:
        return _Coco.model_validate(json.loads(text))
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    except (ValueError, RecursionError) as error:
        cause = str(error)[:200]
    detail = f"{files.title_of(name)} is not a valid COCO file: {cause}."
    raise InputError("label_form", detail, "It needs images, categories, and annotations with a bbox each.")


def _place_coco(
    coco: _Coco, title: str, role: Role | None, by_name: dict[str, list[str]], images: dict[str, PathInfo]
) -> CocoFile:
    places = {category.id: place for place, category in enumerate(coco.categories)}
    rows: dict[str, list[list[float]]] = defaultdict(list)
    for annotation in coco.annotations:
        if annotation.category_id not in places:
            detail = f"{title} has an annotation of category {annotation.category_id}, which it does not list."
            raise InputError("label_range", detail, "Add it to the categories.")
        x, y, width, height = annotation.bbox
        rows[annotation.image_id].append(
            [places[annotation.category_id], x, y, x + width, y + height, annotation.iscrowd]
        )
    boxes, missing = {}, []
    for image in coco.images:
        path = PurePosixPath(image.file_name.replace("\\", "/").lower())
        candidates = by_name.get(path.name, [])
        if len(candidates) > 1:
            candidates = [name for name in candidates if f"/{name.lower()}".endswith(f"/{path}")] or candidates
            candidates = [name for name in candidates if images[name].role == role] or candidates
        if len(candidates) > 1:
            detail = f"{title} lists {image.file_name[:200]!r}, which could be any of {listed(candidates)}."
            raise InputError("label_form", detail, "Give the image's folder in its file_name.")
        if candidates:
            span = (image.width, image.height) if image.width and image.height else None
            boxes[candidates[0]] = Boxes(np.array(rows[image.id], np.float64).reshape(-1, 6), span)
        else:
            missing.append(image.file_name)
    return CocoFile(boxes, [each.name for each in coco.categories], [each.id for each in coco.categories], missing)
