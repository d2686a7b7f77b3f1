"""A whole job in this process, without the service. The benchmarks and tests of the search use it."""

import time
from dataclasses import dataclass
from pathlib import Path

from search import steps
from search.policy.schedule import decide
from search.policy.state import SearchState
from search.records import Preparation
from search.report import Report
from search.runs import Finish, Run, Step, Wait
from search.spec import JobSpec
from search.steps.prepared_job import PreparedJob, open_job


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
        while not isinstance(step := decide(self.state), Wait | Finish):
            self.run(step)
            self.elapsed = time.monotonic() - start
        return step.winner if isinstance(step, Finish) else None

    def run(self, step: Step) -> Run:
        source, resumed = (None if index is None else self.files(index) for index in (step.source, step.resumes))
        outcome = steps.run(*self._prepared_job, step, source, resumed, self.files(step.index), self.context)
        self.runs.append(Run(step=step, status="succeeded", outcome=outcome))
        return self.runs[-1]

    def verify(self, winner: int) -> Report:
        start = time.monotonic()
        report = steps.verify(*self._prepared_job, self.runs, winner, self.files(winner), self.best, self.context)
        self.elapsed += time.monotonic() - start
        return report

    def open(self) -> PreparedJob:
        return open_job(*self._prepared_job, self.context)

    @property
    def state(self) -> SearchState:
        return SearchState(self.spec, self.preparation, self.runs, self.elapsed)

    @property
    def _prepared_job(self) -> tuple[JobSpec, Path, Path, Preparation]:
        return self.spec, self.model, self.prepared, self.preparation

    def files(self, index: int) -> Path:
        return self.folder / f"run-{index}"

    @property
    def prepared(self) -> Path:
        return self.folder / "prepared"

    @property
    def best(self) -> Path:
        return self.folder / "best"
