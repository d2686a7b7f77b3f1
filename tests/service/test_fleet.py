"""Several workers, of several kinds."""

import re
import sys
from collections import Counter
from contextlib import ExitStack

import pytest
from sqlalchemy import select

from service.state.backend import open_database
from service.state.fleet import Needs
from service.state.queues import choose_queue
from service.state.tables import TaskRow, WorkerRow
from service.workers import embedded
from tests.service.client import Api
from tests.service.fake_engine import Script
from tests.service.servers import Server, Worker, wait_for

CPU = WorkerRow(device="cpu", hardware={"cpu": "Xeon"}, runtimes={"torch": None, "openvino": None}, queue="cpu-a")
GPU = WorkerRow(
    device="cuda:1",
    hardware={"cpu": "Epyc", "cuda": "NVIDIA H100"},
    runtimes={"torch": None, "openvino": "Install it."},
    queue="cuda-b",
)


def places(api, job_id):
    """The kind and device of each run."""
    return {found.groups() for line in api.log(job_id) if (found := re.search(r", (\w+), on (\S+),", line))}


def test_jobs_go_to_the_kinds_of_worker_that_they_ask_for(new_settings):
    settings = new_settings()
    with Server(settings) as server, Api(server.url) as api, ExitStack() as later:
        wait_for(api.workers)
        split = api.submit(trials=2, device="H100", timed_on="cpu")
        on_gpu = api.submit(trials=2, latency={"device": "cuda"})
        wait_for(lambda: len(api.trials(split, "succeeded")) == 2 and api.job(split)["waiting_for"])
        assert "device is H100" in api.job(split)["waiting_for"]
        assert api.job(on_gpu)["status"] == "queued"
        assert "CUDA" in api.job(on_gpu)["waiting_for"]

        later.enter_context(Worker(settings, "cuda:0", FAKE_CPU="Another CPU"))
        assert api.ended(split)["status"] == api.ended(on_gpu)["status"] == "succeeded"
        assert places(api, split) == {("cut", "cpu"), ("train", "cuda:0")}
        assert any("Planned for 85 GB." in line for line in api.log(on_gpu))
        assert {device for kind, device in places(api, on_gpu) if kind == "cut"} == {"cuda:0"}

        anywhere = api.ended(api.submit(trials=6))
        assert {trial["timing"]["hardware"] for trial in api.trials(anywhere["id"])} == {anywhere["best"]["hardware"]}

        spread = api.submit(Script(hang=[0, 1, 2]), timed_on="Fake CPU")
        wait_for(lambda: api.trials(spread, "running"))
        later.enter_context(Worker(settings))
        wait_for(lambda: len(api.trials(spread, "running")) == 2)
        assert sorted(worker["device"] for worker in api.workers() if worker["job"] == spread) == ["cpu", "cpu"]


def test_every_task_of_a_job_waits_for_a_worker_with_its_runtime(new_settings):
    settings = new_settings()
    with Server(settings, workers=0) as server, Api(server.url) as api, Worker(settings, CXX="no-such-compiler"):
        (lacking,) = wait_for(api.workers)
        assert "torch" in lacking["runtimes"] and "inductor" not in lacking["runtimes"]
        job = api.submit(trials=4, latency={"runtime": "inductor"})
        assert api.ended(api.submit(trials=1))["status"] == "succeeded"
        assert api.job(job)["status"] == "queued"
        assert re.search(r"runtime inductor.*Install a C\+\+ compiler", api.job(job)["waiting_for"])

        with Worker(settings, CXX=sys.executable) as able:
            assert api.ended(job)["status"] == "succeeded"
            with open_database(settings) as database, database.read() as db:
                served_by = set(db.scalars(select(TaskRow.worker_id).where(TaskRow.job_id == job)))
            assert served_by == {worker["id"] for worker in api.workers() if worker["pid"] == able.process.pid}


@pytest.mark.parametrize(
    ("needs", "lengths", "queue"),
    [
        (Needs(), {}, "cuda-b"),
        (Needs(), {"cuda-b": 1}, "cpu-a"),
        (Needs(), {"cuda-b": 5, "cpu-a": 2}, "cpu-a"),
        (Needs("h100"), {"cuda-b": 5}, "cuda-b"),
        (Needs("Epyc"), {}, None),
        (Needs(None, "cpu", "Xeon"), {}, "cpu-a"),
        (Needs("cpu", "cuda"), {}, None),
        (Needs(runtime="torch"), {}, "cuda-b"),
        (Needs(runtime="openvino"), {"cpu-a": 5}, "cpu-a"),
        (Needs(runtime="inductor"), {}, None),
    ],
)
def test_a_task_goes_to_an_idle_kind_that_fits(needs, lengths, queue):
    assert choose_queue(needs, [CPU, GPU], Counter(lengths)) == queue


@pytest.mark.parametrize(
    ("gpus", "workers", "devices"),
    [(0, None, ["cpu"]), (0, 2, ["cpu", "cpu"]), (2, None, ["cuda:0", "cuda:1"]), (2, 1, ["cuda:0"]), (2, 0, [])],
)
def test_serve_starts_a_worker_per_gpu(monkeypatch, gpus, workers, devices):
    monkeypatch.setattr(embedded, "usable_cards", lambda: [f"cuda:{index}" for index in range(gpus)])
    assert embedded.choose_devices(workers) == devices
