"""The registry of data readers."""

from collections.abc import Callable
from contextlib import ExitStack

from pruning.data.files import Files
from pruning.data.source import Parts

Reader = Callable[[Files, ExitStack], Parts]
"""Returns no parts for files that are not of its format. What it opens, it leaves on the stack."""

READERS: dict[str, tuple[int, Reader]] = {}


def reader(name: str, rank: int) -> Callable[[Reader], Reader]:
    """Lower ranks are asked first: an image folder may well hold a .txt or a .csv besides."""

    def register(read: Reader) -> Reader:
        READERS[name] = rank, read
        return read

    return register
