"""Space held back on SQLite's disk. Deleting a row writes to the log first, so it needs room before it makes any."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from service.disk_space import has_room

# Enough to delete a job of a few hundred trials. More would cost every home that much.
RESERVE_BYTES = 4 * 2**20


class Reserve:
    def __init__(self, file: Path) -> None:
        self._file = file

    def is_unneeded(self) -> bool:
        """While it is lent, the room that a probe finds is the reserve's own."""
        return self._file.exists() and has_room(self._file.parent, RESERVE_BYTES)

    @contextmanager
    def lent(self) -> Iterator[bool]:
        """Free it if the disk is nearly full, and yield whether that was so. Afterwards, take as much as fits."""
        is_needed = not has_room(self._file.parent, RESERVE_BYTES)
        if is_needed:
            self._file.unlink(missing_ok=True)
        try:
            yield is_needed
        finally:
            with suppress(OSError), self._file.open("ab") as file:
                # Zeros would take no space on a file system that compresses.
                file.write(os.urandom(max(0, RESERVE_BYTES - file.tell())))
