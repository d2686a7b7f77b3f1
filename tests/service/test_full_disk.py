"""A home on a disk that is really full."""

import os
import sqlite3

import pytest
import sqlalchemy as sa

from prunery.errors import InputError, ServerError
from service.failures import failure_of
from service.launch import running_server, work
from service.state.backend import open_database
from service.tokens import create_token
from tests.service.client import Api, checked, refusal
from tests.service.fake_engine import Script
from tests.service.gated_engine import Gate, gated_settings
from tests.service.servers import Server, fake_settings, wait_for


def fill_log_too(disk, settings):
    """SQLite reuses its log, so writes go on for a while on a full disk. Emptying it first ends them at once."""
    while True:
        with sqlite3.connect(settings.home / "prunery.db", timeout=60) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        connection.close()
        disk.fill()
        if (settings.home / "prunery.db-wal").stat().st_size < 2**14:
            return
        disk.free()


def test_a_server_says_that_the_disk_is_full_and_carries_on_once_something_is_deleted(disk, tmp_path):
    settings, gate = gated_settings(disk.folder / "home"), Gate(tmp_path)
    server = Server(settings)
    server.log = disk.folder.with_name("server.log")
    with server, Api(server.url) as api:
        request = api.request_for(Script(salt="old"), trials=1) | {"dataset": api.upload("dataset", os.urandom(2**23))}
        old = api.ended(checked(api.post("/jobs", json=request), 202)["id"])["id"]
        running = api.submit(gate.script, trials=4, fine_tune=False)
        doomed = api.submit(device="absent")
        gate.arrival(0)
        fill_log_too(disk, settings)
        gate.open()

        assert "The disk is full" in api.job(running)["waiting_for"]
        for response in (
            api.get(f"{api.root}/healthz"),
            api.post("/jobs", json=request),
            api.post("/datasets", files={"file": ("data.npz", bytes(2**20))}),
        ):
            assert "The disk is full" in refusal(response, 507, "storage_full")["detail"]
        assert api.check_files(old)
        assert checked(api.post(f"/jobs/{doomed}/cancel"))["status"] == "cancelled"

        for path in (f"/jobs/{old}", f"/datasets/{request['dataset']}"):
            disk.fill()
            assert api.delete(path).status_code == 204
        wait_for(lambda: api.get(f"{api.root}/healthz").is_success)
        assert api.ended(running)["status"] == "succeeded"
        assert len(api.trials(running, "succeeded")) == 4 and api.check_files(running)


def test_cancel_does_not_wait_for_a_fine_tune_that_has_nowhere_to_save(disk, tmp_path):
    server, gate = Server(gated_settings(disk.folder / "home")), Gate(tmp_path)
    server.log = disk.folder.with_name("server.log")
    with server, Api(server.url) as api:
        job_id = api.submit(gate.script, trials=1, goal={"macs": 0.6})
        assert gate.arrival(0)["kind"] == "train"
        fill_log_too(disk, server.settings)

        job = checked(api.post(f"/jobs/{job_id}/cancel"))
        assert job["status"] == "cancelled" and api.check_files(job_id)
        assert "Saving what the fine-tune" not in " ".join(api.log(job_id))
        disk.free()


def test_only_what_can_work_starts_on_a_full_disk(disk, monkeypatch):
    monkeypatch.setattr("service.launch.configure_logs", lambda settings: None)
    settings = fake_settings(disk.folder / "home")
    with running_server(settings, workers=0) as server, Api.of(server) as api:
        dataset = api.upload("dataset", os.urandom(2**20))
    disk.fill()

    for start in (lambda: work(settings), running_server(settings).__enter__):
        with pytest.raises(ServerError, match=f"The disk is full.*{settings.home}"):
            start()
    with pytest.raises(ServerError, match="The disk is full"), open_database(fake_settings(disk.folder / "new")):
        pass
    assert create_token(settings, "cleaner")
    with running_server(settings, workers=0) as server, Api.of(server) as api:
        refusal(api.get(f"{api.root}/healthz"), 507, "storage_full")
        assert api.delete(f"/datasets/{dataset}").status_code == 204
        assert api.get(f"{api.root}/healthz").status_code == 200


def test_a_full_disk_is_recognised_however_it_is_reported(disk):
    import numpy as np
    from safetensors.numpy import save_file

    def blame_the_input():
        try:
            (disk.folder / "unpacked").write_bytes(b"rows")
        except OSError as error:
            raise InputError("damaged", "The archive is damaged.", "Pack it again.") from error

    def write_a_row():
        with sa.create_engine(f"sqlite:///{disk.folder}/rows.db", poolclass=sa.NullPool).begin() as connection:
            connection.exec_driver_sql("CREATE TABLE rows (x)")

    disk.fill()
    for write in (blame_the_input, write_a_row, lambda: save_file({"x": np.ones(9)}, disk.folder / "weights")):
        with pytest.raises(Exception) as raised:
            write()
        assert failure_of(raised.value)["code"] == "storage_full", raised.value
    assert failure_of(InputError("bad_label", "No space left on device is no label.", "Fix it."))["code"] == "bad_label"
