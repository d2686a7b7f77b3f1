import json

import pytest
from alembic import command
from sqlalchemy import select, text

import prunery
from service.jobs.history import read_history
from service.jobs.idempotency import earlier_job
from service.refusals import Refusal
from service.schemas import JobRequest
from service.state.backend import open_database
from service.state.database import Database, alembic_config
from service.state.tables import JobRow, WorkerRow
from tests.service.brief_engine import brief_settings
from tests.service.client import Api
from tests.service.homes import TinyNet, accuracy, describe_job, restore_home
from tests.service.servers import Server
from tests.service.snapshots import INTERFACE, STORED, interface

# The stored model scores about 93 on digits that it has not seen, and a model with misplaced weights about 10.
LEAST_ACCURACY = 80


def test_the_public_interfaces_keep_their_promises(tmp_path, fake_server):
    broken = set(INTERFACE.read_text().splitlines()) - interface(tmp_path, fake_server)
    assert not broken, "If these are meant to go, run: python -m tests.service.snapshots interface"


def test_the_migrations_build_the_tables(new_settings):
    with open_database(new_settings()) as database, database.write() as db:
        command.check(alembic_config(db))


def test_a_worker_from_before_runtimes_were_recorded_has_the_two_of_that_time(new_settings):
    settings = new_settings()
    settings.home.mkdir(exist_ok=True)
    first = Database(settings, connections=1)
    with first.write() as db:
        command.upgrade(alembic_config(db), "0001")
        columns = "id, host, pid_space, pid, device, hardware, queue, started_at, seen_at, lost_at"
        db.execute(text(f"INSERT INTO workers ({columns}) VALUES ('w', 'h', 'h', 1, 'cpu', '{{}}', 'q', 0, 0, 0)"))
    first.engine.dispose()
    with open_database(settings) as database, database.read() as db:
        assert db.get_one(WorkerRow, "w").usable_runtimes == ["onnxruntime", "torch"]


@pytest.fixture(params=sorted(STORED.glob("home-*")), ids=lambda path: path.name)
def earlier(request, tmp_path):
    """The settings, the token and the jobs of a home that a release wrote."""
    restore_home(request.param, tmp_path / "home")
    facts = json.loads((request.param / "facts.json").read_text())
    for trial in (trial for job in facts["jobs"].values() for trial in job["trials"] if "rung" in trial):
        trial["fine_tuned"] = trial.pop("rung") > 0 and trial["metric"] is not None
    return brief_settings(tmp_path / "home", require_token=True), facts["token"], facts["jobs"]


def leaves(value, path=""):
    """Every plain value by its path. A later version may add paths."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: leaf for key, item in items for inner, leaf in leaves(item, f"{path}/{key}").items()}


def test_an_earlier_home_keeps_its_figures_and_files(earlier, tmp_path):
    settings, token, jobs = earlier
    with Server(settings, workers=0) as server:
        with Api(server.url) as stranger:
            assert stranger.get("/jobs").status_code == 401
        with Api(server.url, headers={"Authorization": f"Bearer {token}"}) as api:
            found = leaves({state: describe_job(api, job["id"]) for state, job in jobs.items()})
        assert {path: found.get(path, "missing") for path in leaves(jobs)} == leaves(jobs)
        with prunery.Client(server.url, token=token) as client:
            result = client.job(jobs["finished"]["id"]).download(tmp_path / "result")

    report = jobs["finished"]["report"]
    assert result.verified and result.report["format_version"] == 1
    assert (result.pruned.metric, result.speedup) == (report["pruned"]["metric"], report["speedup"])
    resized = prunery.apply_recipe(TinyNet().eval(), result.folder)
    assert sum(weight.numel() for weight in resized.parameters()) == report["pruned"]["params"]
    assert accuracy(resized) > LEAST_ACCURACY
    assert accuracy(prunery.load(result.folder)) > LEAST_ACCURACY


def test_an_earlier_job_keeps_its_costs_and_its_idempotency_key(earlier):
    with open_database(earlier[0]) as database, database.read() as db:
        for job in db.scalars(select(JobRow)):
            history, request = read_history(db, job), JobRequest(**job.spec, model=job.model_id, dataset=job.dataset_id)
            costs, ended = history.preparation.space.costs, [run for run in history.runs if run.outcome]

            assert ended and all(costs.count("macs", run.step.plan) == run.outcome.macs for run in ended)
            assert all(costs.count("params", run.step.plan) == run.outcome.params for run in ended)
            assert earlier_job(db, job.idempotency_key, request) == job.id
            with pytest.raises(Refusal, match="different request"):
                earlier_job(db, job.idempotency_key, request.model_copy(update={"seed": 7}))


def test_the_jobs_of_an_earlier_home_go_on(earlier, tmp_path):
    settings, token, jobs = earlier
    with Server(settings) as server, prunery.Client(server.url, token=token) as client:
        finished = client.job(jobs["finished"]["id"])
        old_report = finished.download(tmp_path / "old").report
        finished.extend(trials=1)
        ended = {state: client.job(job["id"]).wait(progress=False) for state, job in jobs.items()}
        results = {state: job.download(tmp_path / state) for state, job in ended.items()}
        with Api(server.url, headers={"Authorization": f"Bearer {token}"}) as api:
            trials = {state: api.trials(job.id) for state, job in ended.items()}
            logs = {state: api.log(job.id) for state, job in ended.items()}

    for state, result in results.items():
        assert ended[state].status == "succeeded" and result.verified, state
        # A job survives a failed trial or fine-tune, so its success alone shows little.
        assert all(trial["status"] == "succeeded" and not trial["error"] for trial in trials[state]), logs[state]
        for stored, trial in zip(jobs[state]["trials"], trials[state], strict=False):
            assert (trial["widths"], trial["dropped"]) == (stored["widths"], stored["dropped"]), state
        assert accuracy(prunery.load(result.folder)) > LEAST_ACCURACY, state
    for state in ("finished", "between trials"):
        assert len(trials[state]) > len(jobs[state]["trials"]), state
    assert trials["fine-tuning"][results["fine-tuning"].trial]["fine_tuned"]
    lost_fields = leaves(old_report | {"warnings": []}).keys() - leaves(results["finished"].report).keys()
    assert not lost_fields
