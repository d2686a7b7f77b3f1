"""The processes under test, and what can be done to them."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from service.settings import Settings
from tests.service.backends import ObjectStore, Postgres
from tests.service.client import Api
from tests.service.full_disk import SmallDisk
from tests.service.servers import Server, Worker, wait_for

WORKERS = 2
LOST_AFTER_SECONDS = 2.0


class Cluster:
    """The workers' homes share `disk`."""

    def __init__(
        self, folder: Path, disk: SmallDisk, postgres: Postgres, store: ObjectStore, rng: random.Random
    ) -> None:
        shared = postgres.new_database() | store.new_store()
        shared |= {"lost_after_seconds": LOST_AFTER_SECONDS, "heartbeat_seconds": 0.3, "compute_threads": 1}
        self.server = Server(Settings(home=folder / "api", **shared), workers=0)
        self.workers = [Worker(Settings(home=disk.folder / f"worker{number}", **shared)) for number in range(WORKERS)]
        for number, worker in enumerate(self.workers):
            worker.log = folder / f"worker{number}.log"
        self.seen: set[psutil.Process] = set()
        self._disk, self._postgres, self._store, self._rng = disk, postgres, store, rng

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for program in (*self.workers, self.server):
                stack.callback(program.start(wait=False).stop)
            stack.callback(self.record_processes)
            self.server.await_ready()
            for worker in self.workers:
                self._await_joining(worker)
            yield

    def record_processes(self) -> None:
        self.seen.update(process for program in (self.server, *self.workers) for process in program.family())

    def faults(self) -> list[Callable[[], None]]:
        return [
            self.kill_worker,
            self.kill_compute_process,
            self.kill_api,
            self.pause_worker,
            self.restart_postgres,
            self.restart_store,
            self.fill_disk,
        ]

    def kill_worker(self) -> None:
        worker = self._busy_worker()
        worker.kill()
        self._await_joining(worker.start())

    def kill_compute_process(self) -> None:
        def kill() -> bool:
            # A compute process is a child of the worker's fork server.
            with suppress(psutil.NoSuchProcess):
                for child in self._busy_worker().family()[0].children():
                    for process in child.children():
                        process.kill()
                        return True
            return False

        wait_for(kill)

    def kill_api(self) -> None:
        self.server.kill()
        self.server.start()

    def pause_worker(self) -> None:
        worker = self._busy_worker()
        worker.process.send_signal(signal.SIGSTOP)
        time.sleep(2 * LOST_AFTER_SECONDS)
        worker.process.send_signal(signal.SIGCONT)

    def restart_postgres(self) -> None:
        self._postgres.stop()
        self._postgres.start()

    def restart_store(self) -> None:
        self._store.kill()
        self._store.start()

    def fill_disk(self) -> None:
        for _ in range(15):
            self._disk.fill()
            time.sleep(0.1)
        self._disk.free()

    def _await_joining(self, worker: Worker) -> None:
        """A worker that starts during an outage exits, and leaves trying again to whatever started it."""
        with Api(self.server.url) as api:
            wait_for(lambda: worker.process.pid in {each["pid"] for each in api.workers()})

    def _busy_worker(self) -> Worker:
        """One that is in the middle of a task, if any is; else one that has at least joined."""
        with Api(self.server.url) as api:
            ours = {worker.process.pid: worker for worker in self.workers}
            joined = wait_for(lambda: [worker for worker in api.workers() if worker["pid"] in ours])
        return ours[self._rng.choice([worker for worker in joined if worker["activity"]] or joined)["pid"]]
