"""The server that a command speaks to: one that is named, or one of its own on a home folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prunery import Client, InputError


def remote_url(server: str | None, home: Path | None) -> str | None:
    if server and home:
        raise InputError("invalid_spec", "Both --server and --home are given.", "Give one of them.")
    return None if home else server or os.environ.get("PRUNERY_SERVER") or None


@contextmanager
def connect(server: str | None, home: Path | None, *, works: bool = False) -> Iterator[Client]:
    """With `works`, a server of our own comes with its workers."""
    if url := remote_url(server, home):
        with Client(url) as client:
            yield client
        return
    from service.launch import running_server
    from service.settings import Settings

    # The progress display says what the server's own log would.
    settings = Settings.load(home=home, log_level=os.environ.get("PRUNERY_LOG_LEVEL") or "warning")
    with running_server(settings, workers=None if works else 0) as url, Client(url) as client:
        yield client
