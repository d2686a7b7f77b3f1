"""A whole job in this process, without the service. The benchmarks and tests of the search use it."""

import time
from dataclasses import dataclass
from pathlib import Path

from search import steps
from search.policy.schedule import decide
from search.records import Finish, Preparation, Run, RunRequest
from search.report import Report
from search.spec import JobSpec


@dataclass
class LocalJob:
    spec: JobSpec
    model: Path
    folder: Path
    context: steps.StepContext

    def __post_init__(self) -> None:
        self.runs: list[Run] = []
        self.elapsed = 0.0

    def prepare(self, data: Path, validation: Path | None = None, test: Path | None = None) -> Preparation:
        start = time.monotonic()
        self.preparation = steps.prepare(self.spec, self.model, data, validation, test, self.prepared, self.context)
        self.elapsed += time.monotonic() - start
        return self.preparation

    def search(self) -> int | None:
        """Spend the budget, and return the winning run."""
        start = time.monotonic() - self.elapsed
        while isinstance(step := decide(self.spec, self.preparation, self.runs, self.elapsed, 1), RunRequest):
            self.run(step)
            self.elapsed = time.monotonic() - start
        return step.winner if isinstance(step, Finish) else None

    def run(self, order: RunRequest) -> Run:
        previous = None if order.previous is None else self.files(order.previous)
        resumed = self.files(order.slice.resumes) if order.slice and order.slice.resumes is not None else None
        outcome = steps.run_trial(
            self.spec, self.model, self.prepared, order, previous, self.files(order.index), self.context, resumed
        )
        self.runs.append(Run(order=order, status="succeeded", outcome=outcome))
        return self.runs[-1]

    def verify(self, winner: int) -> Report:
        start = time.monotonic()
        report = steps.verify(
            self.spec, self.model, self.prepared, self.runs, winner, self.files(winner), self.best, self.context
        )
        self.elapsed += time.monotonic() - start
        return report

    def files(self, index: int) -> Path:
        return self.folder / f"run-{index}"

    @property
    def prepared(self) -> Path:
        return self.folder / "prepared"

    @property
    def best(self) -> Path:
        return self.folder / "best"
