"""A job's runs, and the standings that follow from them."""

from dataclasses import dataclass
from functools import lru_cache

from sqlalchemy import select
from sqlalchemy.orm import Session

from search.policy import standings
from search.policy.state import SearchState
from search.records import Preparation
from search.runs import Run
from search.spec import JobSpec
from service.jobs.rows import next_revision, run_of, search_inputs
from service.state.tables import OPEN, JobRow, TaskRow


@dataclass(frozen=True)
class History:
    spec: JobSpec
    preparation: Preparation
    runs: list[Run]

    @property
    def open_runs(self) -> int:
        return sum(run.status in OPEN for run in self.runs)

    def state(self, elapsed: float = 0, slots: int = 1) -> SearchState:
        return SearchState(self.spec, self.preparation, self.runs, elapsed, slots)


@dataclass(frozen=True)
class Ranking:
    runs_ended: int
    best_run: int | None
    front: list[int]


@lru_cache(maxsize=8)
def _ended_runs(job_id: str, round: int) -> dict[int, Run]:
    """A cache of parsed runs. They are fixed within a round, and parsing thousands takes longer than a short trial."""
    return {}


def read_history(db: Session, job: JobRow, committed: bool = True) -> History:
    """Pass `committed=False` in a transaction that has changed runs, to keep those changes out of the cache."""
    ended = _ended_runs(job.id, job.round)
    runs = dict(ended)
    first_unknown = next(index for index in range(len(runs) + 1) if index not in runs)
    known_later = [index for index in runs if index > first_unknown]
    unknown = (TaskRow.job_id == job.id, TaskRow.run >= first_unknown, TaskRow.run.not_in(known_later))
    for task in db.scalars(select(TaskRow).where(*unknown)):
        run = run_of(task)
        runs[run.step.index] = run
        if committed and run.status not in OPEN:
            ended[run.step.index] = run
    return History(*search_inputs(job), [runs[index] for index in sorted(runs)])


def rank(history: History) -> Ranking:
    state = history.state()
    return Ranking(
        runs_ended=len(history.runs) - history.open_runs,
        best_run=standings.best_run(state),
        front=standings.front(state),
    )


def record_ranking(db: Session, job: JobRow, ranking: Ranking) -> None:
    """Store the best run and the Pareto front, unless another worker has already stored a newer ranking."""
    if ranking.runs_ended <= job.runs_ranked:
        return
    job.runs_ranked, job.front = ranking.runs_ended, ranking.front
    next_revision(job)
    if ranking.best_run not in (None, job.best_run) and not job.is_verified:
        task = db.scalars(select(TaskRow).where(TaskRow.job_id == job.id, TaskRow.run == ranking.best_run)).one()
        job.best_run, job.best_task_id, job.best = task.run, task.id, task.report
