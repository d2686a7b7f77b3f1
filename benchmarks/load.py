"""The API under load, on SQLite with a folder and on PostgreSQL with S3.

python -m benchmarks.load stored     10,000 jobs of 50 trials against 100: at most twice as slow
python -m benchmarks.load upload     a 2 GB upload adds under 200 MB to the API's memory
python -m benchmarks.load clients    50 clients that submit and poll at once get no 5xx
"""

import argparse
import hashlib
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import sqlalchemy as sa

from service.settings import Settings
from service.state.backend import open_database
from service.state.tables import Row
from tests.service.backends import postgres_and_s3
from tests.service.client import Api, checked
from tests.service.fake_engine import Script
from tests.service.servers import Server, fake_settings, wait_for

TRIALS_PER_JOB = 50
FEW_JOBS = 100
NewSettings = Callable[[], Settings]


def stored(new_settings: NewSettings, options: argparse.Namespace) -> bool:
    with ExitStack() as stack:
        sides = []
        for jobs in (FEW_JOBS, options.jobs):
            settings = new_settings()
            with Server(settings) as server, Api(server.url) as api:
                job_id = api.ended(api.submit(Script(seconds=0), TRIALS_PER_JOB))["id"]
            _copy_job(settings, jobs - 1)
            api = stack.enter_context(Api(stack.enter_context(Server(settings, workers=0)).url))
            sides.append((api, [f"{job_id}{copy}" for copy in range(1, jobs)]))
        rng, worst = random.Random(0), 0.0
        paths = ["/jobs", "/jobs?status=succeeded", "/jobs?q=model", "/jobs/{}", "/jobs/{}/trials", "/jobs/{}/trials/7"]
        for path in [*paths, "/jobs/{}/log", "/models"]:
            rounds = [[_milliseconds(api, path.format(rng.choice(ids))) for api, ids in sides] for _ in range(40)]
            few, many = map(statistics.median, zip(*rounds, strict=True))
            worst = max(worst, many / few)
            print(f"  {path:24} {few:6.1f} ms with {FEW_JOBS} jobs, {many:6.1f} with {options.jobs}: {many / few:.2f}x")
    return worst <= 2


def _copy_job(settings: Settings, copies: int) -> None:
    """Multiply the one job that really ran, with its tasks, trials, log and files, by suffixing their ids."""
    first = sa.select(sa.cast(sa.literal(1), sa.Integer).label("n")).cte("numbers", recursive=True)
    numbers = first.union_all(sa.select(first.c.n + 1).where(first.c.n < copies))
    tables = Row.metadata.tables
    with open_database(settings) as database, database.write() as db:
        of_job = sa.select(tables["tasks"].c.id).where(tables["tasks"].c.job_id.is_not(None))
        for name in ("jobs", "files", "tasks", "trials", "log_lines"):
            table = tables[name]
            columns = [
                column + sa.cast(numbers.c.n, sa.Text)
                if column.name in ("id", "job_id", "task_id", "best_task_id", "owner_id")
                else column
                for column in table.c
            ]
            rows = sa.select(*columns).select_from(numbers.join(table, sa.true()))
            if name in ("files", "tasks"):
                rows = rows.where(table.c["owner_id" if name == "files" else "id"].in_(of_job))
            db.execute(table.insert().from_select(table.c.keys(), rows))
        assert db.scalar(sa.select(sa.func.count()).select_from(tables["trials"])) == (copies + 1) * TRIALS_PER_JOB
        if not database.is_sqlite:
            db.execute(sa.text("ANALYZE"))  # Autovacuum would have, had the rows come in over time.


def _milliseconds(api: Api, path: str) -> float:
    started = time.perf_counter()
    api.get(path).raise_for_status()
    return (time.perf_counter() - started) * 1000


def upload(new_settings: NewSettings, options: argparse.Namespace) -> bool:
    checksum = hashlib.sha256()

    def form() -> Iterator[bytes]:
        yield b'--edge-of-form\r\nContent-Disposition: form-data; name="file"; filename="large.npz"\r\n\r\n'
        noise = random.Random(0).randbytes(10**6 - 8)
        for number in range(options.megabytes):
            chunk = number.to_bytes(8) + noise
            checksum.update(chunk)
            yield chunk
        yield b"\r\n--edge-of-form--\r\n"

    with Server(new_settings(), workers=0) as server, Api(server.url) as api, ThreadPoolExecutor(1) as pool:
        process, started = psutil.Process(server.process.pid), time.monotonic()
        before = peak = process.memory_info().rss
        headers = {"Content-Type": "multipart/form-data; boundary=edge-of-form"}
        sending = pool.submit(api.post, "/datasets", content=form(), headers=headers, timeout=600)
        while not sending.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
    assert checked(sending.result(), 201)["sha256"] == checksum.hexdigest()
    added = (peak - before) / 1e6
    print(
        f"  {options.megabytes} MB in {time.monotonic() - started:.0f} s added {added:.0f} MB to {before / 1e6:.0f} MB"
    )
    return added < 200


def clients(new_settings: NewSettings, options: argparse.Namespace) -> bool:
    statuses: list[int] = []

    def client(number: int) -> str:
        with Api(server.url, event_hooks={"response": [lambda response: statuses.append(response.status_code)]}) as api:
            job_id = api.submit(Script(salt=str(number)), trials=2)
            while (job := api.job(job_id))["stage"] != "done":
                api.trials(job_id)
                api.read("/jobs", limit=10)
                time.sleep(1)
            api.check_files(job_id)
            return job["status"]

    with Server(new_settings(), workers=2) as server, ThreadPoolExecutor(options.clients) as pool:
        with Api(server.url) as first:
            wait_for(lambda: len(first.workers()) == 2)
        started = time.monotonic()
        endings = Counter(pool.map(client, range(options.clients)))
        print(f"  jobs {dict(endings)} in {time.monotonic() - started:.0f} s; responses {dict(Counter(statuses))}")
    return max(statuses) < 500 and set(endings) == {"succeeded"}


def main() -> None:
    parts = {part.__name__: part for part in (stored, upload, clients)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=50)
    options = parser.parse_args()

    def new_settings(shared: Callable[[], dict[str, Any]]) -> Settings:
        return fake_settings(Path(tempfile.mkdtemp(dir=folder)), heartbeat_seconds=1, **shared())

    with tempfile.TemporaryDirectory() as folder:
        print("SQLite and a folder")
        met = parts[options.part](partial(new_settings, dict), options)
        with postgres_and_s3() as (postgres, store):
            print("PostgreSQL and S3")
            met &= parts[options.part](
                partial(new_settings, lambda: postgres.new_database() | store.new_store()), options
            )
    print("Target met." if met else "Target missed.")
    sys.exit(not met)


if __name__ == "__main__":
    main()
