"""A folder, an archive or a single file, seen as named members.

Archives are uploads: their members are capped in number and expanded size, and no member's name becomes a path.
"""

import bz2
import errno
import gzip
import lzma
import os
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from prunery.errors import InputError
from pruning.data_options import DataOptions
from pruning.zips import has_more_members

MAX_MEMBERS = 1_500_000
"""All of ImageNet fits. Each member takes about a kilobyte of memory."""
MAX_EXPANSION = 200
ALWAYS_ALLOWED_BYTES = 2**30
_BLOCK = 2**20
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini"}
_COMPRESSED: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_CORRUPTION_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError)


class Files:
    """Members by their path inside the data, without a wrapping folder, hidden files or the likes of __MACOSX."""

    def __init__(self, title: str, openers: dict[str, Callable[[], IO[bytes]]], scratch: Path, single: bool) -> None:
        self.title = title
        self.single = single
        """Whether the user gave one plain file."""
        self.options = DataOptions()
        self.class_names: set[str] = set()
        self.for_detector = False
        self.returns_images = False
        """The options, the model's class names in lower case and its kind settle what the content leaves open."""
        self.warn: Callable[[str], None] = lambda warning: None
        self._scratch, self._copies = scratch, dict[str, Path]()
        kept = {_clean(name): opener for name, opener in openers.items() if single or not _is_clutter(name)}
        levels = zip(*{tuple(name.split("/")[:-1]) for name in kept}, strict=False)
        wrapper = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
        self._openers = {"/".join(name.split("/")[len(wrapper) :]): opener for name, opener in kept.items()}
        self.names = sorted(self._openers)

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [name for name in self.names if name.lower().endswith(suffixes)]

    def title_of(self, name: str) -> str:
        return self.title if self.single else f"{self.title}/{name}"

    def open(self, name: str) -> IO[bytes]:
        return self._openers[name]()

    def read(self, name: str, limit: int) -> bytes:
        with self.open(name) as stream:
            content = stream.read(limit + 1)
        if len(content) > limit:
            detail = f"{self.title_of(name)} is larger than {limit // 2**20} MB, the limit for a file of its kind."
            raise InputError("data_too_large", detail, "Leave it out, or split it into smaller files.")
        return content

    def on_disk(self, name: str) -> Path:
        """A real file with the member's content, for formats that are not read from start to end."""
        if name not in self._copies:
            with self.open(name) as stream:
                if isinstance(stream, zipfile.ZipExtFile):
                    self._copies[name] = self._scratch / f"copy{len(self._copies)}"
                    with self._copies[name].open("wb") as copy:
                        shutil.copyfileobj(stream, copy, _BLOCK)
                else:
                    self._copies[name] = Path(stream.name)
        return self._copies[name]


def open_files(path: Path, stack: ExitStack, title: str | None = None) -> Files:
    """The members stay readable until `stack` closes. The kind of archive is detected from its content."""
    title = title or path.name
    if not path.exists():
        raise InputError("data_missing", f"There is no file or folder {path}.", "Check the path.")
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="prunery-data-")))
    if path.is_dir():
        return Files(title, _folder_members(path), scratch, single=False)
    if not path.stat().st_size:
        raise InputError("data_empty", f"{title} is empty.", "Save or upload the file again.")
    allowed = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size)
    with rejecting_corrupt(title):
        name = title
        for magic, opener in _COMPRESSED.items():
            if _head(path).startswith(magic):
                with opener(path, "rb") as stream:
                    path, name = _expand(stream, scratch / "expanded", allowed, title), PurePosixPath(title).stem
                break
        if _head(path).startswith((b"PK\x03\x04", b"PK\x05\x06")) or name.lower().endswith((".zip", ".npz")):
            if has_more_members(file := stack.enter_context(path.open("rb")), MAX_MEMBERS):
                raise _too_many(title)
            archive = stack.enter_context(zipfile.ZipFile(file))
            members = _zip_members(archive, allowed, title)
            if "xl/workbook.xml" not in members:
                return Files(title, members, scratch, single=False)
        elif _head(path)[257:262] == b"ustar" or name.lower().endswith(".tar"):
            return Files(title, _tar_members(path, scratch, allowed, title), scratch, single=False)
    return Files(title, {name: partial(_open, path)}, scratch, single=True)


