"""Small changes to a job's rows. Each takes a job that the caller's transaction has locked."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from search.records import Preparation
from search.runs import Run
from search.spec import JobSpec
from search.trials import trial_of
from service.state.backend import Backend
from service.state.database import now
from service.state.tables import OPEN, JobRow, LogRow, TaskRow, TrialRow

MAX_LINE_LENGTH = 2000
RESULT_FIELDS = {"fine_tuned", "metric", "drop", "speedup", "goal_met"}
DETAIL_FIELDS = {"choices", "ratios", "widths", "curve"}


def lock_job(db: Session, job_id: str) -> JobRow | None:
    return db.get(JobRow, job_id, with_for_update=True, populate_existing=True)


def next_revision(job: JobRow) -> int:
    job.revision += 1
    return job.revision


def write_log(db: Session, job: JobRow, text: str) -> None:
    storable = text[:MAX_LINE_LENGTH].replace("\0", " ").encode(errors="replace").decode()
    db.add(LogRow(job_id=job.id, revision=next_revision(job), time=now(db), text=storable))


def advance_clock(backend: Backend, db: Session, job: JobRow, counts: bool = True) -> None:
    """Add the time since the last call to `elapsed`. A gap of over five heartbeats was downtime, so it is capped."""
    gap = 0.0 if job.clock_at is None else now(db) - job.clock_at
    if gap >= 0:
        job.elapsed += min(gap, 5 * backend.settings.heartbeat_seconds) if counts else 0
        job.clock_at = now(db)


def run_of(task: TaskRow) -> Run:
    return Run.model_validate({name: getattr(task, name) for name in ("step", "status", "outcome", "error")})


def search_inputs(job: JobRow) -> tuple[JobSpec, Preparation]:
    return JobSpec.model_validate(job.spec), Preparation.model_validate(job.preparation)


def prepare_task_id(db: Session, job: JobRow) -> str:
    own = (TaskRow.job_id == job.id, TaskRow.run.is_(None), TaskRow.kind == "prepare", TaskRow.status == "succeeded")
    return db.scalars(select(TaskRow.id).where(*own)).one()


def open_tasks(db: Session, job: JobRow) -> Sequence[TaskRow]:
    # Filtering by job here would make the database walk all its thousands of ended tasks.
    open_ids = db.execute(select(TaskRow.id, TaskRow.job_id).where(TaskRow.status.in_(OPEN)))
    return db.scalars(select(TaskRow).where(TaskRow.id.in_([id for id, owner in open_ids if owner == job.id]))).all()


def cancel_open_tasks(db: Session, job: JobRow) -> None:
    """A worker that runs one of them notices at its next heartbeat."""
    for task in open_tasks(db, job):
        task.status = "cancelled"
        job.runs_ended += task.kind == "run"
        publish_change(db, job, task)


def publish_change(db: Session, job: JobRow, task: TaskRow) -> None:
    """Raise the job's revision, so that event streams notice, and rebuild the row of the task's trial."""
    next_revision(job)
    if task.trial is not None:
        publish_trial(db, job, task.trial)


def publish_trial(db: Session, job: JobRow, number: int) -> None:
    of_trial = select(TaskRow).where(TaskRow.job_id == job.id, TaskRow.trial == number)
    tasks = sorted(db.scalars(of_trial), key=lambda own: own.run or 0)
    runs = [run_of(own) for own in tasks]
    trial = trial_of(*search_inputs(job), runs, job.best_run if job.is_verified else None)
    row = db.get(TrialRow, (job.id, number))
    if row is None:
        row = TrialRow(job_id=job.id, number=number)
        job.trials_started += 1
    if row.finished_at is None and (trial.status == "failed" or trial.run is not None):
        job.trials_finished += 1
    before = row.figures or {"run": None, "results": []}
    results = before["results"]
    if trial.run is not None and (trial.run, trial.fine_tuned) != (before["run"], before.get("fine_tuned")):
        results = [*results, trial.model_dump(include=RESULT_FIELDS) | {"elapsed_seconds": job.elapsed}]
    if results is not before["results"] or (trial.status not in OPEN and row.finished_at is None):
        row.finished_at, row.elapsed = now(db), job.elapsed
    row.revision = job.revision
    row.task_id = next((own.id for own in tasks if own.run == trial.run), None)
    row.lock_wait = sum(run.outcome.lock_wait_seconds for run in runs if run.outcome)
    row.figures = trial.model_dump(exclude=DETAIL_FIELDS) | {"results": results}
    row.detail = trial.model_dump(include=DETAIL_FIELDS)
    db.add(row)
