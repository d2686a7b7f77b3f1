"""What the other users of a machine can reach: no job, by the network or by the disk."""

import os
import socket
import stat
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from service.api import peers
from service.cli.connecting import connect, page_link
from service.launch import running_server
from service.state.backend import open_backend
from service.tokens import create_token
from tests.service.client import Api, refusal
from tests.service.servers import fake_settings

NOBODY = 65534
BROWSER = {"Accept": "text/html"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Made by its user, as `mkdir` makes it."""
    before = os.umask(0o022)
    folder = tmp_path_factory.mktemp("home")
    folder.chmod(0o755)
    yield folder
    os.umask(before)


@pytest.fixture(scope="module")
def private(home):
    with running_server(fake_settings(home), workers=0) as server:
        yield server


def readable_by_others(folder):
    """The files with content that a user outside the owner's account can get to."""
    found = []
    for path in folder.iterdir():
        if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            found += readable_by_others(path) if path.is_dir() else [path.name]
    return sorted(name for name in found if name != "prunery.db.reserve")  # Random bytes.


def test_a_private_server_answers_401_without_its_token(private):
    with Api.of(private) as owner, Api(private.url) as stranger:
        paths = owner.read(f"{private.url}/openapi.json")["paths"]
        routes = [(method, path) for path, operations in paths.items() for method in operations]
        assert {("get", "/metrics"), ("get", "/healthz"), ("get", "/api/v1/jobs")} < set(routes)
        for method, path in [*routes, ("get", "/"), ("get", "/docs"), ("get", "/openapi.json")]:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}):
                refusal(stranger.request(method, private.url + path, headers=headers), 401, "token_required")


def test_its_token_opens_no_other_server_and_is_written_nowhere(private, home):
    with Api.of(private) as owner:
        owner.submit()
        with running_server(fake_settings(home), workers=0) as other:
            refusal(owner.get(f"{other.url}/api/v1/jobs"), 401, "token_required")
    # Closing a database's file would drop the locks that this process holds on it.
    search = subprocess.run(["grep", "-rlFf", "-", home], input=private.secrets.token, text=True, capture_output=True)
    assert (search.returncode, search.stdout) == (1, "")
    assert private.secrets.token not in repr(private)


def test_the_printed_link_logs_one_browser_in_and_a_log_gets_no_key(home, monkeypatch):
    monkeypatch.delenv("PRUNERY_SERVER", raising=False)
    (home / "model").write_text("{}")
    with connect(None, home) as client:
        job = client.submit(home / "model", home / "model", progress=False)
        (home / "model").unlink()
        assert page_link(client, job) == job.url
        with monkeypatch.context() as terminal:
            terminal.setattr("sys.stderr", SimpleNamespace(isatty=lambda: True))
            link = page_link(client, job)

        root = job.url.partition("/jobs/")[0]
        options = {"headers": BROWSER, "follow_redirects": True}
        with Api(root, **options) as first, Api(root, **options) as second:
            assert second.get(f"{job.url}?key=wrong").url.path == "/login"
            page = first.get(link)
            assert (page.status_code, str(page.url)) == (200, job.url)
            assert first.get(link).url.path == page.url.path
            assert second.get(link).url.path == "/login"
            refusal(first.post(f"/jobs/{job.id}/cancel"), 403, "csrf_failed")

            cookies = dict(first.cookies)
            first.post(f"{root}/logout", headers={"X-CSRF-Token": cookies["prunery_csrf"]}).raise_for_status()
            second.cookies = cookies
            refusal(second.get("/jobs"), 401, "token_required")

            # What the login page tells the reader of a log to do.
            first.post(f"{root}/login", data={"token": create_token(fake_settings(home), "reader")})
            assert str(first.get(job.url).url) == job.url


@contextmanager
def connection_of(user, address):
    """A socket belongs to the user who made it."""
    if os.geteuid() or not peers.can_tell_users_apart():
        pytest.skip("needs root on Linux, to act as a second user")
    os.seteuid(user)
    try:
        connection = socket.socket()
    finally:
        os.seteuid(0)
    with connection:
        connection.connect(address)
        yield connection


@pytest.mark.parametrize(
    ("user", "header", "status"),
    [(0, "Accept: */*", 200), (NOBODY, "Accept: */*", 401), (0, "X-Forwarded-For: 127.0.0.1", 401)],
)
def test_on_loopback_only_the_servers_own_user_needs_no_token(fake_server, user, header, status):
    with connection_of(user, ("127.0.0.1", int(fake_server.rpartition(":")[2]))) as connection:
        connection.sendall(f"GET /api/v1/jobs HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode())
        assert connection.recv(100).startswith(f"HTTP/1.1 {status}".encode())


def test_a_user_who_has_hung_up_is_not_taken_for_root():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with connection_of(NOBODY, listener.getsockname()):
            accepted, client = listener.accept()
        with accepted:
            assert peers.is_another_user(client, listener.getsockname())


def test_nothing_in_a_home_is_readable_by_others(private, home):
    with Api.of(private) as api:
        api.submit()
    assert list(home.glob("store/*/*")) and (home / "prunery.db-wal").exists()
    assert readable_by_others(home) == []


def test_a_home_that_was_left_open_is_closed_but_for_a_group_that_shares_it(tmp_path):
    with open_backend(fake_settings(tmp_path)):
        pass
    for name, mode in {"ab": 0o755, "cd": 0o2775, "notes": 0o755}.items():
        (tmp_path / "store" / name).mkdir()
        (tmp_path / "store" / name).chmod(mode)
    (tmp_path / "prunery.db").chmod(0o644)

    with open_backend(fake_settings(tmp_path)):
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert [modes[name] for name in ("prunery.db", "ab", "cd", "notes")] == [0o600, 0o700, 0o2770, 0o755]
