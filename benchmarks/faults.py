"""Seeded faults against three workers, PostgreSQL and S3, while jobs run. Linux only.

    python -m benchmarks.faults [--faults 50] [--seed 0]

Trials come from the tests' fake engine: they sleep, write files, and never give the same figures twice. The lack of
space is a file-size limit of zero on a live process, so its writes really fail, with EFBIG in place of ENOSPC.
"""

import argparse
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

from tests.service.backends import ObjectStore, Postgres, postgres_and_s3
from tests.service.client import Api
from tests.service.fake_engine import Script
from tests.service.servers import Program, Server, Worker, fake_settings, is_alive, wait_for

TRIALS = 8
CRASHING_TRIAL = 2
JOBS_AT_ONCE = 2
LOST_AFTER_SECONDS = 2.0


class Cluster:
    """The processes under test, and what can be done to them."""

    def __init__(self, folder: Path, postgres: Postgres, store: ObjectStore, rng: random.Random) -> None:
        shared = postgres.new_database() | store.new_store() | {"lost_after_seconds": LOST_AFTER_SECONDS}
        self.server = Server(fake_settings(folder / "api", **shared), workers=0)
        self.workers = [Worker(fake_settings(folder / f"worker{number}", **shared)) for number in range(3)]
        self.seen: set[psutil.Process] = set()
        self._postgres, self._store, self._rng = postgres, store, rng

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
        worker = self._busy_worker()
        _limit_file_size(worker, 0)
        time.sleep(1)
        _limit_file_size(worker, psutil.RLIM_INFINITY)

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


def _limit_file_size(program: Program, limit: int) -> None:
    # Twice, for a process that is forked during the first pass.
    for process in (process for _ in range(2) for process in program.family()):
        with suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_FSIZE, (limit, psutil.RLIM_INFINITY))


class Checker:
    """Keeps jobs coming, and remembers every result that it has been shown."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._open: list[str] = []
        self._results: dict[tuple[str, int, int], float] = {}
        self.jobs: list[str] = []
        self.violations: list[str] = []

    def keep_busy(self) -> None:
        while len(self._open) < JOBS_AT_ONCE:
            script = Script(seconds=0.5, crash=[CRASHING_TRIAL], salt=str(len(self.jobs)))
            self.jobs.append(self._api.submit(script, TRIALS, seed=len(self.jobs)))
            self._open.append(self.jobs[-1])

    def poll(self) -> bool:
        """Returns whether every job has ended."""
        for job_id in list(self._open):
            if self._api.job(job_id)["stage"] == "done":
                self._open.remove(job_id)
            for trial in self._api.trials(job_id):
                key = (job_id, trial["number"], trial["run"])
                if (
                    trial["run"] is not None
                    and self._results.setdefault(key, trial["divergence"]) != trial["divergence"]
                ):
                    self.violations.append(f"the result of {key} was replaced")
        return not self._open

    def check_jobs(self) -> dict[str, Any]:
        statuses, failures, files = Counter[str](), Counter[str](), 0
        for job_id in self.jobs:
            job, trials = self._api.job(job_id), self._api.trials(job_id)
            statuses[job["status"]] += 1
            files += self._api.check_files(job_id)
            failures.update(t["error"]["code"] for t in trials if t["error"] and t["number"] != CRASHING_TRIAL)
            rungs = [[result["rung"] for result in trial["results"]] for trial in trials]
            shown = {number for job, number, _ in self._results if job == job_id}
            checks = {
                f"it succeeded (error: {job['error']})": job["status"] == "succeeded",
                "each trial is there once": [trial["number"] for trial in trials] == list(range(TRIALS)),
                "each trial is counted once": job["progress"]["trials_finished"] == TRIALS,
                "each rung has one result": all(len(each) == len(set(each)) for each in rungs),
                "no finished trial is lost": shown <= {t["number"] for t in trials if t["status"] == "succeeded"},
                "the crashing trial failed": CRASHING_TRIAL in {t["number"] for t in trials if t["status"] == "failed"},
            }
            self.violations += [f"job {job_id}: not so that {claim}" for claim, holds in checks.items() if not holds]
        return {"jobs": statuses, "results": len(self._results), "files": files, "other_failed_trials": failures}


def run(folder: Path, postgres: Postgres, store: ObjectStore, count: int, seed: int) -> dict[str, Any]:
    rng, started = random.Random(seed), time.monotonic()
    cluster = Cluster(folder, postgres, store, rng)
    kinds = cluster.faults()
    sequence = [fault for _ in range(0, count, len(kinds)) for fault in rng.sample(kinds, len(kinds))][:count]
    pauses = [rng.uniform(0.2, 1.0) for _ in sequence]
    with cluster.running(), Api(cluster.server.url) as api:
        checker = Checker(api)
        for fault, pause in zip(sequence, pauses, strict=True):
            _until_served(checker.poll)
            _until_served(checker.keep_busy)
            time.sleep(pause)
            cluster.record_processes()
            fault()
        wait_for(lambda: _until_served(checker.poll), seconds=240)
        figures = _until_served(checker.check_jobs)
        died = [f"{program.log} shows an exit" for program in cluster.workers if program.process.poll() is not None]
    with suppress(AssertionError):
        wait_for(lambda: not any(map(is_alive, cluster.seen)), seconds=10)
    left = [f"the process {process.pid} was left behind" for process in cluster.seen if is_alive(process)]
    return {
        "faults": Counter(fault.__name__ for fault in sequence),
        **figures,
        "processes": len(cluster.seen),
        "seconds": round(time.monotonic() - started),
        "violations": checker.violations + died + left,
    }


def _until_served(action: Callable[[], Any]) -> Any:
    """Just after a fault the API may rightly answer 503. Any other 5xx is raised."""
    deadline = time.monotonic() + 90
    while True:
        try:
            return action()
        except httpx.HTTPError as error:
            is_outage = not isinstance(error, httpx.HTTPStatusError) or error.response.status_code == 503
            if not is_outage or time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, postgres_and_s3() as (postgres, store):
        result = run(options.keep or Path(folder), postgres, store, options.faults, options.seed)
    print(json.dumps(result, indent=2))
    sys.exit(bool(result["violations"]))


if __name__ == "__main__":
    main()
