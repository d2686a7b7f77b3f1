"""`run` without a server: its job ends with it, it leaves other jobs alone, and a full disk loses no result."""

import json
import os
import pty
import shlex
import signal
import sqlite3
import sys
import time
from contextlib import closing

import pytest

from tests.service.cli.test_run import PRUNERY, RUN
from tests.service.client import Api
from tests.service.fake_engine import Script
from tests.service.servers import Program, Server, fake_settings, wait_for


def rows(home, query):
    with closing(sqlite3.connect(home / "prunery.db", timeout=60)) as connection:
        return connection.execute(query).fetchall()


@pytest.fixture
def hanging(folder):
    """A model whose second trial never ends."""
    (folder / "model.pt2").write_text(Script(hang=[1]).model_dump_json())


def test_a_job_ends_with_its_terminal_and_its_best_model_is_written(folder, hanging):
    ours, theirs = pty.openpty()
    # As a terminal starts its shell: closing it sends SIGHUP, and every write to it fails from then on.
    login = "import os, sys; os.login_tty(os.open(sys.argv[1], os.O_RDWR)); os.execv(sys.argv[2], sys.argv[2:])"
    command = [sys.executable, "-c", login, os.ttyname(theirs), PRUNERY, *RUN]
    with Program(command, folder / "log", env=fake_settings(folder / "home").environment()) as run:
        screen = b""
        while b"Trial 1" not in screen:
            screen += os.read(ours, 4096)
        os.close(ours)
        os.close(theirs)
        assert run.process.wait(90) == 1
    assert rows(folder / "home", "SELECT status FROM jobs") == [("cancelled",)]
    assert json.loads((folder / "out" / "report.json").read_text())["trial"] == 0


def test_repeated_signals_on_a_full_disk_still_end_the_job_and_write_its_best(folder, hanging, disk):
    home = disk.folder / "home"
    with Program([PRUNERY, *RUN], folder / "log", env=fake_settings(home).environment()) as run:
        wait_for(lambda: "Trial 1" in run.log.read_text())
        wait_for(lambda: disk.fill() or "The disk is full" in run.log.read_text())
        # `timeout` signals the command, and then its whole group.
        for _ in range(5):
            run.process.send_signal(signal.SIGTERM)
            time.sleep(0.005)
        assert run.process.wait(90) == 1
    assert "best model so far" in run.log.read_text() and (folder / "out" / "model.pt2").exists()
    disk.free()
    assert rows(home, "SELECT status FROM jobs") == [("cancelled",)]


def test_it_serves_only_its_own_job_on_a_home_that_is_being_served(cli, folder, monkeypatch):
    settings = fake_settings(folder / "home")
    monkeypatch.setenv("PRUNERY_ENGINE", settings.engine)
    with Server(settings, workers=0) as server, Api(server.url) as api:
        other = api.submit()
        ran = cli(*RUN, "--trials", 2, "--macs", 0.9, "--no-fine-tune", "--json")
        assert (ran.code, api.job(json.loads(ran.out)["job"])["status"]) == (0, "succeeded")
        untouched = api.job(other)
        assert (untouched["status"], untouched["stage"]) == ("queued", "waiting")
        assert api.read(f"/models/{untouched['model']}")["status"] == "analysing"
    assert rows(settings.home, "SELECT name FROM queues") == [("jobs",)]


def test_a_result_that_does_not_fit_comes_with_the_command_that_fetches_it(cli, fake_server, disk):
    out = disk.folder / "my results"
    disk.fill()
    ran = cli(*RUN, "--out", out, "--trials", 1, "--no-fine-tune", "--server", fake_server)
    assert ran.code == 1 and f"The disk is full: a file in {out}" in ran.err and not out.exists()

    disk.free()
    program, *again = shlex.split(ran.err.splitlines()[-1])
    assert (program, cli(*again).code) == ("prunery", 0) and (out / "model.pt2").exists()
