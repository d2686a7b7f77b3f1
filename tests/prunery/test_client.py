import json
import sys
import threading
import types

import httpx
import pytest
import torch
from rich.console import Console
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import prunery
from prunery._results import read_result
from tests.service.fake_engine import Script
from tests.service.servers import Server, fake_settings, free_port, wait_for


@pytest.fixture
def files(tmp_path):
    """A model for the fake engine, which follows the script, and data."""

    def write(**script):
        (tmp_path / "model.pt2").write_text(Script(**script).model_dump_json())
        (tmp_path / "data.npz").write_text("data")
        return tmp_path / "model.pt2", tmp_path / "data.npz"

    return write


@pytest.fixture
def client(fake_server):
    with prunery.Client(fake_server) as connected:
        yield connected


def test_a_module_and_a_loader_become_a_smaller_module(server, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Linear(128, 3)), torch.randn(600, 8)
    labels = model(x).argmax(1)
    loader = DataLoader(TensorDataset(x, labels), batch_size=64, shuffle=True)
    result = prunery.Client(server).prune(model, loader, macs=0.5, trials=2, spec={"fine_tune": False}, out=tmp_path)
    assert result.goal_met and result.verified and result.dense.metric == 100
    assert result.pruned.macs <= result.dense.macs / 2
    assert (prunery.load(result.folder)(x).argmax(1) == labels).float().mean() > 0.8


def test_a_job_is_followed_listed_extended_and_downloaded(client, files, tmp_path, capsys):
    job = client.submit(*files(), macs=0.9, trials=3, name="line\u2028break [red]", spec={"goal": {"max_drop": 5}})
    assert job.wait().status == "succeeded"
    assert {name: value for name, value in job.state["spec"]["goal"].items() if value} == {"macs": 0.9, "max_drop": 5}
    assert "Prepared on cpu." in capsys.readouterr().err
    assert job.id in [listed.id for listed in client.jobs(status="succeeded")]

    trials = client.job(job.id).extend(trials=2).wait(progress=False).trials()
    assert [trial.number for trial in trials] == [0, 1, 2, 3, 4]
    assert capsys.readouterr().err == ""

    out = tmp_path / "out"
    assert job.download(out).verified and (out / "model.onnx").exists()
    (out / "notes.txt").write_text("mine")
    front = next(trial.number for trial in trials if trial.on_front)
    with pytest.raises(prunery.InputError, match="not empty"):
        job.download(out, trial=front)
    assert job.download(out, trial=front, overwrite=True).trial == front
    assert (out / "notes.txt").exists() and not (out / "model.onnx").exists()


def test_an_int8_result_names_its_file_and_the_alternative(client, files, tmp_path):
    options = {"precision": "int8", "runtime": "onnxruntime", "rescale": True, "latency_ms": 0.8, "size_mb": 0.09}
    result = client.prune(*files(), **options, trials=2, out=tmp_path / "out", progress=False)
    spec = result.report["spec"]
    assert options.items() <= (spec | spec["goal"] | spec["latency"] | spec["cuts"]).items()
    assert result.shipped == "model.onnx" and (result.folder / result.shipped).exists()
    assert result.pruned.size_mb < result.baselines["int8"].size_mb < result.dense.size_mb


def test_a_report_from_an_older_server_is_read(tmp_path):
    figures = {"metric": 90, "macs": 2, "params": 2, "latency_ms": 1}
    report = {"trial": 0, "goal_met": True, "verified": True, "metric_name": "accuracy", "speedup": 2, "warnings": []}
    (tmp_path / "report.json").write_text(json.dumps(report | {"dense": figures, "pruned": figures}))
    result = read_result(tmp_path)
    assert (result.shipped, result.baselines, result.pruned.size_mb) == ("model.pt2", {}, None)


def test_a_refused_job_raises_its_cause_and_leaves_no_upload(client, files, fake_server):
    def uploads():
        return httpx.get(f"{fake_server}/api/v1/models", params={"limit": 1}, trust_env=False).json()["items"]

    before = [upload["id"] for upload in uploads()]
    with pytest.raises(prunery.InputError, match=r"Did you mean 0\.5"):
        client.submit(*files(), macs=50)
    assert [upload["id"] for upload in uploads()] == before
    with pytest.raises(prunery.InputError, match="does not fit the model"):
        client.prune(*files(refuse_data=True))
    with pytest.raises(prunery.InputError) as caught:
        client.job("../models")
    assert caught.value.code == "not_found"


def test_a_cancelled_job_without_a_result_leaves_no_folder(client, files, tmp_path):
    job = client.submit(*files(hang=[0]), trials=1).cancel()
    assert job.wait().status == "cancelled"
    with pytest.raises(prunery.InputError, match="no model to download"):
        job.download(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_wrong_address_fails_at_once(fake_server):
    with pytest.raises(prunery.ServerError, match="does not answer"):
        prunery.Client(f"127.0.0.1:{free_port()}").jobs()
    with pytest.raises(prunery.InputError, match="not a server's address"):
        prunery.Client("ftp://")


def test_waiting_outlasts_a_restart_of_the_server(files, tmp_path):
    with Server(fake_settings(tmp_path / "home")) as server:
        job = prunery.Client(server.url).submit(*files(seconds=0.3), trials=6)
        watched = prunery.Client(server.url).job(job.id)

        def restart():
            wait_for(lambda: watched.refresh().state["progress"]["trials_finished"])
            server.kill()
            server.start()

        first, restarter = server.process.pid, threading.Thread(target=restart)
        restarter.start()
        assert job.wait().status == "succeeded" and server.process.pid != first
        restarter.join()


def test_a_notebook_gets_html_with_names_as_text(client, files, tmp_path, monkeypatch):
    shown = []
    handle = types.SimpleNamespace(update=lambda bundle, raw: shown.append(bundle.get("text/html", "")))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=lambda *_, **__: handle))
    monkeypatch.setattr("prunery._progress.Console", lambda **_: Console(force_jupyter=True))
    model, data = files()
    client.submit(model, data.rename(tmp_path / "<b>.npz"), trials=1).wait()
    assert any("<progress" in markup and "Uploading &lt;b&gt;.npz" in markup for markup in shown)
    assert shown[-1] == ""
