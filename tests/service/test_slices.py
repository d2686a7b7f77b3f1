"""A long fine-tune loses little to a crash or a cancel, and lets other jobs through."""

import os
import re
import signal

from sqlalchemy import select

from search.records import STATE_FILE
from service.state.backend import open_database
from service.state.tables import FileRow
from tests.service.client import Api, checked
from tests.service.fake_engine import Script
from tests.service.servers import Server, fake_settings, wait_for

ONE_FINALIST = {"goal": {"macs": 0.6}}


def slices_begun(api, job_id):
    """The process of each."""
    return [int(found[1]) for line in api.log(job_id) if (found := re.search(r"rung 2, .* process (\d+)", line))]


def test_a_killed_fine_tune_resumes_within_its_budget_and_keeps_one_checkpoint(tmp_path):
    with Server(fake_settings(tmp_path)) as server, Api(server.url) as api, open_database(server.settings) as database:
        # Slow trials leave the time to a single one, and the fake checks that each slice gets the state before it.
        job_id = api.submit(Script(seconds=1.5), budget={"minutes": 0.5}, **ONE_FINALIST)
        wait_for(lambda: len(slices_begun(api, job_id)) == 2)
        assert api.job(job_id)["best"]["trial"] in [
            trial["number"] for trial in api.trials(job_id) if trial["rung"] == 2
        ]
        assert STATE_FILE not in str(api.job(job_id)["files"]) + str(api.trials(job_id))
        wait_for(lambda: api.job(job_id)["elapsed_seconds"] > 25)
        os.kill(slices_begun(api, job_id)[-1], signal.SIGKILL)
        job = api.ended(job_id)

        assert job["status"] == "succeeded" and 29 < job["elapsed_seconds"] < 34
        assert len(set(slices_begun(api, job_id))) == 2
        with database.read() as db:
            kept = db.scalars(select(FileRow.name).where(FileRow.owner_id.is_not(None))).all()
        assert STATE_FILE not in kept
        assert kept.count("recipe.json") <= 2 + sum(bool(trial["files"]) for trial in api.trials(job_id))


def test_cancel_keeps_the_progress_and_extend_carries_on_from_it(api):
    job_id = api.submit(Script(seconds=2), budget={"trials": 1}, **ONE_FINALIST)
    repaired = wait_for(lambda: slices_begun(api, job_id) and api.job(job_id)["best"])

    job = checked(api.post(f"/jobs/{job_id}/cancel"))
    assert job["status"] == "cancelled"
    assert job["best"]["drop"] < repaired["drop"]
    assert api.check_files(job_id) and STATE_FILE not in str(job["files"])

    checked(api.post(f"/jobs/{job_id}/extend", json={"minutes": 0.07}), 202)
    assert api.ended(job_id)["best"]["drop"] < job["best"]["drop"]
    assert [re.search(r"after (\d) steps", line)[1] for line in api.log(job_id) if "scores" in line] == ["1", "2"]


def test_cancel_keeps_the_state_of_a_fine_tune_that_is_not_the_leader(tmp_path):
    """An extension by just the time that was left goes on with every fine-tune of the round."""
    with Server(fake_settings(tmp_path)) as server, Api(server.url) as api, open_database(server.settings) as database:
        job_id = api.submit(Script(tuning_seconds=60), budget={"trials": 3}, **ONE_FINALIST)
        wait_for(lambda: "rung 1" in " ".join(api.log(job_id)))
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


def test_a_job_behind_a_fine_tune_says_so_and_gets_its_turn(api):
    long = api.submit(Script(seconds=1), budget={"trials": 1}, **ONE_FINALIST)
    short = api.submit(trials=3, fine_tune=False)

    assert "its turn" in wait_for(lambda: api.job(short)["waiting_for"])
    assert api.ended(short)["waiting_for"] is None
    assert api.ended(long)["status"] == "succeeded"
