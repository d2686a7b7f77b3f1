"""One lock per host and device, so that none of our processes computes on a device while another times on it.

Work holds the lock shared and calls `pause_for_timing` between steps; a timing holds it alone. The system frees
the lock of a process that dies, and nobody waits for ever on one that is stopped.

Work on a card keeps cores busy too, so it shares the CPU's lock as well. That one is always taken first, and all are
given up together, so no two processes can wait for each other.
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
    def __init__(self, name: str) -> None:
        stem = Path(tempfile.gettempdir()) / f"prunery-{os.getuid()}-{name}"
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

    def is_wanted(self) -> bool:
        if is_open := _try(self.gate, fcntl.LOCK_SH):
            fcntl.flock(self.gate, fcntl.LOCK_UN)
        return not is_open

    def leave(self) -> None:
        fcntl.flock(self.room, fcntl.LOCK_UN)
        fcntl.flock(self.gate, fcntl.LOCK_UN)


_working: list[str] = []
"""The device that this process works on, if any."""
_waited = [0.0]
_ignore_gate_until = [0.0]


@contextmanager
def working_on(device: str) -> Iterator[None]:
    _share(device)
    _working.append(device)
    try:
        yield
    finally:
        _leave(_working.pop())


@contextmanager
def alone_on(device: str) -> Iterator[bool]:
    """Yields False if it gave up waiting for the others."""
    with stepping_aside():
        *host, own = _locks(device)
        for lock in host:
            lock.enter(fcntl.LOCK_SH)
        try:
            yield own.enter(fcntl.LOCK_EX)
        finally:
            _leave(device)


def pause_for_timing() -> None:
    """Pause here if another process is waiting to time."""
    is_wanted = any(lock.is_wanted() for device in _working for lock in _locks(device))
    if is_wanted and time.monotonic() > _ignore_gate_until[0]:
        with stepping_aside():
            pass


def seconds_waited() -> float:
    """By this process so far."""
    return _waited[0]


@contextmanager
def stepping_aside() -> Iterator[None]:
    """Meanwhile this process computes nothing, and others may time."""
    for device in _working:
        if device.startswith("cuda"):
            import torch

            # Kernels that are still queued would run into the timing.
            torch.cuda.synchronize(device)
        _leave(device)
    try:
        yield
    finally:
        for device in _working:
            _share(device)


def _share(device: str) -> None:
    for lock in _locks(device):
        lock.enter(fcntl.LOCK_SH)


def _leave(device: str) -> None:
    for lock in _locks(device):
        lock.leave()


@cache
def _locks(device: str) -> tuple[_DeviceLock, ...]:
    if not device.startswith("cuda"):
        return (_lock(device),)
    from pruning.cuda import card_id

    return _lock("cpu"), _lock(card_id(device))


@cache
def _lock(name: str) -> _DeviceLock:
    return _DeviceLock(name)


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
