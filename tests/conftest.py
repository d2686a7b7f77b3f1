"""Servers that the whole session shares."""

import os
import signal

import pytest

from service.settings import Settings
from tests.service.servers import Server, fake_settings

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
# A shell starts background jobs with Ctrl-C ignored, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# A developer's own database or store must never be what the tests write to.
for name in Settings.model_fields:
    os.environ.pop(f"PRUNERY_{name.upper()}", None)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The URL of a server with the real engine and one worker."""
    with Server(Settings(home=tmp_path_factory.mktemp("home"))) as running:
        yield running.url


@pytest.fixture(scope="session")
def fake_server(tmp_path_factory):
    """The URL of a server with one worker and the engine in tests/service/fake_engine, which needs no torch."""
    with Server(fake_settings(tmp_path_factory.mktemp("home"))) as running:
        yield running.url
