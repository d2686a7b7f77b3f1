"""Recognising a full disk, and saying so in the same words everywhere."""

import errno
import os
import sqlite3
import tempfile
from pathlib import Path

from prunery.errors import PruneryError, ServerError

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Enough for a transaction. With less than this free, a disk counts as full.
_LEAST_BYTES = 2**16


def disk_full(folder: Path | None = None) -> ServerError:
    where = f" in {folder}" if folder else ""
    return ServerError(
        "storage_full",
        f"The disk is full: a file{where} could not be written for lack of space.",
        "Free some space, for example by deleting old jobs, and try again.",
    )


def is_disk_full(error: BaseException) -> bool:
    """Whether a full disk lies behind the error, however a library has wrapped it."""
    if error.__cause__ is not None and is_disk_full(error.__cause__):
        return True
    if isinstance(error, OSError):
        return error.errno in _NO_SPACE
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    if isinstance(error, PruneryError):
        return False
    # PostgreSQL, safetensors and other native code pass on only the system's words.
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


def has_room(folder: Path, size: int = _LEAST_BYTES) -> bool:
    """Found by writing, since a disk's count of free bytes knows nothing of quotas or inodes."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(size))
    except OSError as error:
        return not is_disk_full(error)
    return True


def require_room(folder: Path) -> None:
    if not has_room(folder):
        raise disk_full(folder)
