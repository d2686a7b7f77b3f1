"""Sharing the machine between pieces of work."""

import ctypes
import gc

import psutil
import torch

from pruning.timing.lock import pause_for_timing

_GROWTH_BEFORE_CLEAN_UP = 192 * 2**20
"""Less holds memory lower, for more time spent in the garbage collector."""
_CARD_SHARE_BEFORE_CLEAN_UP = 0.05
_baselines: dict[str, int] = {}


def yield_resources() -> None:
    """Give memory back, and pause while another process times a model. Cheap enough to call after every batch."""
    _release_memory()
    pause_for_timing()


def _release_memory() -> None:
    """A discarded network is a reference cycle, and Python's collector counts objects, not the bytes of their tensors.
    glibc also keeps freed blocks, which batches of changing length seldom fit again. Either can double the process.
    """
    used, capacity = _card_memory()
    on_card = _growth("card", used) > _CARD_SHARE_BEFORE_CLEAN_UP * capacity
    if _growth("host", psutil.Process().memory_info().rss) > _GROWTH_BEFORE_CLEAN_UP or on_card:
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        # The next piece of work takes back what it needs anyway, which must not count as growth.
        _baselines.clear()


def _growth(memory: str, used: int) -> int:
    _baselines[memory] = min(_baselines.get(memory, used), used)
    return used - _baselines[memory]


def _card_memory() -> tuple[int, int]:
    """The bytes in tensors on this process's card, and all that it has. Neither question waits for the card."""
    if not torch.cuda.is_initialized():
        return 0, 0
    used = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"]
    return used, torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
