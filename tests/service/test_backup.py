"""The steps of docs/deploying.md, while jobs end and are deleted."""

import re
import shlex
import stat
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from prunery.errors import InputError, ServerError
from service.cli import app
from service.launch import running_server
from service.records import File
from service.state import files
from service.state.backend import open_backend
from service.state.backup import back_up
from service.state.store import Store, sha256_of
from service.uploads import add_file, delete_upload
from tests.service.backends import postgres_programs
from tests.service.client import Api
from tests.service.fake_engine import Script
from tests.service.servers import fake_settings, wait_for
from tests.service.test_uploads import stored

STEPS = (Path(__file__).parents[2] / "docs/deploying.md").read_text().partition("## Backing up")[2]


def documented(program):
    return re.search(rf"^{program} [^#\n]*", STEPS, re.MULTILINE)[0]


def test_a_backup_is_whole_though_a_job_ends_and_another_is_deleted_meanwhile(
    api, deployment, new_settings, tmp_path, monkeypatch
):
    doomed = api.ended(api.submit(Script(salt="doomed"), trials=1, fine_tune=False))
    running = api.submit(Script(salt="running", hang=[3]), trials=4, fine_tune=False)
    wait_for(lambda: [trial["number"] for trial in api.trials(running, "running")] == [3])
    copy = Store.copy

    def end_and_delete_first(*arguments):
        """The database has been saved by now, and no file yet."""
        monkeypatch.setattr(Store, "copy", copy)
        api.post(f"/jobs/{running}/cancel").raise_for_status()
        for path in (f"/jobs/{doomed['id']}", f"/models/{doomed['model']}"):
            api.delete(path).raise_for_status()
        copy(*arguments)

    monkeypatch.setattr(Store, "copy", end_and_delete_first)
    monkeypatch.chdir(tmp_path)
    if deployment.settings.database_url:
        monkeypatch.setenv("PATH", str(postgres_programs()), prepend=":")
    words = shlex.split(documented("prunery"))[1:]
    CliRunner().invoke(app, words, env=deployment.settings.environment(), catch_exceptions=False)
    assert api.get(f"/jobs/{doomed['id']}").status_code == 404
    assert stat.S_IMODE((tmp_path / "backup").stat().st_mode) == 0o700

    restored = new_settings()
    if restored.database_url:
        subprocess.run(documented("pg_restore"), shell=True, env=restored.environment(), check=True)
        Store(restored)._fs.put(str(tmp_path / "backup/store"), restored.storage_url, recursive=True)
    else:
        restored = fake_settings(tmp_path / "user/.prunery")
        restored.home.parent.mkdir()
        subprocess.run(documented("cp"), shell=True, env={"HOME": str(restored.home.parent)}, check=True)
    with running_server(restored, workers=0) as server, Api.of(server) as again:
        assert again.job(running)["status"] == "running"
        assert again.check_files(running) and again.check_files(doomed["id"])

    # The space comes back once the backup is over.
    weights = {file["sha256"] for file in doomed["files"] if file["name"] == "weights.safetensors"}
    wait_for(lambda: not weights & stored(deployment))


@pytest.fixture
def backend(tmp_path):
    with open_backend(fake_settings(tmp_path / "home")) as opened:
        yield opened


def upload(backend, content):
    """Its id, and its object."""
    (path := backend.scratch / content).write_text(content)
    file = File(name="data", size=len(content), sha256=sha256_of(path))
    return add_file(backend, "dataset", path, file), backend.store.folder / file.sha256[:2] / file.sha256


def test_the_hold_of_a_backup_that_died_runs_out(backend, monkeypatch):
    dataset, stored_object = upload(backend, "rows")
    with backend.files.held():
        delete_upload(backend, "dataset", dataset)
        backend.files.collect()
        assert stored_object.exists()

        now = files.now
        monkeypatch.setattr(files, "now", lambda db: now(db) + 2 * files.HOLD_SECONDS)
        backend.files.collect()
        assert not stored_object.exists()


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("rotten")])
def test_a_backup_that_cannot_be_whole_fails_and_leaves_the_last_one(backend, tmp_path, harm):
    upload(backend, "first")
    assert back_up(backend.settings, tmp_path / "backup") == 1
    before = {path: path.read_bytes() for path in (tmp_path / "backup").rglob("*") if path.is_file()}

    harm(upload(backend, "second")[1])
    with pytest.raises(ServerError, match="file store failed"):
        back_up(backend.settings, tmp_path / "backup")
    with pytest.raises(InputError, match="no database"):
        back_up(fake_settings(tmp_path / "misspelt"), tmp_path / "backup")
    with pytest.raises(InputError, match="in use as a home"):
        back_up(backend.settings, backend.settings.home)
    assert {path: path.read_bytes() for path in (tmp_path / "backup").rglob("*") if path.is_file()} == before
