"""What the engine had to leave undone, carried from wherever that happened to the report's warnings."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_skips: ContextVar[list[str]] = ContextVar("skips")


@contextmanager
def collecting_skips() -> Iterator[None]:
    """Each step of a job runs inside this."""
    token = _skips.set([])
    try:
        yield
    finally:
        _skips.reset(token)


def note_skip(warning: str) -> None:
    """`warning` is a sentence for the user: what was skipped, and why."""
    _skips.get([]).append(warning)


def noted_skips() -> list[str]:
    """Those of this step so far, each once."""
    return list(dict.fromkeys(_skips.get([])))
