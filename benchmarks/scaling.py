"""How well the service uses its workers. Run it on an idle machine.

    python -m benchmarks.scaling overhead            queue, database and search: under 10% beside trials of 2 s
    python -m benchmarks.scaling busy [--postgres]   32 workers whose trials only sleep: at least 90% busy
    python -m benchmarks.scaling two MODEL DATA      two single-threaded workers: at least 1.7x as fast as one

`overhead` also takes MODEL and DATA. It then measures the real search's overhead, on trials as long as they are.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from service.settings import Settings
from tests.service.backends import Postgres
from tests.service.client import Api, Json, checked
from tests.service.fake_engine import Script
from tests.service.servers import Server, fake_settings, wait_for


@contextmanager
def fleet(settings: Settings, workers: int) -> Iterator[Api]:
    with Server(settings, workers) as server, Api(server.url) as api:
        wait_for(lambda: len(api.workers()) == workers, seconds=300)
        yield api


def run_job(api: Api, request: Json) -> tuple[Json, list[Json]]:
    job_id = checked(api.post("/jobs", json=request | {"fine_tune": False}), 202)["id"]
    while (job := api.job(job_id))["stage"] != "done":
        time.sleep(1)
    trials = api.trials(job_id, "succeeded")
    assert job["status"] == "succeeded" and len(trials) == request["budget"]["trials"], (job["error"], len(trials))
    return job, trials


def real_request(api: Api, options: argparse.Namespace, trials: int) -> Json:
    files = {"model": options.model, "dataset": options.data}
    ids = {kind: api.upload(kind, path.read_bytes(), path.name) for kind, path in files.items()}
    return ids | {"goal": {"macs": 0.5}, "budget": {"trials": trials}}


def search_seconds(api: Api, job: Json, trials: list[Json]) -> float:
    """By the wall clock, from the line that the service logs on ending the preparation to the last result."""
    lines = api.read(f"/jobs/{job['id']}/log", limit=10_000)["items"]
    started = next(line["time"] for line in lines if line["text"].startswith("The search begins"))
    ended = max(datetime.fromisoformat(trial["finished_at"]) for trial in trials)
    return (ended - datetime.fromisoformat(started)).total_seconds()


def overhead(home: Path, options: argparse.Namespace) -> bool:
    count = options.trials or 20
    with fleet(Settings(home=home) if options.model else fake_settings(home, heartbeat_seconds=1), 1) as api:
        request = real_request(api, options, count) if options.model else api.request_for(Script(seconds=2), count)
        job, trials = run_job(api, request)
        seconds, inside = search_seconds(api, job, trials), sum(trial["seconds"] for trial in trials)
    each = (seconds - inside) / count
    print(f"{count} trials of {inside / count:.2f} s in {seconds:.1f} s: {each * 1000:.0f} ms between two")
    print(f"That is {1 - inside / seconds:.1%} of this search, and {each / (each + 2):.1%} beside trials of 2 s")
    return each / (each + 2) < 0.1


def busy(home: Path, options: argparse.Namespace) -> bool:
    with ExitStack() as stack:
        shared: dict[str, Any] = {}
        if options.postgres:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            shared = stack.enter_context(Postgres(folder)).new_database()
        api = stack.enter_context(fleet(fake_settings(home, heartbeat_seconds=1, **shared), options.workers))
        count = options.trials or 8 * options.workers
        job, trials = run_job(api, api.request_for(Script(seconds=options.seconds), count))
        seconds = search_seconds(api, job, trials)
    share = count * options.seconds / (options.workers * seconds)
    print(f"{options.workers} workers slept through {count} trials of {options.seconds:g} s in {seconds:.1f} s")
    print(f"They were {share:.1%} busy, the start and the end of the search included")
    ends, workers = sorted(datetime.fromisoformat(trial["finished_at"]) for trial in trials), options.workers
    if count >= 3 * workers:
        middle = (ends[-workers - 1] - ends[workers - 1]).total_seconds()
        steady = (count - 2 * workers) * options.seconds / (workers * middle)
        print(f"Without the first and the last round of trials, {steady:.1%}")
    return share >= 0.9


def two(home: Path, options: argparse.Namespace) -> bool:
    figures = []
    for workers in (1, 2):
        with fleet(Settings(home=home / str(workers), compute_threads=1), workers) as api:
            job, trials = run_job(api, real_request(api, options, options.trials or 24))
            seconds = search_seconds(api, job, trials)
        waited = sum(trial["lock_wait_seconds"] for trial in trials) / workers
        figures.append((seconds, seconds - waited))
        print(f"{workers} worker(s): {len(trials)} trials in {seconds:.1f} s, each waiting {waited:.1f} s for the lock")
    raw, net = (one / both for one, both in zip(*figures, strict=True))
    print(f"{net:.2f}x as fast without the waits, {raw:.2f}x with them")
    return net >= 1.7


def main() -> None:
    parts = {part.__name__: part for part in (overhead, busy, two)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--trials", type=int)
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=10, help="how long a trial of `busy` sleeps")
    parser.add_argument("--postgres", action="store_true")
    options = parser.parse_args()
    if (options.part == "two" or options.model) and not options.data:
        parser.error("give both MODEL and DATA")
    with tempfile.TemporaryDirectory() as home:
        met = parts[options.part](Path(home), options)
    print("Target met." if met else "Target missed.")
    sys.exit(not met)


if __name__ == "__main__":
    main()
