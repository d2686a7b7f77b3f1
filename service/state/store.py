"""Objects named by their SHA-256, in a folder or on S3. An object appears whole or not at all."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from prunery.errors import InputError, PruneryError, ServerError
from service.disk_space import disk_full, is_disk_full
from service.settings import Settings
from service.state.privacy import keep_private, private_folder
from service.state.tables import new_id

# With two parts in flight, this bounds the memory of an upload to S3.
PART_BYTES = 16 * 2**20
_DEFAULT_REGIONS = (None, "us-east-1", "aws-global")
_NO_OBJECT = "0" * 64
_CODEC, _PACKED = "zstd", ".zst"
_WEIGHTS = (".pt2", ".safetensors", ".onnx", ".data", ".zip")
_LEAST_PACKED_BYTES, _SAMPLE_BYTES, _WORTH_PACKING = 32 * 2**20, 2**20, 0.85
"""A packed object costs a second for each few hundred megabytes, and cannot be a hard link."""


class StoreError(ServerError):
    """The store or the scratch disk cannot be used just now."""


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except PruneryError:
        raise
    except Exception as error:  # Each fsspec backend raises its own client's errors.
        if is_disk_full(error):
            raise StoreError(*disk_full().args) from error
        raise StoreError(
            "storage_unavailable",
            f"The file store failed: {type(error).__name__}: {error}",
            "Try again. If it goes on, check PRUNERY_STORAGE_URL and that the store is running.",
        ) from error


class Store:
    def __init__(self, settings: Settings) -> None:
        url = settings.storage_url or str(settings.home / "store")
        options = {"use_listings_cache": False, "skip_instance_cache": True} | settings.storage_options
        if "://" in url and not url.startswith(("s3://", "file://")):
            remedy = "Give s3://bucket/prefix or a folder."
            raise InputError("bad_setting", "PRUNERY_STORAGE_URL names a kind of store that is not supported.", remedy)
        try:
            self._fs, self._root = fsspec.url_to_fs(url, **options)
        except ImportError as error:
            remedy = "Install it with: pip install 'prunery[s3]'"
            raise InputError("missing_extra", "An S3 store needs the s3 extra.", remedy) from error
        self._is_local = isinstance(self._fs, LocalFileSystem)
        self.folder = Path(self._root) if self._is_local else None

    def create(self) -> None:
        """Make the folder or the bucket, unless it is there."""
        with store_errors():
            if self.folder:
                self.folder.mkdir(parents=True, exist_ok=True)
                # The folder itself may be the operator's, with other things in it.
                for objects in self.folder.glob("[0-9a-f][0-9a-f]"):
                    keep_private(objects)
                return
            bucket = self._root.split("/")[0]
            try:
                self._fs.call_s3("head_bucket", Bucket=bucket)
            except PermissionError:
                # Credentials that are limited to a prefix may not ask about the bucket. Wrong ones fail this too.
                self._fs.rm_file(self._key(_NO_OBJECT))
            except FileNotFoundError:
                self._create_bucket(bucket)

    def put(self, source: Path, sha256: str) -> None:
        """`source` must not be changed afterwards: in a folder store, the object may be a hard link to it."""
        key = self._key(sha256)
        with store_errors(), _packed(source) as (file, suffix):
            if self._is_local:
                _publish(file, Path(key + suffix))
            elif not self._fs.isfile(key + suffix):
                self._fs.put_file(str(file), key + suffix, chunksize=PART_BYTES, max_concurrency=2)

    def get(self, sha256: str, target: Path) -> None:
        """In a folder store, `target` may be a hard link to the object."""
        with store_errors():
            target.parent.mkdir(parents=True, exist_ok=True)
            if self._is_local and (plain := Path(self._key(sha256))).exists():
                _link_or_copy(plain, target)
            else:
                self.copy(sha256, target)

    def copy(self, sha256: str, target: Path) -> None:
        with store_errors():
            with self.open(sha256) as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy, PART_BYTES)
            if sha256_of(target) != sha256:
                raise OSError(f"the object {sha256} does not match its checksum")

    def open(self, sha256: str) -> BinaryIO:
        with store_errors():
            try:
                return self._fs.open(self._key(sha256), "rb", block_size=PART_BYTES)
            except FileNotFoundError:
                import pyarrow

                packed = self._fs.open(self._key(sha256) + _PACKED, "rb", block_size=PART_BYTES)
                return pyarrow.CompressedInputStream(packed, _CODEC)

    def remove(self, sha256: str) -> None:
        for suffix in ("", _PACKED):
            with store_errors(), suppress(FileNotFoundError):
                self._fs.rm_file(self._key(sha256) + suffix)

    def _create_bucket(self, bucket: str) -> None:
        """S3 wants the client's region repeated in the request, and refuses that for its default region."""
        region = self._fs.s3.meta.region_name
        where = {} if region in _DEFAULT_REGIONS else {"CreateBucketConfiguration": {"LocationConstraint": region}}
        with suppress(FileExistsError):  # Another process started at the same time.
            self._fs.call_s3("create_bucket", Bucket=bucket, **where)

    def _key(self, sha256: str) -> str:
        return f"{self._root.rstrip('/')}/{sha256[:2]}/{sha256}"


@contextmanager
def _packed(source: Path) -> Iterator[tuple[Path, str]]:
    """The file to store, and what its key ends in. float32 that holds half-precision values shrinks to under half."""
    if source.suffix not in _WEIGHTS or (size := source.stat().st_size) < _LEAST_PACKED_BYTES:
        yield source, ""
        return
    import pyarrow

    with source.open("rb") as file, tempfile.TemporaryDirectory(dir=source.parent) as folder:
        sample = os.pread(file.fileno(), _SAMPLE_BYTES, size // 2)
        if len(pyarrow.compress(sample, _CODEC)) > _WORTH_PACKING * len(sample):
            yield source, ""
            return
        with pyarrow.CompressedOutputStream(packed := Path(folder, "packed"), _CODEC) as stream:
            shutil.copyfileobj(file, stream, PART_BYTES)
        yield packed, _PACKED


def _publish(source: Path, target: Path) -> None:
    if target.exists():
        return
    private_folder(target.parent)
    partial = target.with_suffix(f".{new_id()}.partial")
    try:
        _link_or_copy(source, partial)
        flush_to_disk(partial)
        partial.replace(target)
        flush_to_disk(target.parent)
    finally:
        partial.unlink(missing_ok=True)


def _link_or_copy(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
