"""An image's boxes, and COCO's JSON."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.images.folders import PathInfo
from pruning.data.source import Role, listed, role_of_file
from pruning.data.text.lines import read_text

_COCO_FILE = 2**30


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
    supercategory: Any = None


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
    # Roboflow lists the parent of the classes as a category, which has no boxes.
    used = {annotation.category_id for annotation in coco.annotations}
    parents = {str(each.supercategory) for each in coco.categories if each.id != 0}
    categories = [each for each in coco.categories if each.id != 0 or 0 in used or each.name not in parents]
    places = {category.id: place for place, category in enumerate(categories)}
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
    return CocoFile(boxes, [each.name for each in categories], [each.id for each in categories], missing)
