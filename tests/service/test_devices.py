"""A job that is timed on a device: a real timer, the real engine, and a server that wants tokens."""

import ast
import os
import sys

import httpx
import numpy as np
import onnxruntime
import pytest
import torch

import prunery
from service.tokens import create_token
from tests.nets import digits, trained
from tests.service.brief_engine import brief_settings
from tests.service.client import Api, checked, refusal
from tests.service.servers import Program, Server, wait_for

# The timer must need nothing else, so importing these fails.
ALONE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "prunery", "pruning", "httpx", "onnx", "openvino", "executorch"]))
{fault}
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
OVERFLOWING = """
import onnxruntime
run = onnxruntime.InferenceSession.run
onnxruntime.InferenceSession.run = lambda *given: [each.clip(max=1) for each in run(*given)]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    settings = brief_settings(tmp_path_factory.mktemp("home"), require_token=True, heartbeat_seconds=0.3)
    with Server(settings.model_copy(update={"lost_after_seconds": 6})) as server:
        server.token = create_token(server.settings, "user")
        x, y = digits()
        np.savez(settings.home / "digits.npz", x=x[:600], y=y[:600])
        prunery.export(trained(), (torch.tensor(x[:2]),), settings.home / "dense.pt2")
        (settings.home / "timer.py").write_bytes(httpx.get(f"{server.url}/timer.py", trust_env=False).content)
        yield server


@pytest.fixture
def api(site):
    with Api(site.url, headers={"Authorization": f"Bearer {site.token}"}) as client:
        yield client


def timer(site, name, fault=""):
    home, token = site.settings.home, create_token(site.settings, name, timer=True)
    command = [sys.executable, "-c", ALONE.format(fault=fault), str(home / "timer.py"), site.url, "--name", name]
    return Program(command, home / f"{name}.log", env=os.environ | {"PRUNERY_TOKEN": token, "no_proxy": "127.0.0.1"})


def submit(site, name, **options):
    files = site.settings.home / "dense.pt2", site.settings.home / "digits.npz"
    options = {"macs": 0.5, "trials": 2, "spec": {"fine_tune": False}, "timed_on": name, "progress": False} | options
    return prunery.Client(site.url, token=site.token).submit(*files, **options)


def test_a_job_waits_for_its_device_outlasts_its_death_and_is_converted(site, api, tmp_path):
    job, device = submit(site, "board", runtime="onnxruntime"), timer(site, "board")
    assert "timer.py URL --name board" in job.state["waiting_for"]
    with device:
        wait_for(lambda: "Timed" in device.log.read_text())
        device.kill()
        wait_for(lambda: "not connected" in (job.refresh().state["waiting_for"] or ""))
        assert api.read("/devices")["items"] == []
        device.start()
        result = job.wait(progress=False).download(tmp_path / "float")
        [listed] = api.read("/devices")["items"]
        converted = job.convert("onnxruntime", precision="int8")
        job.delete()
        int8 = converted.wait(progress=False).download(tmp_path / "int8")

    assert (listed["name"], listed["runtimes"]) == ("board", ["onnxruntime"])
    for each in (result, int8):
        assert each.verdict == "met" and each.verified and each.report["hardware"] == f"{listed['hardware']} (board)"
        assert each.report["device_check"] == {"rows": 16, "difference": pytest.approx(0, abs=1e-4), "agrees": True}
    assert [trial.status for trial in converted.trials()] == ["succeeded"]
    assert (int8.folder / "weights.safetensors").read_bytes() == (result.folder / "weights.safetensors").read_bytes()
    assert int8.report["quantisation"]["int8_layers"] and int8.pruned.size_mb < result.pruned.size_mb
    x, y = digits()
    answers = onnxruntime.InferenceSession(int8.folder / "model.onnx").run(None, {"x": x[600:]})[0].argmax(1)
    assert (answers == y[600:]).mean() > 0.9


def test_a_file_that_computes_differently_on_the_device_does_not_meet_its_goal(site, api):
    with timer(site, "faulty", OVERFLOWING):
        wait_for(lambda: "faulty" in str(api.read("/devices")))
        with pytest.raises(prunery.InputError, match="faulty has onnxruntime, and not torch"):
            submit(site, "faulty", runtime="torch")
        report = submit(site, "faulty", trials=1).wait(progress=False).state["best"]

    assert report["shipped"] == "model.onnx" and report["pruned"]["macs"] <= report["dense"]["macs"] / 2
    assert (report["verdict"], report["device_check"]["agrees"]) == ("missed", False)
    assert any("computes differently on the device" in line for line in report["warnings"])


def test_a_job_whose_device_is_away_does_not_take_the_worker_and_can_be_cancelled(site, api):
    greeting = {"session": "a", "hardware": "A board", "runtimes": ["onnxruntime"], "is_new": True}
    checked(api.post("/devices/away", json=greeting))
    checked(api.post("/devices/away", json=greeting | {"session": "b"}))
    refusal(api.get("/devices/away/measurement", params={"session": "a"}), 409, "name_taken")
    wait_for(lambda: "away" not in str(api.read("/devices")))
    job = submit(site, "away")

    assert "away, which is not connected" in job.state["waiting_for"]
    assert [worker["job"] for worker in api.workers()] == [None]
    assert job.cancel().status == "cancelled"


def test_a_timers_token_allows_timing_as_its_own_device_and_nothing_else(site, api):
    paths, secret = api.read(f"{site.url}/openapi.json")["paths"], create_token(site.settings, "pi", timer=True)
    routes = [(method, path) for path in paths.keys() - {"/healthz"} for method in paths[path]]
    with Api(site.url, headers={"Authorization": f"Bearer {secret}"}) as pi:
        for method, path in [
            *routes,
            ("get", "/"),
            ("get", "/openapi.json"),
            ("get", "/api/v1/devices/pi2/measurement"),
        ]:
            refusal(pi.request(method, site.url + path), 403, "timer_only")
        checked(
            pi.post("/devices/pi", json={"session": "a", "hardware": "Pi", "runtimes": ["openvino"], "is_new": True})
        )
        refusal(pi.get(f"/devices/pi/measurements/none/files/{'0' * 64}"), 404, "not_found")
        assert pi.post(f"{site.url}/login", data={"token": secret}).headers["location"] == "/login?failed=1"
    with Api(site.url, headers={"Authorization": f"Bearer {create_token(site.settings, 'eye', True)}"}) as reader:
        refusal(reader.get("/devices/pi/measurement", params={"session": "a"}), 403, "read_only")


def test_the_timer_is_python_3_9(site):
    assert ast.parse((site.settings.home / "timer.py").read_text(), feature_version=(3, 9)).body
