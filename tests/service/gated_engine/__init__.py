"""The fake engine, whose runs can wait at a gate. A test then acts in the middle of one, on any machine."""

import json
from pathlib import Path
from typing import Any

from service.settings import Settings
from tests.service.fake_engine import Script
from tests.service.servers import fake_settings, wait_for

PREFIX = "gate:"


def gated_settings(home: Path, **more: Any) -> Settings:
    return fake_settings(home, **{"engine": __name__} | more)


class Gate:
    """Holds each run of a job, from the `first`, until it is let through or cancelled. Run 0 is the first trial."""

    def __init__(self, folder: Path, first: int = 1) -> None:
        self._folder = folder / "gate"
        self._folder.mkdir()
        (self._folder / "arrivals").touch()
        self.script = Script(salt=f"{PREFIX}{self._folder}")
        for index in range(first):
            self.let_through(index)

    def arrivals(self) -> list[dict[str, Any]]:
        """The order of each run that has reached it, with the `pid` of its process."""
        return [json.loads(line) for line in (self._folder / "arrivals").read_text().split("\n")[:-1]]

    def arrival(self, number: int) -> dict[str, Any]:
        return wait_for(lambda: self.arrivals()[number:])[0]

    def let_through(self, index: int) -> None:
        (self._folder / str(index)).touch()

    def open(self) -> None:
        (self._folder / "open").touch()
