"""Keeping the database, the stored files and the logs from this machine's other users."""

import stat
from contextlib import suppress
from pathlib import Path


def private_file(file: Path) -> Path:
    file.touch(mode=0o600)
    keep_private(file)
    return file


def private_folder(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    keep_private(folder)
    return folder


def keep_private(path: Path) -> None:
    """A group that may write is one that the operator shares the service with, so it keeps its access."""
    # Only its owner can change it, and some file systems have no modes.
    with suppress(OSError):
        mode = stat.S_IMODE(path.stat().st_mode)
        if unwanted := mode & (0o007 if mode & stat.S_IWGRP else 0o077):
            path.chmod(mode & ~unwanted)
