"""Folders of images: unlabelled, in class folders, with masks, with boxes, or labelled by a table."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.images.boxes import Boxes, coco_files
from pruning.data.images.folders import PathInfo, class_folders, parse_paths
from pruning.data.images.pairs import paired_images
from pruning.data.images.source import ImageSource, Label
from pruning.data.images.tables import listed_in_tables
from pruning.data.images.transforms import SUFFIXES
from pruning.data.images.voc import is_voc, voc_boxes, with_voc_splits
from pruning.data.images.yolo import with_listed_splits, yolo_boxes, yolo_config, yolo_names
from pruning.data.registry import reader
from pruning.data.source import Role, SourcesBySplit, listed

_OTHER_DATA = (".npy", ".npz", ".safetensors", ".csv", ".tsv", ".jsonl", ".parquet")
_LABEL_NAME = re.compile(r"annot|label|ground.?truth", re.IGNORECASE)
_LABEL_CONTENT = re.compile(rb'"(shapes|annotations|regions)"|<(box|polygon|bndbox)\b|\.(jpe?g|png)[ \t,;]+[0-9]')
_FILES_INSPECTED = 20
"""Of the files that no reader took, to see whether they hold labels."""


@reader("images", rank=10)
def read_images(files: Files, stack: ExitStack) -> SourcesBySplit:
    pictures, others = files.with_suffix(*SUFFIXES), files.with_suffix(*_OTHER_DATA)
    if len(pictures) <= len(others):
        return {}
    places = parse_paths([*pictures, *files.with_suffix(".txt", ".xml")])
    images = {name: places[name] for name in pictures}
    texts, xmls = ({name: places[name] for name in files.with_suffix(suffix)} for suffix in (".txt", ".xml"))
    sources = _with_coco(files, images) or _with_yolo(files, images, texts)
    # VOC and ImageNet label the same images in several ways. A detector gets the boxes.
    sources = sources or (_with_voc(files, images, xmls) if files.for_detector else {})
    sources = sources or (paired_images(files, images) if files.returns_images else {})
    sources = sources or _with_masks(files, images) or _with_classes(files, images)
    labelled = any(source.kind != "values" or len(source.names or ()) > 1 for source in sources.values())
    if files.options.ignores_labels or (labelled and not files.options.label_column):
        return {**sources}
    if found := _with_voc(files, images, xmls) or listed_in_tables(files, images):
        return {**found}
    for source in sources.values():
        if not source.labels and (unread := _label_files(files)):
            source.unread = f"{listed(unread, 3)} in {files.title} may hold labels, in a form that is not read."
        elif not source.labels and (unread := [*others, *xmls]):
            source.notes.append(f"{listed(unread, 3)} in {files.title} went unread, so the images have no labels.")
    return {**sources}


def _label_files(files: Files) -> list[str]:
    def holds_labels(name: str) -> bool:
        with files.open(name) as stream:
            named = _LABEL_NAME.search(name) and not name.lower().endswith(".txt")
            return bool(named or _LABEL_CONTENT.search(stream.read(2**16)))

    return list(
        filter(holds_labels, files.with_suffix(*_OTHER_DATA, ".xml", ".json", ".mat", ".txt")[:_FILES_INSPECTED])
    )


def _with_voc(files: Files, images: dict[str, PathInfo], xmls: dict[str, PathInfo]) -> dict[Role | None, ImageSource]:
    photos = {name: place for name, place in images.items() if not place.is_label}
    label_files = _match_labels(photos, xmls)
    if files.options.ignores_labels or not label_files or not is_voc(files, next(iter(label_files.values()))):
        return {}
    (boxes, names), sources = voc_boxes(files, list(label_files.values())), {}
    for role, members in _by_role(with_voc_splits(files, photos)).items():
        if labels := {name: boxes[label_files[name]] for name in members if name in label_files}:
            sources[role] = ImageSource(files, _title(files, role), members, "boxes", names=names)
            _keep_labelled(sources[role], labels, "have no XML file")
    return sources


def _with_coco(files: Files, images: dict[str, PathInfo]) -> dict[Role | None, ImageSource]:
    sources: dict[Role | None, ImageSource] = {}
    cocos = coco_files(files, images)
    for file_role, coco in cocos.items():
        for role, names in _by_role({name: images[name] for name in coco.boxes}).items():
            role = file_role or role
            source = sources.setdefault(role, ImageSource(files, _title(files, role), [], "boxes", {}))
            source.images += names
            source.labels |= {name: coco.boxes[name] for name in names}
            source.names, source.numbers = coco.names, coco.numbers
            if coco.missing:
                source.notes.append(f"{len(coco.missing):,} annotated images are missing: {listed(coco.missing)}.")
    return sources


def _with_yolo(files: Files, images: dict[str, PathInfo], texts: dict[str, PathInfo]) -> dict[Role | None, ImageSource]:
    label_files = _match_labels(images, texts)
    if not label_files:
        return {}
    config = yolo_config(files)
    names, sources = yolo_names(files, config), {}
    boxes = yolo_boxes(files, list(label_files.values()), names, config)
    for role, members in _by_role(with_listed_splits(files, config, images)).items():
        source = sources[role] = ImageSource(files, _title(files, role), members)
        bare = [name for name in members if name not in label_files]
        if len(bare) < len(members):
            source.kind, source.names, source.numbers = "boxes", names, list(range(len(names or ())))
            source.labels = {name: boxes[label_files[name]] for name in members if name in label_files}
            source.labels |= dict.fromkeys(bare, Boxes(np.empty((0, 6)), None))
            if bare:
                note = (
                    f"{len(bare):,} images in {source.title} have no label file and count as empty: {listed(bare, 3)}."
                )
                source.notes.append(note)
    return sources


def _with_masks(files: Files, images: dict[str, PathInfo]) -> dict[Role | None, ImageSource]:
    photos = {name: place for name, place in images.items() if not place.is_label}
    masks = {name: place for name, place in images.items() if place.is_label}
    label_files = _match_labels(photos, masks)
    if not label_files:
        if 2 * len(masks) >= len(photos) > 0 and not any(place.folders for place in photos.values()):
            detail = f"No mask in {files.title} is named like an image: {listed(masks, 2)} against {listed(photos, 2)}."
            raise InputError("label_form", detail, "Name each mask like its image: images/a.jpg and masks/a.png.")
        return {}
    sources = {}
    for role, members in _by_role(photos).items():
        sources[role] = ImageSource(files, _title(files, role), members, "masks")
        _keep_labelled(
            sources[role], {name: label_files[name] for name in members if name in label_files}, "have no mask"
        )
    return sources


def _with_classes(files: Files, images: dict[str, PathInfo]) -> dict[Role | None, ImageSource]:
    sources = {}
    for role, members in _by_role(images).items():
        source = sources[role] = ImageSource(files, _title(files, role), members)
        classes = class_folders({name: images[name] for name in members})
        if 0 < len(classes) < len(members) / 2:
            detail = f"Only {len(classes):,} of the {len(members):,} images in {source.title} are in class folders."
            raise InputError("label_form", detail, "Put every image in its class's folder, or none in any.")
        source.names = sorted(set(classes.values())) or None
        codes = {name: code for code, name in enumerate(source.names or ())}
        _keep_labelled(source, {name: codes[folder] for name, folder in classes.items()}, "are in no class folder")
    return sources


def _keep_labelled(source: ImageSource, labels: Mapping[str, Label], lack: str) -> None:
    if labels:
        if bare := [name for name in source.images if name not in labels]:
            source.notes.append(f"{len(bare):,} images in {source.title} {lack} and were left out: {listed(bare, 3)}.")
        source.images, source.labels = list(labels), {**labels}


def _match_labels(images: dict[str, PathInfo], labels: dict[str, PathInfo]) -> dict[str, str]:
    """The label file of each image that has one."""
    by_key = {place.key: name for name, place in labels.items()}
    found = {name: by_key.get(place.key) or by_key.get((None, *place.key[1:])) for name, place in images.items()}
    return {name: partner for name, partner in found.items() if partner}


def _by_role(images: dict[str, PathInfo]) -> dict[Role | None, list[str]]:
    groups: dict[Role | None, list[str]] = defaultdict(list)
    for name, place in images.items():
        groups[place.role].append(name)
    return groups


def _title(files: Files, role: Role | None) -> str:
    return f"{files.title} ({role})" if role else files.title
