"""Counting a zip's members before `zipfile` builds an object for each of them."""

import zipfile
from typing import IO

_ENTRY = b"PK\x01\x02"
_BLOCK = 2**22


def has_more_members(file: IO[bytes], most: int) -> bool:
    """By the entries in its index, since `zipfile` reads them all, whatever number the archive states."""
    # zipfile has no public way to find the index without reading it, and a parser of our own might find another one.
    if not (end := zipfile._EndRecData(file)):  # type: ignore[attr-defined]
        return False
    size, location = end[zipfile._ECD_SIZE], end[zipfile._ECD_LOCATION]  # type: ignore[attr-defined]
    # The zip64 records may stand between the index and that location.
    file.seek(max(location - size - zipfile.sizeEndCentDir64 - zipfile.sizeEndCentDir64Locator, 0))  # type: ignore[attr-defined]
    count, block = 0, b""
    while count <= most and (more := file.read(_BLOCK)):
        block = block[1 - len(_ENTRY) :] + more
        count += block.count(_ENTRY)
    return count > most
