"""Seeded faults against two workers, PostgreSQL and S3, while the real engine prunes and fine-tunes a tiny model."""

import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from benchmarks.faults.checker import Checker
from benchmarks.faults.cluster import WORKERS, Cluster
from tests.service.backends import ObjectStore, Postgres
from tests.service.client import Api
from tests.service.full_disk import SmallDisk
from tests.service.servers import is_alive, wait_for


def run(
    folder: Path,
    disk: SmallDisk,
    postgres: Postgres,
    store: ObjectStore,
    count: int,
    seed: int,
    minutes: float,
    jobs: int = WORKERS,
) -> dict[str, Any]:
    """`jobs` of so many `minutes` are open at any time."""
    rng, started = random.Random(seed), time.monotonic()
    cluster = Cluster(folder, disk, postgres, store, rng)
    with cluster.running(), Api(cluster.server.url) as api:
        checker = Checker(api, folder, minutes, rng)
        kinds = [*cluster.faults(), checker.cancel_and_extend, checker.extend_a_verified_job]
        sequence = [fault for _ in range(0, count, len(kinds)) for fault in rng.sample(kinds, len(kinds))][:count]
        for fault, pause in zip(sequence, [rng.uniform(0.5, 2.5) for _ in sequence], strict=True):
            _until_served(checker.poll)
            _until_served(lambda: checker.keep_busy(jobs))
            time.sleep(pause)
            cluster.record_processes()
            _until_served(fault)
        wait_for(lambda: time.sleep(0.5) or _until_served(checker.poll), seconds=300)
        figures = _until_served(checker.check_jobs) | checker.check_slices(cluster.server.settings)
        died = [f"{program.log} shows an exit" for program in cluster.workers if program.process.poll() is not None]
    with suppress(AssertionError):
        wait_for(lambda: not any(map(is_alive, cluster.seen)))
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
