"""The same service tests run on SQLite with a folder, and on PostgreSQL with S3."""

import pytest

from tests.service.backends import missing_programs, postgres_and_s3
from tests.service.client import Api
from tests.service.full_disk import CannotMount, small_disk
from tests.service.gated_engine import gated_settings
from tests.service.servers import Server


@pytest.fixture(scope="session")
def team_services():
    """A running PostgreSQL and a running S3 server."""
    if missing := missing_programs():
        pytest.skip(f"needs {' and '.join(missing)}")
    with postgres_and_s3() as services:
        yield services


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def new_settings(request, tmp_path_factory):
    """Makes the settings of an empty deployment with the fake engine."""
    team = request.getfixturevalue("team_services") if request.param == "postgres" else None

    def make(**more):
        shared = team[0].new_database() | team[1].new_store() if team else {}
        return gated_settings(tmp_path_factory.mktemp("home"), **shared | more)

    return make


@pytest.fixture(scope="module")
def deployment(new_settings):
    with Server(new_settings(max_upload_bytes=40 * 2**20, max_compute_bytes=300 * 2**20)) as running:
        yield running


@pytest.fixture
def api(deployment):
    with Api(deployment.url) as client:
        yield client
        for status in ("queued", "running"):
            for job in client.read("/jobs", status=status)["items"]:
                client.post(f"/jobs/{job['id']}/cancel")


@pytest.fixture
def disk(tmp_path):
    """A small disk of the test's own, which it can fill."""
    try:
        with small_disk(tmp_path / "disk") as mounted:
            yield mounted
    except CannotMount as error:
        pytest.skip(f"needs to mount a tmpfs: {error}")
