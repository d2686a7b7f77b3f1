"""A task's changes of state. Delivery is at least once, so each first checks that its attempt is still the latest."""

from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from service.jobs.ending import end_job
from service.jobs.rows import (
    advance_clock,
    lock_job,
    next_revision,
    open_tasks,
    publish_change,
    publish_trial,
    write_log,
)
from service.records import File
from service.state.backend import Backend
from service.state.database import now
from service.state.files import release_files, set_owner
from service.state.tables import OPEN, JobRow, TaskRow, UploadRow

MAX_FAILURES = 3


@dataclass(frozen=True)
class StepResult:
    """What a compute step returned, and the files that it wrote, which are already in the store."""

    value: dict[str, Any]
    report: dict[str, Any] | None = None
    files: list[File] = field(default_factory=list)
    reserved: list[str] = field(default_factory=list)


def lock_task(db: Session, task_id: str) -> tuple[TaskRow | None, JobRow | None]:
    """Lock the task's owner, and read the task as it then stands."""
    task = db.get(TaskRow, task_id)
    if task is None:
        return None, None
    job = lock_job(db, task.job_id) if task.job_id else None
    if task.upload_id:
        db.get(UploadRow, task.upload_id, with_for_update=True)
    return db.get(TaskRow, task_id, populate_existing=True), job


def is_current(task: TaskRow, attempt: int) -> bool:
    return task.status == "running" and task.attempt == attempt


def needs_update(backend: Backend, db: Session, claimed: TaskRow) -> bool:
    """Whether the attempt is over, the job cancelled or its clock behind. Lock-free, since every heartbeat asks."""
    columns = select(TaskRow.status, TaskRow.attempt, JobRow.clock_at, JobRow.cancelled_at)
    row = db.execute(columns.outerjoin(JobRow, JobRow.id == TaskRow.job_id).where(TaskRow.id == claimed.id)).first()
    if row is None or (row.status, row.attempt) != ("running", claimed.attempt) or row.cancelled_at is not None:
        return True
    return row.clock_at is not None and now(db) - row.clock_at > backend.settings.heartbeat_seconds / 2


def begin(backend: Backend, db: Session, task: TaskRow, job: JobRow | None, worker_id: str, back_to_back: bool) -> None:
    """`back_to_back` says that the worker comes straight from another task of this job, so the gap was not queueing."""
    if job:
        shared = any(other.status == "running" and other.id != task.id for other in open_tasks(db, job))
        advance_clock(backend, db, job, counts=shared or back_to_back)
        job.status, job.started_at = "running", job.started_at or now(db)
    task.status, task.worker_id = "running", worker_id
    task.attempt += 1
    if job:
        publish_change(db, job, task)


def mark_queued(db: Session, task: TaskRow, job: JobRow | None, why: str) -> None:
    """Mark as queued a task whose workflow is back on its queue, or is about to be."""
    task.status, task.worker_id = "queued", None
    if job:
        write_log(db, job, f"{describe(task)} will start again: {why}")
        publish_change(db, job, task)


def succeed(backend: Backend, db: Session, task: TaskRow, job: JobRow | None, result: StepResult) -> None:
    task.status = "succeeded"
    if task.upload_id and result.files:
        # A library's folder gives way to the model that was exported from it.
        release_files(db, [task.upload_id])
    set_owner(db, result.reserved, task.upload_id or task.id)
    if job is None:
        upload = db.get_one(UploadRow, task.upload_id)
        upload.status, upload.summary = "ready", result.value
        if result.files:
            upload.size, upload.sha256 = result.files[0].size, result.files[0].sha256
        return
    advance_clock(backend, db, job)
    if task.kind == "prepare":
        job.stage, job.preparation, job.hardware = "searching", result.value, result.value["hardware"]
        release_files(db, [job.id])
        write_log(
            db, job, f"The {'conversion' if job.source else 'search'} begins, with latency measured on {job.hardware}."
        )
    elif task.kind == "run":
        task.outcome, task.report = result.value, result.report
        job.runs_ended += 1
        if (piece := result.value.get("slice")) and result.value["has_files"]:
            steps, metric = piece["trained"]["steps"], result.value["metric"]
            write_log(db, job, f"{describe(task)} scores {metric:.4g} on the validation data after {steps} steps.")
    else:
        former = job.best_trial
        job.best_run, job.best_task_id, job.best = (task.step or {})["winner"], task.id, result.value
        for number in {former, job.best_trial} - {None}:
            next_revision(job)
            publish_trial(db, job, number or 0)
        job.runs_ranked = job.runs_ended
        end_job(db, job, "succeeded")
    publish_change(db, job, task)


def fail(backend: Backend, db: Session, task: TaskRow, job: JobRow | None, error: dict[str, Any], retry: bool) -> None:
    """A failed run fails only its trial. Any other failed task fails its job or its upload."""
    task.failures += 1
    if job:
        advance_clock(backend, db, job, counts=task.status == "running")
    if retry and task.failures < MAX_FAILURES:
        mark_queued(db, task, job, error["detail"])
        backend.queues.dispatch(db, task)
        return
    task.status, task.error = "failed", error
    if job is None:
        upload = db.get_one(UploadRow, task.upload_id)
        upload.status, upload.error = "failed", error
    elif task.kind == "run":
        job.runs_ended += 1
        write_log(db, job, f"{describe(task)} failed: {error['detail']}")
        publish_change(db, job, task)
    elif job.status in OPEN:
        end_job(db, job, "failed", error)


def describe(task: TaskRow) -> str:
    return {"analyse": "Analysing", "prepare": "Preparing", "verify": "Verifying"}.get(task.kind, f"Trial {task.trial}")
