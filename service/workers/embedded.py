"""The workers that a server starts on its own machine, and starts again if they die."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from typing import IO

from service.settings import Settings
from service.workers.cards import usable_cards
from service.workers.limits import usable_cores

RESTART_PAUSE_SECONDS = 2
logger = logging.getLogger(__name__)


def choose_devices(workers: int | None) -> list[str]:
    """A worker per GPU that works, else one on the CPU. More workers than GPUs share them."""
    if workers == 0:
        return []
    devices = usable_cards() or ["cpu"]
    return list(islice(cycle(devices), workers or len(devices)))


@contextmanager
def embedded_workers(
    settings: Settings, devices: list[str], output: IO[bytes] | None = None, owner: str | None = None
) -> Iterator[list[subprocess.Popen[bytes]]]:
    if len(devices) > 1 and settings.compute_threads is None and "OMP_NUM_THREADS" not in os.environ:
        settings = settings.model_copy(update={"compute_threads": max(1, usable_cores() // len(devices))})

    def start(device: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "service.worker_main", device, *([owner] if owner else [])],
            env=settings.environment(),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def restart_exited() -> None:
        while not stop.wait(RESTART_PAUSE_SECONDS):
            for index, process in enumerate(processes):
                if process.poll() is not None:
                    logger.info("Starting a worker again", extra={"exit_code": process.returncode})
                    _stop([process])
                    processes[index] = start(devices[index])

    stop = threading.Event()
    processes = [start(device) for device in devices]
    keeper = threading.Thread(target=restart_exited, daemon=True)
    keeper.start()
    try:
        yield list(processes)
    finally:
        stop.set()
        keeper.join()
        _stop(processes)


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + 15
    for process in processes:
        try:
            process.communicate(timeout=max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()
