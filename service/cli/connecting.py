"""Connecting a command to a remote server, or to a private one that it starts on a home folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prunery import Client, InputError, Job
from service.cli.interrupts import stopping_as_on_ctrl_c


class _PrivateClient(Client):
    def __init__(self, url: str, token: str, link_key: str) -> None:
        super().__init__(url, token=token)
        self.link_key = link_key


def page_link(client: Client, job: Job) -> str:
    """On a private server it logs one browser in. Others may read a log file, so only a terminal gets that key."""
    if isinstance(client, _PrivateClient) and sys.stderr.isatty():
        return f"{job.url}?key={client.link_key}"
    return job.url


def remote_url(server: str | None, home: Path | None) -> str | None:
    if server and home:
        raise InputError("invalid_spec", "Both --server and --home are given.", "Give one of them.")
    return None if home else server or os.environ.get("PRUNERY_SERVER") or None


def location_flags(server: str | None, home: Path | None) -> list[str]:
    """What another command needs in order to find the same jobs."""
    return ["--server", server] if server else ["--home", str(home)] if home else []


@contextmanager
def connect(server: str | None, home: Path | None, *, with_workers: bool = False) -> Iterator[Client]:
    """Without a remote server, starts a private one on `home`, which runs jobs only if `with_workers`."""
    if url := remote_url(server, home):
        with stopping_as_on_ctrl_c(), Client(url) as client:
            yield client
        return
    from service.launch import running_server
    from service.settings import Settings

    # The server's info lines would only repeat the progress display.
    settings = Settings.load(home=home, log_level=os.environ.get("PRUNERY_LOG_LEVEL") or "warning")
    workers = None if with_workers else 0
    with (
        stopping_as_on_ctrl_c(),
        running_server(settings, workers) as own,
        _PrivateClient(own.url, own.secrets.token, own.secrets.link_key) as client,
    ):
        yield client
