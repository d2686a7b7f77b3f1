"""Keeping one step's memory for the next."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
"""glibc's names for them."""
_LARGEST_IN_HEAP = 32 * 2**20
"""Where glibc's own, rising threshold ends. It then trims the heap at twice this."""


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc hands a step's activations back to the system, and the next step faults every page in again.

    In a virtual machine that takes a tenth of the time. The peak stays as it was.
    """
    set_option = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: None)
    set_option(_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
    set_option(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        set_option(_TRIM_THRESHOLD, 2 * _LARGEST_IN_HEAP)
