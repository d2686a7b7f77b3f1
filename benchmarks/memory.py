"""The memory of the processes that a benchmark started."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def watching_memory() -> Iterator[list[int]]:
    """Their resident bytes, summed twice a second. Shared pages count in each process, so this errs high."""
    samples, done = list[int](), threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            with suppress(psutil.NoSuchProcess):
                samples.append(sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()
