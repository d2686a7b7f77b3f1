"""How workers find, test and share cards, and what they tell a job about them."""

import logging
import tempfile
from contextlib import ExitStack

import pytest

from prunery.errors import ServerError
from pruning.cards import MODEST_CARD, Card
from service.state.fleet import cards_for
from service.state.tables import JobRow, WorkerRow
from service.workers import cards, limits

TOO_OLD = {"device": "cuda", "problem": "CUDA does not start: The NVIDIA driver on your system is too old."}
THREE = [{"device": "cuda:0", "id": "a"}, {"device": "cuda:1", "problem": "Full."}, {"device": "cuda:2", "id": "c"}]


@pytest.fixture
def surveyed(monkeypatch, tmp_path):
    monkeypatch.setattr(cards.shutil, "which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda found: monkeypatch.setattr(cards, "_survey", lambda: found)


@pytest.mark.parametrize(
    ("found", "usable", "said"), [([TOO_OLD], [], "too old"), (THREE, ["cuda:0", "cuda:2"], "Full")]
)
def test_a_card_that_is_left_out_is_logged_with_its_reason(surveyed, caplog, found, usable, said):
    surveyed(found)
    with caplog.at_level(logging.WARNING):
        assert cards.usable_cards() == usable
    assert said in caplog.text


def test_scaled_workers_spread_over_the_cards(surveyed):
    surveyed(THREE)
    with ExitStack() as workers:
        assert [workers.enter_context(cards.claimed("cuda")) for _ in range(4)] == ["cuda:0", "cuda:2"] * 2
    with cards.claimed("cuda") as again, cards.claimed("cuda:1") as named:
        assert (again, named) == ("cuda:0", "cuda:1")

    surveyed([TOO_OLD])
    with pytest.raises(ServerError, match=r"No GPU can be used.*too old"), cards.claimed("cuda"):
        pass


def test_a_job_is_planned_for_the_workers_that_may_serve_it():
    figures = {"memory_gb": 85, "tflops": 811}
    cpu = WorkerRow(device="cpu", hardware={"cpu": "Xeon"}, runtimes={"torch": None})
    gpu = WorkerRow(
        device="cuda:1", hardware={"cpu": "Epyc", "cuda": "H100", "card": figures}, runtimes={"torch": None}
    )
    job = JobRow(device="cuda", timed_on="cpu", spec={"latency": {"device": "cpu", "runtime": "torch"}})

    assert dict(cards_for(job, [cpu, gpu])) == {"training": [Card(**figures)], "timing": [None]}
    assert cards_for(job, [cpu]).training == [MODEST_CARD]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "1000000"}),
        (
            "0::/job/step",
            {"job/step/cpu.max": "max 100000", "job/cpu.max": "300000 100000", "job/memory.max": "1000000"},
        ),
        (
            "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "3", "cpu/cpu.cfs_period_us": "1", "memory/memory.limit_in_bytes": "1000000"},
        ),
    ],
)
def test_cores_and_memory_are_the_containers(monkeypatch, tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(limits.os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    assert (limits.usable_cores(), limits.thread_limit(), limits.usable_memory()) == (3, 3, 1_000_000)