@contextmanager
def rejecting_corrupt(title: str, *also: type[Exception]) -> Iterator[None]:
    """Turn library errors about corrupt content into an InputError. Disk errors pass through unchanged."""
    kinds: tuple[type[Exception], ...] = (*_CORRUPTION_ERRORS, NotImplementedError, UnicodeError, *also)
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        detail = f"{title} is damaged or cut short: {str(error)[:200] or type(error).__name__}."
        raise InputError("data_unreadable", detail, "Save or upload the file again.") from error


def check_disk_space(folder: Path, size: int, title: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        detail = f"{title} takes {size / 1e9:.1f} GB once decoded, but the worker has {free / 1e9:.1f} GB free."
        raise InputError("data_too_large", detail, "Give fewer samples: a few thousand are enough.")


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(512)


def _clean(name: str) -> str:
    # Names reach JSON and databases, which refuse the surrogates that stand for undecodable bytes.
    text = name.encode(errors="replace").decode().replace("\\", "/")
    return "/".join(part for part in text.split("/") if part not in ("", ".", ".."))


def _is_clutter(name: str) -> bool:
    return any(not part or part.startswith(".") or part.lower() in _CLUTTER for part in _clean(name).split("/"))


def _folder_members(folder: Path) -> dict[str, Callable[[], IO[bytes]]]:
    members: dict[str, Callable[[], IO[bytes]]] = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        folders[:] = [name for name in folders if not here.resolve().is_relative_to((here / name).resolve())]
        for path in filter(Path.is_file, (here / name for name in names)):
            members[path.relative_to(folder).as_posix()] = partial(_open, path)
        _check_caps(len(members), 0, 0, folder.name)
    return members


def _zip_members(archive: zipfile.ZipFile, allowed: int, title: str) -> dict[str, Callable[[], IO[bytes]]]:
    entries = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
    _check_caps(len(entries), sum(entry.file_size for entry in entries), allowed, title)
    if any(entry.flag_bits & 1 for entry in entries):
        raise InputError("data_unreadable", f"{title} is encrypted.", "Pack it again without a password.")
    # Only for these two methods does zipfile limit how much one read decompresses.
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        detail = f"{title} uses a compression method other than deflate."
        raise InputError("data_unreadable", detail, "Pack it again as a standard zip, or as a tar.")
    return {entry.filename: partial(archive.open, entry) for entry in entries}


def _tar_members(path: Path, scratch: Path, allowed: int, title: str) -> dict[str, Callable[[], IO[bytes]]]:
    if path.stat().st_size > MAX_MEMBERS * tarfile.BLOCKSIZE and _tar_headers(path) > MAX_MEMBERS:
        raise _too_many(title)
    members: dict[str, Callable[[], IO[bytes]]] = {}
    size = 0
    with rejecting_corrupt(title, ValueError, OverflowError, MemoryError), tarfile.open(path, "r:") as archive:
        for count, entry in enumerate(archive, 1):
            size += max(entry.size, 0)
            _check_caps(count, size, allowed, title)
            if entry.isreg() and (stream := archive.extractfile(entry)):
                members[entry.name] = partial(_open, _expand(stream, scratch / str(count), allowed, title))
    return members


def _tar_headers(path: Path) -> int:
    """Those of files. A tar has no index, and `tarfile` takes minutes to walk through millions of them."""
    layout = {"names": ["kind", "magic"], "formats": ["S1", "S5"], "offsets": [156, 257], "itemsize": tarfile.BLOCKSIZE}
    header, count = np.dtype(layout), 0  # type: ignore[call-overload]
    with path.open("rb") as file:
        while len(blocks := np.fromfile(file, header, _BLOCK // tarfile.BLOCKSIZE)):
            count += int(((blocks["magic"] == b"ustar") & (blocks["kind"] == tarfile.REGTYPE)).sum())
    return count


def _expand(stream: IO[bytes], target: Path, allowed: int, title: str) -> Path:
    with target.open("wb") as copy:
        while block := stream.read(_BLOCK):
            copy.write(block)
            _check_caps(1, copy.tell(), allowed, title)
    return target


def _check_caps(members: int, size: int, allowed: int, title: str) -> None:
    if members > MAX_MEMBERS:
        raise _too_many(title)
    if size > allowed:
        detail = f"{title} expands to more than {allowed / 1e9:.1f} GB, over {MAX_EXPANSION} times its own size."
        raise InputError("data_too_large", detail, "If that is really its content, save it without compression.")


def _too_many(title: str) -> InputError:
    detail = f"{title} holds more than {MAX_MEMBERS:,} files."
    return InputError("data_too_large", detail, "Give fewer samples: a few thousand are enough.")
