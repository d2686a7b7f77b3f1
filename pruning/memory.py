"""Giving memory back between pieces of work.

A discarded network is a reference cycle, and Python's collector counts objects, not the bytes of their tensors. And
glibc keeps freed blocks, which batches of changing length seldom fit again. Either can double a process's size.
"""

import ctypes
import gc

import psutil

_SLACK = 192 * 2**20
_settled: int | None = None


def reclaim() -> None:
    """Cheap, unless the process has grown since the first call after the last clean-up."""
    global _settled
    resident = psutil.Process().memory_info().rss
    _settled = min(_settled or resident, resident)
    if resident > _settled + _SLACK:
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        # The next piece of work takes back what it needs anyway, which must not count as growth.
        _settled = None
