"""Pascal VOC: an XML file of boxes for each image, and the splits in ImageSets/Main."""

import math
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.images.boxes import Boxes
from pruning.data.images.folders import PathInfo
from pruning.data.source import Role, role_of_folder
from pruning.data.text.lines import read_text

_SMALL_FILE = 16 * 2**20
_SPLIT_LIST = re.compile(r"(.*/|)imagesets/main/(train|val|test|trainval)\.txt", re.IGNORECASE)
_REMEDY = "Give each object a name, and a bndbox with xmin, ymin, xmax and ymax."


def is_voc(files: Files, name: str) -> bool:
    return "<annotation" in read_text(files, name, _SMALL_FILE).replace("<annotations", "")


def voc_boxes(files: Files, label_files: list[str]) -> tuple[dict[str, Boxes], list[str]]:
    """By label file, and the class names. A `difficult` object is not scored, like COCO's crowds."""
    parsed = {name: _parse(files, name) for name in label_files}
    names = sorted({kind for objects, _ in parsed.values() for kind, _ in objects})
    codes = {name: code for code, name in enumerate(names)}
    return {
        name: Boxes(np.array([[codes[kind], *box] for kind, box in objects]).reshape(-1, 6), span)
        for name, (objects, span) in parsed.items()
    }, names


def with_voc_splits(files: Files, images: dict[str, PathInfo]) -> dict[str, PathInfo]:
    roles: dict[tuple[str, str], Role] = {}
    # trainval.txt comes last, and adds the images that train.txt and val.txt do not list.
    for found in sorted(filter(None, map(_SPLIT_LIST.fullmatch, files.names)), key=lambda found: len(found[2])):
        for stem in read_text(files, found[0], _SMALL_FILE).lower().split():
            roles.setdefault((found[1], stem), role_of_folder(found[2]) or "train")
    roots = {root for root, _ in roles}

    def role_of(name: str, place: PathInfo) -> Role | None:
        return next((roles.get((root, place.stem)) for root in roots if name.startswith(root)), place.role)

    return {name: replace(place, role=role_of(name, place)) for name, place in images.items()}


def _parse(files: Files, name: str) -> tuple[list[tuple[str, list[float]]], tuple[float, float] | None]:
    text, title = read_text(files, name, _SMALL_FILE).strip(), files.title_of(name)
    try:
        # Entities are the one way in which a small XML file can expand.
        if "<!ENTITY" in text:
            raise ValueError("it defines entities")
        root, objects = ElementTree.fromstring(text), []
        for each in root.findall("object"):
            box = [float(each.findtext(f"bndbox/{side}", "")) for side in ("xmin", "ymin", "xmax", "ymax")]
            if not (kind := each.findtext("name", "").strip()) or not all(map(math.isfinite, box)):
                raise ValueError("an object has no name or no box")
            objects.append((kind, [*box, each.findtext("difficult", "").strip() == "1"]))
        width, height = (float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError("label_form", f"{title} is not a valid VOC file: {str(error)[:200]}.", _REMEDY) from error
    return objects, (width, height) if width >= 1 and height >= 1 else None
