"""A long fine-tune loses little to a crash or a cancel, and lets other jobs through."""

import os
import re
import signal

from sqlalchemy import select

from search.records import STATE_FILE
from service.jobs.rows import lock_job
from service.state.backend import open_database
from service.state.tables import FileRow
from tests.service.client import Api, checked
from tests.service.fake_engine import Script
from tests.service.gated_engine import Gate, gated_settings
from tests.service.servers import Server, fake_settings, wait_for

ONE_FINE_TUNE = {"goal": {"macs": 0.6}}
DAY_MINUTES = 24 * 60


def use_up_budget(database, job_id):
    """The budgets here are so long that no machine's slowness counts. This moves the job's clock to the end."""
    with database.write() as db:
        job = lock_job(db, job_id)
        job.elapsed = 60 * job.spec["budget"]["minutes"]


def test_a_killed_fine_tune_resumes_within_its_budget_and_keeps_one_checkpoint(tmp_path):
    gate = Gate(tmp_path)
    with Server(gated_settings(tmp_path)) as server, Api(server.url) as api, open_database(server.settings) as database:
        # Minutes that are added go to the fine-tune under way. The fake checks that a slice gets the state before it.
        job_id = api.submit(gate.script, budget={"trials": 1}, **ONE_FINE_TUNE)
        gate.arrival(0)
        checked(api.post(f"/jobs/{job_id}/cancel"))
        checked(api.post(f"/jobs/{job_id}/extend", json={"minutes": DAY_MINUTES}), 202)
        first = gate.arrival(1)
        assert first["kind"] == "train" and 0.9 < first["seconds"] / (60 * DAY_MINUTES) <= 1
        gate.let_through(first["index"])
        killed = gate.arrival(2)
        assert api.job(job_id)["best"]["trial"] in [
            trial["number"] for trial in api.trials(job_id) if trial["fine_tuned"]
        ]
        assert STATE_FILE not in str(api.job(job_id)["files"]) + str(api.trials(job_id))
        use_up_budget(database, job_id)
        os.kill(killed["pid"], signal.SIGKILL)
        gate.arrival(3)
        gate.open()
        job = api.ended(job_id)

        assert job["status"] == "succeeded"
        (again,) = gate.arrivals()[3:]
        assert again["pid"] != killed["pid"] and again["slice"] == killed["slice"]
        assert killed["slice"]["resumes"] == first["index"] and killed["seconds"] > 0 == again["seconds"]
        with database.read() as db:
            kept = db.scalars(select(FileRow.name).where(FileRow.owner_id.is_not(None))).all()
        assert STATE_FILE not in kept
        assert kept.count("recipe.json") <= 2 + sum(bool(trial["files"]) for trial in api.trials(job_id))


def test_cancel_keeps_the_progress_and_extend_carries_on_from_it(api, deployment, tmp_path):
    gate = Gate(tmp_path)
    job_id = api.submit(gate.script.model_copy(update={"tuning_seconds": 600}), budget={"trials": 1}, **ONE_FINE_TUNE)
    stopped, repaired = gate.arrival(0), api.job(job_id)["best"]

    job = checked(api.post(f"/jobs/{job_id}/cancel"))
    assert job["status"] == "cancelled"
    assert job["best"]["drop"] < repaired["drop"]
    assert api.check_files(job_id) and STATE_FILE not in str(job["files"])

    checked(api.post(f"/jobs/{job_id}/extend", json={"minutes": DAY_MINUTES}), 202)
    assert gate.arrival(1)["slice"]["resumes"] == stopped["index"]
    with open_database(deployment.settings) as database:
        use_up_budget(database, job_id)
    gate.open()
    assert api.ended(job_id)["best"]["drop"] < job["best"]["drop"]
    assert [re.search(r"after (\d) steps", line)[1] for line in api.log(job_id) if "scores" in line] == ["1", "2", "3"]


def test_cancel_keeps_the_state_of_a_fine_tune_among_several_trials(tmp_path):
    """An extension by just the time that was left goes on with every fine-tune of the round."""
    with Server(fake_settings(tmp_path)) as server, Api(server.url) as api, open_database(server.settings) as database:
        job_id = api.submit(Script(tuning_seconds=600), budget={"trials": 3}, **ONE_FINE_TUNE)
        wait_for(lambda: ", train," in " ".join(api.log(job_id)))
        assert checked(api.post(f"/jobs/{job_id}/cancel"))["status"] == "cancelled"
        with database.read() as db:
            assert STATE_FILE in db.scalars(select(FileRow.name).where(FileRow.owner_id.is_not(None))).all()


def test_a_verified_result_outlasts_an_extension_that_is_cancelled(api):
    job_id = api.submit(Script(hang=[4], groups=8), trials=1, fine_tune=False, goal={"max_drop": 7})
    verified = api.ended(job_id)
    checked(api.post(f"/jobs/{job_id}/extend", json={"trials": 4}), 202)
    wait_for(lambda: [trial["number"] for trial in api.trials(job_id, "running")] == [4])
    job = checked(api.post(f"/jobs/{job_id}/cancel"))

    leaders = [trial for trial in api.trials(job_id, "succeeded") if trial["goal_met"] and trial["files"]]
    assert max(trial["speedup"] for trial in leaders) > verified["best"]["speedup"]
    assert (job["status"], job["best"], job["files"]) == ("cancelled", verified["best"], verified["files"])
    assert api.check_files(job_id)


def test_a_job_behind_a_fine_tune_says_so_and_gets_its_turn(api, tmp_path):
    gate = Gate(tmp_path)
    long = api.submit(gate.script, budget={"trials": 1}, **ONE_FINE_TUNE)
    assert gate.arrival(0)["kind"] == "train"
    short = api.submit(trials=3, fine_tune=False)

    assert "its turn" in wait_for(lambda: api.job(short)["waiting_for"])
    gate.open()
    assert api.ended(short)["waiting_for"] is None
    assert api.ended(long)["status"] == "succeeded"
