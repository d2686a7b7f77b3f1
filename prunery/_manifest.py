"""Which files in a folder a result wrote. Only those may be replaced by the next result."""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from prunery._pretrained import PRETRAINED
from prunery.libraries.folders import SETTINGS, WEIGHTS, matching

MANIFEST = ".prunery-files.json"
CHECKPOINT_FILES = ("model.pt2", "weights.safetensors", "recipe.json", "report.json")
"""Every result has these."""
EXTRA_FILES = ("preprocessing.json", "tokenizer.json")
RUNTIME_FILES = {
    "onnxruntime": ("model.onnx", "model.onnx.data"),
    "openvino": ("model.xml", "model.bin"),
    "executorch": ("model.pte",),
    "inductor": ("model.inductor.pt2",),
}
_PLACING_SECONDS = 2
"""A result's files are renamed into their folder together. One that changed later than this is the user's work."""

Entries = set[tuple[str, str]]
"""Paths below the folder, each with a SHA-256. While a result is being replaced, a path has two."""


def checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def describe(folder: Path, names: Iterable[str]) -> Entries:
    """Leaves out a name that is missing, is reached through a link, or leads out of the folder."""
    return {(name, checksum(folder / name)) for name in names if is_inside(folder, name) and (folder / name).is_file()}


def is_inside(folder: Path, name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and os.path.realpath(folder / path) == str(folder.resolve() / path)


def names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def write_manifest(folder: Path, entries: Entries) -> None:
    partial = folder / f"{MANIFEST}.{os.urandom(4).hex()}"
    partial.write_text(json.dumps([{"name": name, "sha256": sha256} for name, sha256 in sorted(entries)], indent=2))
    partial.replace(folder / MANIFEST)


def read_manifest(folder: Path) -> Entries:
    """What the result in the folder wrote. A list or a report that cannot be read vouches for nothing."""
    try:
        if not os.path.lexists(folder / MANIFEST):
            return describe(folder, _named_by_report(folder))
        listed = [(entry["name"], entry["sha256"]) for entry in json.loads((folder / MANIFEST).read_bytes())]
        return {(name, sha256) for name, sha256 in listed if is_inside(folder, name)}
    except (OSError, ValueError, LookupError, TypeError):
        return set()


def unchanged(folder: Path, entries: Entries) -> Entries:
    return entries & describe(folder, dict(entries))


def _named_by_report(folder: Path) -> list[str]:
    """For a result that has no list, as Prunery 0.1 wrote them."""
    report = json.loads((folder / "report.json").read_bytes())
    runtime, names = report["spec"]["latency"]["runtime"], [*CHECKPOINT_FILES, *_unchanged_extras(folder)]
    names += RUNTIME_FILES.get(runtime, ()) if report.get("shipped") else ()
    names += RUNTIME_FILES["onnxruntime"] if (report.get("onnx") or {}).get("written") else ()
    names += ["report.html"] if report["verified"] else []
    if report.get("pretrained"):
        inner = matching(names_in(folder / PRETRAINED), (*SETTINGS, *WEIGHTS, "modeling_pruned.py"))
        names += [f"{PRETRAINED}/{name}" for name in inner]
    placed = (folder / "report.json").stat().st_ctime + _PLACING_SECONDS
    return [name for name in names if (folder / name).exists() and (folder / name).stat().st_ctime <= placed]


def _unchanged_extras(folder: Path) -> Iterator[str]:
    """No report names these, but model.pt2 holds a copy of each."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(folder / "model.pt2") as archive:
        for member in archive.namelist():
            name = member.rpartition("/extra/")[2]
            if (
                name in EXTRA_FILES
                and (folder / name).is_file()
                and archive.read(member) == (folder / name).read_bytes()
            ):
                yield name
