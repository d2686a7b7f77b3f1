"""One lock per host and device, so that none of our processes computes on a device while another times on it.

Work holds the lock shared and calls `pause_for_timing` between steps; a timing holds it alone. The system frees
the lock of a process that dies, and nobody waits for ever on one that is stopped.
"""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_PATIENCE_SECONDS = 60.0


class _DeviceLock:
    def __init__(self, device: str) -> None:
        stem = Path(tempfile.gettempdir()) / f"prunery-{os.getuid()}-{device.replace(':', '')}"
        flags = os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW
        # A timing takes the gate first, which tells the working processes to step aside.
        self.gate, self.room = (os.open(f"{stem}.{name}", flags, 0o600) for name in ("gate", "lock"))

    def enter(self, mode: int) -> bool:
        """Returns whether it holds the lock."""
        _acquire(self.gate, mode)
        is_held = _acquire(self.room, mode)
        if mode == fcntl.LOCK_SH:
            fcntl.flock(self.gate, fcntl.LOCK_UN)
        return is_held

    def leave(self) -> None:
        fcntl.flock(self.room, fcntl.LOCK_UN)
        fcntl.flock(self.gate, fcntl.LOCK_UN)


_held: list[_DeviceLock] = []
_waited = [0.0]
_ignore_gate_until = [0.0]


@contextmanager
def working_on(device: str) -> Iterator[None]:
    lock = _lock(device)
    lock.enter(fcntl.LOCK_SH)
    _held.append(lock)
    try:
        yield
    finally:
        _held.pop().leave()


@contextmanager
def alone_on(device: str) -> Iterator[bool]:
    """Yields False if it gave up waiting for the others."""
    for held in _held:
        held.leave()
    lock = _lock(device)
    is_alone = lock.enter(fcntl.LOCK_EX)
    try:
        yield is_alone
    finally:
        lock.leave()
        for held in _held:
            held.enter(fcntl.LOCK_SH)


def pause_for_timing() -> None:
    """Pause here if another process is waiting to time."""
    for lock in _held:
        if _try(lock.gate, fcntl.LOCK_SH):
            fcntl.flock(lock.gate, fcntl.LOCK_UN)
        elif time.monotonic() > _ignore_gate_until[0]:
            lock.leave()
            lock.enter(fcntl.LOCK_SH)


def seconds_waited() -> float:
    """By this process so far."""
    return _waited[0]


@cache
def _lock(device: str) -> _DeviceLock:
    return _DeviceLock("cuda:0" if device == "cuda" else device)


def _acquire(descriptor: int, mode: int) -> bool:
    start = time.monotonic()
    while not (is_held := _try(descriptor, mode)) and time.monotonic() > _ignore_gate_until[0]:
        if time.monotonic() - start > _PATIENCE_SECONDS:
            _ignore_gate_until[0] = time.monotonic() + _PATIENCE_SECONDS
        time.sleep(0.005)
    _waited[0] += time.monotonic() - start
    return is_held


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
