"""What the folders around an image say about it: its split, its class, and whether it is a mask."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from pruning.data.source import Role, role_of_folder

_IMAGE_FOLDER = re.compile(r"images?|imgs?|img_dir|jpegimages")
_LABEL_FOLDER = re.compile(r"masks?|labels?|annotations?|ann_dir|segmentationclass|segmentations?|trimaps|gt")
_MASK_ENDING = re.compile(r"[_.-](mask|seg|gt|label)$")


@dataclass(frozen=True)
class PathInfo:
    role: Role | None
    folders: tuple[str, ...]
    """The parent folders, without those named after a split or `images`."""
    stem: str

    @property
    def is_label(self) -> bool:
        folder = any(_LABEL_FOLDER.fullmatch(folder.lower()) for folder in self.folders)
        return folder or _MASK_ENDING.search(self.stem) is not None

    @property
    def key(self) -> tuple[Role | None, tuple[str, ...], str]:
        """The same for an image and its mask or label file."""
        folders = tuple(folder for folder in self.folders if not _LABEL_FOLDER.fullmatch(folder.lower()))
        return self.role, folders, _MASK_ENDING.sub("", self.stem)


def parse_paths(names: Iterable[str]) -> dict[str, PathInfo]:
    paths = {name: tuple(name.split("/")[:-1]) for name in names}
    inside: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for path in set(paths.values()):
        for depth, folder in enumerate(path):
            inside[path[:depth]].add(folder)

    def read(path: tuple[str, ...]) -> tuple[Role | None, tuple[str, ...]]:
        role = None
        for depth, folder in enumerate(path):
            if role_of_folder(folder) is None:
                continue
            # A lone `train` beside `bus` and `car` is a class.
            siblings = inside[path[:depth]]
            if len(siblings) == 1 or inside[path[: depth + 1]] or sum(bool(role_of_folder(s)) for s in siblings) > 1:
                role, path = role_of_folder(folder), path[:depth] + path[depth + 1 :]
                break
        return role, tuple(folder for folder in path if not _IMAGE_FOLDER.fullmatch(folder.lower()))

    meanings = {path: read(path) for path in set(paths.values())}
    return {name: PathInfo(*meanings[path], PurePosixPath(name).stem.lower()) for name, path in paths.items()}


def class_folders(places: dict[str, PathInfo]) -> dict[str, str]:
    """Each image's class: its folder at the first level where paths differ. An image in no folder has none."""
    paths = {place.folders for place in places.values() if place.folders}
    depth = 0
    while paths and all(len(path) > depth + 1 for path in paths) and len({path[depth] for path in paths}) == 1:
        depth += 1
    return {name: place.folders[depth] for name, place in places.items() if place.folders}
