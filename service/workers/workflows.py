"""The two durable workflows. Their names and steps are stored: to change the steps, add a workflow with a new name."""

import threading
import time
from contextlib import suppress
from functools import partial

from dbos import DBOS
from dbos import error as dbos_error
from sqlalchemy import select

from service.jobs.scheduling import advance
from service.state.backend import Backend
from service.state.queues import JOB_WORKFLOW, TASK_WORKFLOW
from service.state.tables import JobRow, TaskRow
from service.uploads import uses_upload
from service.workers.runner import Runner

# A task that has lost this many workers is probably what kills them, so it fails.
MAX_RECOVERIES = 10


def register_workflows(backend: Backend, runner: Runner, queue: str) -> None:
    @DBOS.step(name="attempt")
    def attempt(task_id: str) -> None:
        assert DBOS.workflow_id is not None
        runner.run(task_id, DBOS.workflow_id)

    @DBOS.step(name="advance_after")
    def advance_after(task_id: str) -> None:
        for job_id in runner.retry_database(partial(_jobs_waiting_on, backend, task_id)):
            runner.retry_database(partial(advance, backend, job_id))

    @DBOS.step(name="advance")
    def advance_now(job_id: str) -> None:
        runner.retry_database(partial(advance, backend, job_id))

    @DBOS.workflow(name=TASK_WORKFLOW, max_recovery_attempts=MAX_RECOVERIES)
    def run_task(task_id: str) -> None:
        attempt(task_id)
        advance_after(task_id)
        threading.Thread(target=_poll_soon, args=(runner, queue), daemon=True).start()

    @DBOS.workflow(name=JOB_WORKFLOW, max_recovery_attempts=MAX_RECOVERIES)
    def advance_job(job_id: str) -> None:
        advance_now(job_id)
        DBOS.wake_queue(queue)


def _jobs_waiting_on(backend: Backend, task_id: str) -> list[str]:
    with backend.database.read() as db:
        owners = db.execute(select(TaskRow.job_id, TaskRow.upload_id).where(TaskRow.id == task_id)).first()
        if owners is None or owners.job_id:
            return [owners.job_id] if owners else []
        waiting = select(JobRow.id).where(uses_upload(owners.upload_id), JobRow.stage == "waiting")
        return list(db.scalars(waiting.order_by(JobRow.id)))


def _poll_soon(runner: Runner, queue: str) -> None:
    """Take the next task without waiting for the next poll. The slot frees once DBOS has recorded this one's end."""
    for pause in (0.01, 0.02, 0.05, 0.1, 0.2, 0.4):
        time.sleep(pause)
        if runner.is_busy:
            return
        with suppress(dbos_error.DBOSException):  # The worker is stopping.
            DBOS.wake_queue(queue)
