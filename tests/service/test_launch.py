import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from prunery.errors import InputError, ServerError
from service.launch import running_server, serve, work
from service.settings import Settings
from service.state.backend import open_backend, open_database
from service.state.scratch import scratch_folder
from service.state.store import StoreError, store_errors
from tests.service.client import Api
from tests.service.fake_engine import Script
from tests.service.servers import Server, fake_settings, is_alive, wait_for


def test_a_private_server_leaves_nothing_behind_and_a_trial_has_a_time_limit(tmp_path, monkeypatch):
    for name in ("search", "service", "pruning"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the working directory is on the path')")
    monkeypatch.chdir(tmp_path)
    with running_server(fake_settings(tmp_path / "home")) as server, Api.of(server) as api:
        job_id = api.submit(Script(hang=[1, 2]), trials=2)
        wait_for(lambda: len(api.trials(job_id)) == 2)
        worker = psutil.Process(api.workers()[0]["pid"])
        family = [worker, *worker.children(recursive=True)]
    wait_for(lambda: not any(map(is_alive, family)))
    assert not list((tmp_path / "home" / "scratch").iterdir())

    # The limit comes only now, when the next step is one that hangs. On a busy machine any step could pass it.
    with Server(fake_settings(tmp_path / "home", max_step_seconds=0.5)) as server, Api(server.url) as api:
        api.post(f"/jobs/{job_id}/extend", json={"trials": 1}).raise_for_status()
        (failed,) = wait_for(lambda: api.trials(job_id, "failed"))
        assert (failed["number"], failed["error"]["code"]) == (2, "time_limit")


def test_a_worker_that_cannot_start_is_reported(tmp_path):
    settings = fake_settings(tmp_path, engine="absent")
    with pytest.raises(ServerError, match="No module named 'absent'"), running_server(settings):
        pass


@pytest.mark.parametrize(
    ("module", "too_slow"),
    [
        ("service.cli", {"torch", "onnxruntime", "optuna", "scipy", "sqlalchemy", "fastapi"}),
        ("service.api.app", {"torch", "onnxruntime", "optuna", "scipy"}),
        ("service.workers.worker", {"torch", "onnxruntime", "fastapi"}),
    ],
)
def test_starting_up_and_checking_a_spec_import_no_more_than_they_need(module, too_slow):
    check = "search.spec.JobSpec(latency={'runtime': 'onnxruntime'})"
    script = f"import sys, search.spec, {module}; {check}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert module in loaded
    assert too_slow.isdisjoint(loaded)


def test_a_busy_port_and_an_unknown_device_are_bad_input(tmp_path, monkeypatch):
    monkeypatch.setattr("service.launch.configure_logs", lambda settings: None)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="--port"):
        serve(fake_settings(tmp_path, port=taken.getsockname()[1]))
    with pytest.raises(InputError, match="cuda:N"):
        work(fake_settings(tmp_path), "gpu")


@pytest.mark.parametrize(
    ("variable", "value"),
    [("PORT", "many"), ("STORAGE_OPTIONS", "{"), ("DATABASE_URL", "mysql://db/x"), ("STORAGE_URL", "ftp://files/x")],
)
def test_a_bad_setting_is_named(tmp_path, monkeypatch, variable, value):
    monkeypatch.setenv(f"PRUNERY_{variable}", value)
    with pytest.raises(InputError, match=f"(?i){variable}"), open_backend(Settings.load(home=tmp_path)):
        pass


def test_a_database_from_a_later_version_is_left_alone(tmp_path):
    with open_database(Settings(home=tmp_path)):
        pass
    with closing(sqlite3.connect(tmp_path / "prunery.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(ServerError, match="later version"), open_database(Settings(home=tmp_path)):
        pass


def test_scratch_of_the_dead_goes_and_that_of_the_living_stays(tmp_path):
    with scratch_folder(tmp_path) as living:
        (tmp_path / "scratch" / "dead").mkdir()
        with scratch_folder(tmp_path) as new:
            assert set((tmp_path / "scratch").iterdir()) == {living, new}


def test_scratch_of_another_host_stays_though_its_lock_cannot_be_seen(tmp_path, monkeypatch):
    with monkeypatch.context() as nfs:
        nfs.setattr(socket, "gethostname", lambda: "another-host")
        nfs.setattr("fcntl.flock", lambda descriptor, how: None)
        with scratch_folder(tmp_path) as theirs:
            nfs.undo()
            with scratch_folder(tmp_path):
                assert theirs.exists()


def test_a_compute_process_is_replaced_where_a_zombies_group_cannot_be_signalled():
    script = """
        import os, threading
        from service.settings import Settings
        from service.workers.supervisor import ComputeProcess

        def killpg_as_on_macos(group, number):
            raise PermissionError(1, "Operation not permitted")

        os.killpg = killpg_as_on_macos
        compute = ComputeProcess(Settings(engine="tests.service.fake_engine"), "cpu")
        for _ in range(2):
            print(*compute.call("describe_hardware", {}, 60, threading.Event()))
            compute.stop()
    """
    assert subprocess.check_output([sys.executable, "-c", dedent(script)], text=True).split() == ["cpu", "cpu"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named():
    with pytest.raises(StoreError, match="lack of space"), store_errors():
        Path("/dev/full").write_bytes(b"weights")
