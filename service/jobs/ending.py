"""What happens to a job when it ends, however it ends."""

import logging
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from search.policy import standings
from search.records import Status
from service.jobs.history import rank, read_history, record_ranking
from service.jobs.rows import cancel_open_tasks, publish_change, write_log
from service.state.database import now
from service.state.files import release_files
from service.state.tables import JobRow, TaskRow

logger = logging.getLogger(__name__)


def end_job(db: Session, job: JobRow, status: Status, error: dict[str, Any] | None = None) -> None:
    cancel_open_tasks(db, job)
    # A failed job keeps all its files: choosing among them needs the ranking, which may be what failed.
    if job.runs_started and status != "failed":
        _release_spare_files(db, job)
    job.round += 1
    job.status, job.stage, job.error = status, "done", error
    job.finished_at, job.clock_at = now(db), None
    write_log(db, job, f"The job failed: {error['detail']}" if error else f"The job ended: {status}.")
    logger.info("Job ended", extra={"job": job.id, "status": status, "code": error and error["code"]})


def _release_spare_files(db: Session, job: JobRow) -> None:
    """Keep the files of the best, the front and the finalists, and those that extending the job needs."""
    history = read_history(db, job, committed=False)
    record_ranking(db, job, rank(history))
    kept = standings.worth_keeping(history.spec, history.preparation, history.runs) | {job.best_run}
    spare = {run.order.index for run in history.runs if run.outcome and run.outcome.has_files} - kept
    of_job = TaskRow.job_id == job.id
    tasks = db.scalars(select(TaskRow).where(of_job, TaskRow.run.in_(spare))).all()
    release_files(db, [task.id for task in tasks])
    for task in tasks:
        task.outcome = (task.outcome or {}) | {"has_files": False}
        publish_change(db, job, task)
    release_files(db, select(TaskRow.id).where(of_job, TaskRow.kind == "verify", TaskRow.id != job.best_task_id))
