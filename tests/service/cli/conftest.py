import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from service.cli import main
from tests.service.fake_engine import Script


@dataclass
class Ran:
    code: int
    out: str
    err: str


@pytest.fixture
def folder(tmp_path, monkeypatch) -> Path:
    """The working folder, with a model for the fake engine, data, and a home of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRUNERY_HOME", str(tmp_path / "home"))
    for variable in ("PRUNERY_SERVER", "PRUNERY_TOKEN"):
        monkeypatch.delenv(variable, raising=False)
    (tmp_path / "model.pt2").write_text(Script().model_dump_json())
    (tmp_path / "data.npz").write_text("data")
    return tmp_path


@pytest.fixture
def cli(folder, monkeypatch, capfd):
    """Runs a command in this process, which saves importing torch for each."""

    def run(*arguments: object) -> Ran:
        monkeypatch.setattr(sys, "argv", ["prunery", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Ran(stop.value.code, *capfd.readouterr())

    return run
