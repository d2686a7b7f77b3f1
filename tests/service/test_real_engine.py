"""A real server and worker with the real engine. Starting one takes many seconds, so these tests share it."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F

import prunery
from pruning.tasks.measures import CLASS_TEMPERATURE
from service.demo import submit_demo
from tests.nets import digits, trained
from tests.service.brief_engine import hold_flag
from tests.service.client import Api
from tests.service.servers import wait_for

ROWS, MACS = 1400, 0.1


@torch.no_grad()
def measure(model):
    """The accuracy in percent, and the divergence that distillation lowers, on the digits that the job does not get."""
    x, y = (torch.from_numpy(array[ROWS:]) for array in digits())
    scores = model(x)
    ours, dense = (each / CLASS_TEMPERATURE for each in (scores, trained()(x)))
    divergence = F.kl_div(ours.log_softmax(1), dense.softmax(1), reduction="batchmean")
    return 100 * (scores.argmax(1) == y).float().mean().item(), divergence.item()


@pytest.fixture
def hold():
    hold_flag().touch()
    yield hold_flag()
    hold_flag().unlink(missing_ok=True)


def test_a_job_cancelled_in_its_fine_tune_is_extended_to_a_fine_tuned_winner(server, hold, tmp_path):
    x, y = digits()
    np.savez(tmp_path / "digits.npz", x=x[:ROWS], y=y[:ROWS])
    dense = prunery.export(trained(), (torch.tensor(x[:2]),), tmp_path / "dense.pt2")
    with prunery.Client(server) as client, Api(server) as api:
        job = client.submit(dense, tmp_path / "digits.npz", macs=MACS, trials=1, progress=False)
        wait_for(lambda: job.refresh().status == "failed" or "Held." in api.log(job.id), seconds=300)
        repaired = job.download(tmp_path / "repaired")
        assert job.cancel().status == "cancelled", job.state["error"]
        [stopped] = api.trials(job.id)
        assert (stopped["status"], stopped["fine_tuned"]) == ("succeeded", True) and stopped["curve"]

        hold.unlink()
        assert job.extend(trials=1).wait(progress=False).status == "succeeded"
        tuned, trials = job.download(tmp_path / "tuned"), api.trials(job.id)

    assert not repaired.verified and repaired.pruned.macs <= MACS * repaired.dense.macs
    assert tuned.verified and tuned.goal_met and tuned.pruned.macs <= MACS * tuned.dense.macs
    assert [trial["error"] for trial in trials] == [None, None]
    winner = trials[tuned.trial]
    assert trials[0]["results"][:2] == stopped["results"]
    assert winner["fine_tuned"] and winner["curve"][-1]["loss"] < winner["curve"][0]["loss"]

    model = prunery.load(tuned.folder)
    assert sum(weight.numel() for weight in model.parameters()) == tuned.pruned.params
    (accuracy, divergence), (dense_accuracy, _) = measure(model), measure(trained())
    _, repaired_divergence = measure(prunery.load(repaired.folder))
    assert accuracy > dense_accuracy - 4
    assert divergence < 0.75 * repaired_divergence


def test_the_demo_trains_a_model_that_the_server_finds_accurate(server):
    job = submit_demo(prunery.Client(server))
    try:
        wait_for(lambda: job.refresh().state["preparation"] or job.state["error"], seconds=300)
    finally:
        job.cancel()
    assert job.state["error"] is None and job.state["preparation"]["dense"]["metric"] > 95
    assert job.state["preparation"]["baselines"]["int8"]["metric"] > 95


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_neither_the_api_nor_a_worker_loads_torch(server):
    with Api(server) as api:
        worker = psutil.Process(wait_for(api.workers)[0]["pid"])

    def has_torch(process):
        return "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()

    assert not has_torch(worker) and not has_torch(worker.parent())
    assert any(map(has_torch, worker.children()))
