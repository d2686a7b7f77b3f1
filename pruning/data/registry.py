"""The registry of data readers."""

from collections.abc import Callable
from contextlib import ExitStack

from pruning.data.files import Files
from pruning.data.source import SourcesBySplit

Reader = Callable[[Files, ExitStack], SourcesBySplit]
"""Returns no sources for files of another format. Anything that it opens stays open until the stack closes."""

READERS: dict[str, tuple[int, Reader]] = {}


def reader(name: str, rank: int) -> Callable[[Reader], Reader]:
    """Register a reader. Lower ranks are tried first: an image folder may well hold a .txt or a .csv besides."""

    def register(read: Reader) -> Reader:
        READERS[name] = rank, read
        return read

    return register
