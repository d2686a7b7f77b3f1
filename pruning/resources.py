"""Sharing the machine between pieces of work."""

import ctypes
import gc

import psutil

from pruning.timing.lock import pause_for_timing

_GROWTH_BEFORE_CLEAN_UP = 192 * 2**20
"""Less holds memory lower, for more time spent in the garbage collector."""
_baseline: int | None = None


def yield_resources() -> None:
    """Give memory back, and pause while another process times a model. Cheap enough to call after every batch."""
    _release_memory()
    pause_for_timing()


def _release_memory() -> None:
    """A discarded network is a reference cycle, and Python's collector counts objects, not the bytes of their tensors.
    glibc also keeps freed blocks, which batches of changing length seldom fit again. Either can double the process.
    """
    global _baseline
    resident = psutil.Process().memory_info().rss
    _baseline = min(_baseline or resident, resident)
    if resident > _baseline + _GROWTH_BEFORE_CLEAN_UP:
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        # The next piece of work takes back what it needs anyway, which must not count as growth.
        _baseline = None
