"""What happens to a job when it ends, however it ends."""

import logging
from typing import Any

from sqlalchemy.orm import Session

from search.records import Status
from service.jobs.checkpoints import release_spare_files
from service.jobs.history import rank, read_history, record_ranking
from service.jobs.rows import cancel_open_tasks, open_tasks, write_log
from service.state.database import now
from service.state.fleet import live_workers
from service.state.tables import JobRow, TaskRow

SAVING_SECONDS = 45
"""How long a cancelled job waits for its fine-tunes. The request that cancels it waits too, and proxies allow 60."""
logger = logging.getLogger(__name__)


def end_if_cancelled(db: Session, job: JobRow, can_save: bool = True) -> None:
    """Unless a fine-tune is still saving its progress."""
    if job.cancelled_at is None:
        return
    workers = {worker.id for worker in live_workers(db)}
    is_saving = any(is_slice(task) and task.worker_id in workers for task in open_tasks(db, job))
    if not (can_save and is_saving) or now(db) > job.cancelled_at + SAVING_SECONDS:
        end_job(db, job, "cancelled")


def is_slice(task: TaskRow) -> bool:
    return bool(task.step and task.step.get("slice"))


def end_job(db: Session, job: JobRow, status: Status, error: dict[str, Any] | None = None) -> None:
    cancel_open_tasks(db, job)
    # A failed job keeps all its files: choosing among them needs the ranking, which may be what failed.
    if job.runs_started and status != "failed":
        history = read_history(db, job, committed=False)
        record_ranking(db, job, rank(history))
        release_spare_files(db, job, history)
    job.round += 1
    job.status, job.stage, job.error = status, "done", error
    job.finished_at, job.clock_at, job.cancelled_at = now(db), None, None
    write_log(db, job, f"The job failed: {error['detail']}" if error else f"The job ended: {status}.")
    logger.info("Job ended", extra={"job": job.id, "status": status, "code": error and error["code"]})
