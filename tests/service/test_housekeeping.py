"""Converting, deleting and cleaning, and what jobs share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from service.state.backend import open_backend
from tests.service.client import checked, refusal
from tests.service.fake_engine import Script
from tests.service.servers import fake_settings, wait_for


def stored(deployment):
    with open_backend(deployment.settings) as backend:
        return {Path(key).name for key in backend.store._fs.find(backend.store._root)}


def test_a_conversion_has_the_weights_of_the_trial_asked_for_and_outlasts_its_job(api):
    job = api.ended(api.submit(Script(salt="convert"), trials=6))
    other = next(each for each in api.trials(job["id"]) if each["files"] and each["number"] != job["best"]["trial"])
    weights = [
        api.get(f"/jobs/{job['id']}/{at}/weights.safetensors").text for at in ("best", f"trials/{other['number']}")
    ]
    path, wanted = f"/jobs/{job['id']}/convert", {"runtime": "openvino"}
    made = [checked(api.post(path, json=wanted | more), 202)["id"] for more in ({}, {"trial": other["number"]})]
    refusal(api.post(path, json={"runtime": "torch", "precision": "int8"}), 422, "invalid_spec")
    refusal(api.post(path, json={"runtime": "tflite"}), 422, "invalid_request")
    refusal(api.post(path, json=wanted | {"trial": 99}), 404, "not_found")
    api.delete(f"/jobs/{job['id']}", params={"uploads": True})

    for job_id, expected in zip(made, weights, strict=True):
        ended = api.ended(job_id)
        assert (ended["status"], ended["best"]["shipped"], ended["best"]["verified"]) == (
            "succeeded",
            "model.xml",
            True,
        )
        assert api.get(f"/jobs/{job_id}/best/weights.safetensors").text == expected and api.check_files(job_id)
    assert weights[0] != weights[1] and ended["converted_from"] == {"job": job["id"], "trial": other["number"]}
    refusal(api.post(f"/jobs/{job_id}/extend", json={"trials": 1}), 409, "no_search")


def test_a_second_job_on_equal_files_begins_its_search_at_once(api):
    def prepared(**more):
        job_id = api.ended(api.submit(Script(salt="again"), **{"goal": {"macs": 0.5}} | more))["id"]
        assert api.job(job_id)["status"] == "succeeded"
        return job_id, "Prepared on cpu." in api.log(job_id)

    (first, was_prepared), (second, again) = prepared(), prepared(goal={"macs": 0.3})
    api.delete(f"/jobs/{first}", params={"uploads": True})
    api.post(f"/jobs/{second}/extend", json={"trials": 1})

    assert was_prepared and not again and api.ended(second)["status"] == "succeeded"
    for other in (
        {"seed": 1},
        {"goal": {"macs": 0.5, "max_drop": 1}},
        {"latency": {"batch": 2}},
        {"goal": {"macs": 1e-6}},
    ):
        assert prepared(**other)[1], other


def test_cleaning_frees_what_it_said_and_leaves_what_a_running_job_shares(api, deployment):
    checked(api.post("/jobs/clean", json={"older_than_days": 0}))
    before, request = stored(deployment), api.request_for(Script(salt="clean"))
    old = [
        api.ended(job_id)["id"]
        for job_id in (api.post("/jobs", json=request).json()["id"], api.submit(Script(salt="own")))
    ]
    waiting = checked(api.post("/jobs", json=request | {"device": "absent"}), 202)["id"]

    assert checked(api.post("/jobs/clean", json={"older_than_days": 1}))["jobs"] == {}
    said = checked(api.post("/jobs/clean", json={"older_than_days": 0, "dry_run": True}))
    assert set(said["jobs"]) == set(old) and len(said["uploads"]) == 2 and said["freed_bytes"] > 1000
    assert all(map(api.check_files, old))
    assert checked(api.post("/jobs/clean", json={"older_than_days": 0})) == said | {"dry_run": False}
    assert api.job(waiting)["status"] == "queued" and api.read(f"/models/{request['model']}")["status"] == "ready"
    assert len(stored(deployment) - before) == 2
    api.delete(f"/jobs/{waiting}", params={"uploads": True})
    wait_for(lambda: stored(deployment) <= before)


@pytest.mark.parametrize("last", [["delete"], ["clean", "--older-than", "0"]])
def test_the_commands_extend_convert_and_empty_a_home(last, tmp_path):
    environment = fake_settings(tmp_path / "home").environment() | {"PYTHONPATH": os.pathsep.join(sys.path)}

    def prunery(*arguments):
        command = [Path(sys.executable).with_name("prunery"), *map(str, arguments), "--json"]
        ran = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path)
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)

    def size():
        return sum(file.stat().st_size for file in (tmp_path / "home").rglob("*") if file.is_file())

    (tmp_path / "m.pt2").write_text(Script(salt="x" * 500_000).model_dump_json())
    (tmp_path / "d.npz").write_text("rows")
    assert prunery("jobs") == []
    empty = size()
    job = prunery("run", "m.pt2", "--data", "d.npz", "--trials", 2, "--no-fine-tune", "--out", "out")["job"]
    if last != ["delete"]:
        assert prunery("extend", job, "--trials", 2)["progress"]["trials_finished"] == 4
        assert prunery("convert", job, "--runtime", "openvino", "--out", "other")["shipped"] == "model.xml"
    assert size() > empty + 2e6
    prunery(*last, *[job] * (last == ["delete"]))

    assert size() < empty + 1e6 and not [file for file in (tmp_path / "home" / "store").rglob("*") if file.is_file()]
