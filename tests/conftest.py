"""The environment that tests run in, and the servers that the tests of one file share.

An idle server takes a tenth of a core, so keeping one for the whole session costs more than starting it again.
"""

import gc
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from service.settings import Settings
from tests.service.brief_engine import brief_settings
from tests.service.gated_engine import gated_settings
from tests.service.servers import Server

STARTUP = Path(__file__).with_name("startup")
# They start first, so that no process is left to run one of them alone at the end.
SLOWEST_FILES = ("test_faults.py", "test_shipping.py", "test_jobs.py", "test_compatibility.py", "test_slices.py")

runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
# Container images often set this, and each of the hundreds of child processes would then compile what it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
# A shell starts background jobs with Ctrl-C ignored, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# So would the SIGHUP that `nohup` ignores. A handler keeps ignoring it here, and is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
# A developer's own database or store must never be what the tests write to.
for name in Settings.model_fields:
    os.environ.pop(f"PRUNERY_{name.upper()}", None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (item.path.name not in SLOWEST_FILES, item.path))
    if "torch" in sys.modules:
        from tests.shortcuts import take_shortcuts

        take_shortcuts()
    # Every full collection would otherwise walk all that has been imported.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A `skipif` mark states a fact about the machine. Any other skip is for something that CI must have."""
    report = yield
    return report if item.get_closest_marker("skipif") and report.when == "setup" else _failed_if_required(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    # Ultralytics has an environment of its own.
    return report if "yolo" in collector.path.parts else _failed_if_required(report)


def _failed_if_required(report):
    if report.skipped and os.environ.get("PRUNERY_TEST_REQUIRE_ALL") == "1":
        report.outcome, report.longrepr = "failed", str(report.longrepr[-1])
    return report


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """The timing lock is a file in it. With one between them, each pytest process would wait for the others."""
    tmp_path_factory.getbasetemp()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        os.chmod(folder, 0o755)  # PostgreSQL may run as another user.
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The URL of a server with the real engine and one worker."""
    with Server(brief_settings(tmp_path_factory.mktemp("home"))) as running:
        yield running.url


@pytest.fixture(scope="module")
def fake_server(tmp_path_factory):
    """The URL of a server with one worker and the engine in tests/service/fake_engine, which needs no torch."""
    with Server(gated_settings(tmp_path_factory.mktemp("home"))) as running:
        yield running.url
