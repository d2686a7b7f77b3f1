"""Detecting lost workers and stranded tasks, which DBOS does not. Each check is idempotent and safe concurrently."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from dbos import DBOS
from sqlalchemy import delete, select

from service.failures import failure
from service.jobs import tasks
from service.state.backend import Backend
from service.state.database import now
from service.state.devices import live_devices
from service.state.fleet import Needs
from service.state.queues import TASK_WORKFLOW, choose_queue, queue_lengths
from service.state.tables import OPEN, JobRow, TaskRow, WorkerRow
from service.workers.registration import Registration

SWEEP_EVERY_BEATS = 5
UNFINISHED = ["ENQUEUED", "PENDING"]
FINISHED = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
logger = logging.getLogger(__name__)


class Watchdog:
    def __init__(self, backend: Backend, registration: Registration) -> None:
        self._backend = backend
        self._registration = registration
        self._known: set[str] = set()
        self._rounds = 0
        self._watching_since = self._last_round = time.monotonic()

    def watch(self) -> None:
        """The oldest worker is the leader and runs every check. The others only check that the leader is alive."""
        workers = self._remove_lost_workers()
        if not workers or workers[0].id != self._registration.id:
            return
        self._recover({worker.id for worker in workers})
        self._reroute(workers)
        self._use_new_workers(workers)
        self._rounds += 1
        if self._rounds % SWEEP_EVERY_BEATS == 0:
            self._retry_stranded_tasks()
            self._advance_idle_jobs()
            self._delete_unreachable_workflows(workers)
            _delete_old_workflows()

    def _remove_lost_workers(self) -> Sequence[WorkerRow]:
        """Returns the remaining workers, oldest first, or nothing while an older worker is the leader."""
        with self._backend.database.read() as db:
            workers = db.scalars(select(WorkerRow).order_by(WorkerRow.id)).all()
            lost_before = now(db)
        # After an outage of the database every heartbeat is late, so workers get a full timeout to report again.
        timeout, clock = self._backend.settings.lost_after_seconds, time.monotonic()
        if clock - self._last_round > max(timeout / 2, 2 * self._backend.settings.heartbeat_seconds):
            self._watching_since = clock
        self._last_round = clock
        heartbeats_count = clock - self._watching_since > timeout

        def is_lost(row: WorkerRow) -> bool:
            return self._registration.is_dead_locally(row) or (heartbeats_count and row.lost_at < lost_before)

        if not all(is_lost(row) for row in workers if row.id < self._registration.id):
            return []
        lost = list(filter(is_lost, workers))
        for row in lost:
            logger.warning("Worker lost", extra={"lost": row.id, "host": row.host})
            with self._backend.database.write() as db:
                db.execute(delete(WorkerRow).where(WorkerRow.id == row.id, WorkerRow.seen_at == row.seen_at))
        return [row for row in workers if row not in lost]

    def _recover(self, present: set[str]) -> None:
        """Queue again whatever a worker that has left, or was lost, still holds."""
        pending = _workflows(status="PENDING")
        with self._backend.database.read() as db:
            running = db.execute(select(TaskRow.id, TaskRow.worker_id).where(TaskRow.status == "running")).all()
            present = present | set(db.scalars(select(WorkerRow.id)))
        if gone := {workflow.executor_id for workflow in pending} - present:
            DBOS.recover_workflows(sorted(gone))
        for task_id, worker_id in running:
            if worker_id not in present:
                with self._backend.database.write() as db:
                    task, job = tasks.lock_task(db, task_id)
                    if task and task.status == "running" and db.get(WorkerRow, task.worker_id) is None:
                        tasks.mark_queued(db, task, job, "its worker has gone.")

    def _reroute(self, workers: Sequence[WorkerRow]) -> None:
        """Move a waiting task if its kind of worker is gone, or is busy while another kind that fits is idle."""
        sizes: Counter[str | None] = Counter(worker.queue for worker in workers)
        with self._backend.database.read() as db:
            lengths = queue_lengths(db)
            has_idle = any(lengths[queue] < size for queue, size in sizes.items())
            crowded = [queue for queue, n in lengths.items() if n > sizes[queue] and (has_idle or not sizes[queue])]
            if not crowded:
                return
            columns = select(TaskRow.id, TaskRow.queue, TaskRow.needs)
            waiting = db.execute(columns.where(TaskRow.status == "queued").order_by(TaskRow.id)).all()
            devices = live_devices(db)
        for task_id, queue, needs in waiting:
            if queue not in crowded or lengths[queue] <= sizes[queue]:
                continue
            target = choose_queue(Needs(**needs), workers, lengths, devices)
            if target is not None and (not sizes[queue] or lengths[target] < sizes[target]):
                with self._backend.database.write() as db:
                    task, _ = tasks.lock_task(db, task_id)
                    if task and task.status == "queued":
                        self._backend.queues.dispatch(db, task)
                lengths.update({queue: -1, target: 1})

    def _use_new_workers(self, workers: Sequence[WorkerRow]) -> None:
        """Let running jobs spread out now, rather than when one of their trials next ends."""
        present = {worker.id for worker in workers}
        if present - self._known:
            with self._backend.database.write() as db:
                searching = select(JobRow.id).where(JobRow.status.in_(OPEN), JobRow.stage == "searching")
                for job_id in db.scalars(searching.order_by(JobRow.id).limit(len(present))).all():
                    self._backend.queues.enqueue_advance(db, job_id)
        if present != self._known:
            self._backend.queues.register(self._registration.queue)
        self._known = present

    def _retry_stranded_tasks(self) -> None:
        """Retry or fail the open tasks whose workflow ended without recording a result."""
        with self._backend.database.read() as db:
            columns = select(TaskRow.id, TaskRow.workflow_id)
            dispatched = db.execute(columns.where(TaskRow.status.in_(OPEN), TaskRow.workflow_id.is_not(None))).all()
        alive = {workflow.workflow_id for workflow in _workflows(status=UNFINISHED)}
        for task_id, workflow_id in dispatched:
            if workflow_id is None or workflow_id in alive:
                continue
            status = DBOS.get_workflow_status(workflow_id)
            given_up = status is not None and status.status == "MAX_RECOVERY_ATTEMPTS_EXCEEDED"
            detail = "Worker after worker was lost while running it." if given_up else "Its worker could not record it."
            error = failure("worker_lost", detail, "See the workers' logs. They may be short of memory.")
            with self._backend.database.write() as db:
                task, job = tasks.lock_task(db, task_id)
                if task and task.status in OPEN and task.workflow_id == workflow_id:
                    tasks.fail(self._backend, db, task, job, error, retry=not given_up)

    def _advance_idle_jobs(self) -> None:
        with self._backend.database.read() as db:
            open_tasks = db.execute(select(TaskRow.job_id, TaskRow.upload_id).where(TaskRow.status.in_(OPEN))).all()
            busy = {job_id or upload_id for job_id, upload_id in open_tasks}
            ids = select(JobRow.id, JobRow.model_id, JobRow.dataset_id, JobRow.validation_id, JobRow.test_id)
            idle = [row.id for row in db.execute(ids.where(JobRow.status.in_(OPEN))) if busy.isdisjoint(row)]
        for job_id in idle:
            with self._backend.database.write() as db:
                self._backend.queues.enqueue_advance(db, job_id)

    def _delete_unreachable_workflows(self, workers: Sequence[WorkerRow]) -> None:
        """Those that wait on a queue with no workers, such as a private server's, for a task that ended or moved."""
        served = {worker.queue for worker in workers}
        waiting = _workflows(status="ENQUEUED", name=TASK_WORKFLOW)
        unserved = {workflow.workflow_id for workflow in waiting if workflow.queue_name not in served}
        with self._backend.database.read() as db:
            wanted = set(db.scalars(select(TaskRow.workflow_id).where(TaskRow.status.in_(OPEN))))
        if unreachable := unserved - wanted:
            DBOS.delete_workflows(sorted(unreachable))


def _workflows(**filters: Any) -> list[Any]:
    return DBOS.list_workflows(load_input=False, load_output=False, **filters)


def _delete_old_workflows() -> None:
    long_ago = (datetime.now(UTC) - timedelta(minutes=10)).isoformat()
    if old := _workflows(status=FINISHED, completed_before=long_ago, limit=1000):
        DBOS.delete_workflows([workflow.workflow_id for workflow in old])
