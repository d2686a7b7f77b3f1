"""The zip around a model: what kind of file it is, and its members within limits."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from prunery.errors import InputError
from pruning.archive.refusals import damaged, not_exported, quote, too_large, unsupported
from pruning.zips import has_more_members

MAX_MEMBERS = 100_000
MAX_TEXT_BYTES = 256 << 20
# torch stores members uncompressed, so only a file that was zipped again expands at all.
MAX_EXPANSION = 20
EXPANSION_ALLOWANCE = 256 << 20
CHUNK = 16 << 20
_SMALLER = "Export a part of the model, or one without loops that unroll."

BARE_WEIGHTS = "weights without the model's structure"


class Container:
    """Members by their path below the archive's one top folder."""

    def __init__(self, file: IO[bytes], file_size: int) -> None:
        if has_more_members(file, MAX_MEMBERS):
            raise too_large(f"it has more than {MAX_MEMBERS:,} members", _SMALLER)
        archive = zipfile.ZipFile(file)
        entries = archive.infolist()
        self.byte_limit = MAX_EXPANSION * file_size + EXPANSION_ALLOWANCE
        expanded = sum(entry.file_size for entry in entries)
        if expanded > self.byte_limit:
            cause = f"its {file_size:,} bytes would expand to {expanded:,}, and the limit is {self.byte_limit:,}"
            raise too_large(cause, "Give it as torch.export.save wrote it, without compressing it again.")
        self._archive = archive
        self._members = {entry.filename.split("/", 1)[-1]: entry for entry in entries if not entry.is_dir()}

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def names_under(self, folder: str) -> list[str]:
        return [name.removeprefix(folder) for name in self._members if name.startswith(folder)]

    def size_of(self, name: str) -> int:
        return self._entry(name).file_size

    def read_bytes(self, name: str) -> bytes:
        entry = self._entry(name)
        if entry.file_size > MAX_TEXT_BYTES:
            cause = f"{quote(name)} has {entry.file_size:,} bytes, and the limit is {MAX_TEXT_BYTES:,}"
            raise too_large(cause, _SMALLER)
        with self._archive.open(entry) as member:
            return member.read(entry.file_size)

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read_bytes(name))
        except ValueError as error:
            raise damaged(f"{quote(name)} is not valid JSON") from error

    def read_storage(self, name: str) -> Tensor:
        """A member's bytes, read in chunks so that a large tensor is in memory once."""
        entry = self._entry(name)
        storage = torch.empty(entry.file_size, dtype=torch.uint8)
        target = storage.numpy().data
        with self._archive.open(entry) as member:
            for start in range(0, entry.file_size, CHUNK):
                target[start : start + CHUNK] = member.read(CHUNK)
        return storage

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if name not in self._members:
            raise damaged(f"its member {quote(name)} is missing")
        entry = self._members[name]
        # The other methods inflate without a bound on each step.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise damaged(f"{quote(name)} is compressed in an unusual way")
        return entry


@contextmanager
def open_container(path: Path) -> Iterator[Container]:
    """Open a `.pt2` archive. Any other file is refused, by name where we can tell what it is."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError("model_unreadable", f"Cannot open {path}: {error.strerror}.", "Check the path.") from error
    with file:
        head = file.read(64)
        if not head.startswith(b"PK"):
            raise _refuse_by_first_bytes(head)
        try:
            container = Container(file, path.stat().st_size)
        except zipfile.BadZipFile as error:
            raise damaged("the archive is truncated, or its index is corrupt") from error
        _require_export(container)
        yield container


def _refuse_by_first_bytes(head: bytes) -> InputError:
    if not head:
        return damaged("it is empty")
    if head[8:10] == b'{"':
        return not_exported(f"a bare state dict in safetensors form: {BARE_WEIGHTS}")
    if head[:1] == b"\x80":
        return not_exported("a pickle, which Prunery never loads because loading one can run any code")
    if head.startswith(b"version https://git-lfs"):
        return InputError("model_damaged", "The model file is a Git LFS pointer, not the model.", "Run git lfs pull.")
    if head[:1] == b"\x08" and head[2:3] == b"\x12":
        return not_exported("an ONNX model, which Prunery writes but does not read")
    return not_exported("not a .pt2 archive from torch.export.save")


def _require_export(container: Container) -> None:
    if "data.pkl" in container:
        if "constants.pkl" in container:
            raise not_exported("a TorchScript archive from torch.jit.save")
        # Looking for bytes is not unpickling: every pickled nn.Module has this attribute.
        pickled = container.read_bytes("data.pkl")
        if b"ultralytics.nn." in pickled:
            detail = "The model file is an Ultralytics checkpoint: a pickle, which only your own machine may open."
            raise InputError("model_not_exported", detail, "Run: prunery run yolo:FILE.pt --data data.yaml ...")
        if b"_forward_hooks" in pickled:
            raise not_exported("a pickle from torch.save, which Prunery never loads because that can run any code")
        raise not_exported(f"a bare state dict from torch.save: {BARE_WEIGHTS}")
    if "serialized_exported_program.json" in container or "data/weights/model.pt" in container:
        raise unsupported(
            "The model was saved by an old version of torch, which pickled the weights.",
            "Export it again with torch 2.11 or later.",
        )
    if "archive_format" not in container:
        raise not_exported("a zip file, but not a .pt2 archive from torch.export.save")
    if not container.names_under("models/") and container.names_under("data/aotinductor/"):
        raise not_exported("compiled by AOTInductor and no longer holds a graph")
    if "byteorder" in container and container.read_bytes("byteorder") != b"little":
        raise unsupported("The model was saved on a big-endian machine.", "Export it on a little-endian one.")
