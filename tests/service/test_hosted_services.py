"""The database and the store as organisations run them: behind a pooler, and with narrow credentials."""

import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from sqlalchemy import text

from service.settings import Settings
from service.state.backend import open_database
from service.state.store import Store, StoreError, sha256_of
from tests.service.backends import KEY, LIMITED_KEY, LIMITED_PREFIX, SECRET, PgBouncer, pgbouncer_program
from tests.service.client import Api
from tests.service.servers import Server, fake_settings


@pytest.fixture
def pooled_database(team_services):
    """An empty database behind PgBouncer in its strictest usual mode, where each transaction may change session."""
    if pgbouncer_program() is None:
        pytest.skip("needs pgbouncer")
    postgres = team_services[0]
    with tempfile.TemporaryDirectory() as folder, PgBouncer(postgres, "transaction", Path(folder)) as pooler:
        yield postgres.new_database()["database_url"].replace(f":{postgres.port}/", f":{pooler.port}/")


def test_a_job_runs_through_pgbouncer(pooled_database, tmp_path):
    settings = fake_settings(tmp_path, database_url=pooled_database, lost_after_seconds=17)
    with Server(settings) as server, Api(server.url) as api:
        assert api.ended(api.submit(trials=3))["status"] == "succeeded"
    assert not re.search("unavailable|Waiting for the database|Traceback|again", server.log.read_text())
    with open_database(settings) as database, database.write() as db:
        assert db.scalar(text("SHOW idle_in_transaction_session_timeout")) == "17s"


@pytest.mark.parametrize("is_pooled", [False, True])
def test_processes_that_start_together_migrate_an_empty_database(is_pooled, team_services, tmp_path, request):
    url = request.getfixturevalue("pooled_database") if is_pooled else team_services[0].new_database()["database_url"]

    def count_jobs(_):
        with open_database(Settings(home=tmp_path, database_url=url)) as database, database.read() as db:
            return db.scalar(text("SELECT count(*) FROM jobs"))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_jobs, range(4), timeout=60)) == [0] * 4


def test_credentials_for_one_prefix_are_enough_and_wrong_ones_are_refused(team_services, tmp_path):
    options = team_services[1].options

    def open_store(prefix, **credentials):
        store = Store(Settings(home=tmp_path, storage_url=f"s3://{prefix}", storage_options=options | credentials))
        store.create()
        return store

    open_store(LIMITED_PREFIX)
    store = open_store(LIMITED_PREFIX, key=LIMITED_KEY)
    (tmp_path / "weights").write_bytes(b"weights")
    checksum = sha256_of(tmp_path / "weights")
    store.put(tmp_path / "weights", checksum)
    store.get(checksum, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"weights"
    store.remove(checksum)
    assert not team_services[1].file_system().isfile(f"{LIMITED_PREFIX}/{checksum[:2]}/{checksum}")

    for prefix, credentials in ((LIMITED_PREFIX, {"secret": "wrong"}), ("shared/other", {"key": LIMITED_KEY})):
        with pytest.raises(StoreError, match="PermissionError"):
            open_store(prefix, **credentials)


@pytest.mark.parametrize(
    ("variable", "options", "constraint"),
    [
        ("eu-west-2", {}, ["eu-west-2"]),
        ("eu-west-2", {"client_kwargs": {"region_name": "ap-south-1"}}, ["ap-south-1"]),
        ("eu-west-2", {"client_kwargs": {"region_name": "us-east-1"}}, []),
    ],
)
def test_a_bucket_is_made_in_the_clients_region(variable, options, constraint, tmp_path, monkeypatch):
    """SeaweedFS ignores the region, so this looks at the request."""
    bodies = []

    class NoBuckets(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            bodies.extend([body] if self.command == "PUT" else [])
            self.send_response(200 if self.command == "PUT" else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD = do_PUT = answer

    monkeypatch.setenv("AWS_DEFAULT_REGION", variable)
    with HTTPServer(("127.0.0.1", 0), NoBuckets) as s3:
        threading.Thread(target=s3.serve_forever, args=(0.01,), daemon=True).start()
        options = options | {"endpoint_url": f"http://127.0.0.1:{s3.server_port}", "key": KEY, "secret": SECRET}
        try:
            Store(Settings(home=tmp_path, storage_url="s3://new/prefix", storage_options=options)).create()
        finally:
            s3.shutdown()
    assert [re.findall("<LocationConstraint>(.*?)<", body) for body in bodies] == [constraint]
