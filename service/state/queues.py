"""Putting work on DBOS's queues, in the same transaction as the rows that describe it.

DBOS limits a worker's concurrency queue by queue, and a device runs one task at a time. So each kind of worker has one
queue, a worker pulls from that one alone, and a task is put on the queue of a kind that meets its needs.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from dbos import DBOSClient, DBOSPortableJSONSerializer
from sqlalchemy import select
from sqlalchemy.orm import Session

from service.state.database import Database
from service.state.devices import live_devices
from service.state.fleet import Needs, device_kind, live_workers
from service.state.tables import OPEN, DeviceRow, TaskKind, TaskRow, WorkerRow, new_id

APPLICATION = "prunery"
# Pinned, so that an upgrade picks up waiting work. A workflow whose steps change needs a new name instead.
APPLICATION_VERSION = "1"
JOB_QUEUE = "jobs"
JOB_WORKFLOW = "advance_job"
TASK_WORKFLOW = "run_task"
POLL_SECONDS = 0.25
_POLLS_A_SECOND = 20


def device_queue(
    device: str, hardware: Mapping[str, object], runtimes: Collection[str], owner: str | None = None
) -> str:
    """Workers share a queue only if any of them can run whatever another can."""
    abilities = json.dumps([hardware, sorted(runtimes)], sort_keys=True)
    kind = f"{device_kind(device)}-{hashlib.sha256(abilities.encode()).hexdigest()[:12]}"
    return f"{kind}-{owner}" if owner else kind


class Queues:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._client = DBOSClient(
            system_database_engine=database.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
            lazy=True,
        )

    def register(self, device_queue: str) -> None:
        """The more workers share a queue, the less often each polls it, so the load on the database stays level."""
        with self._database.read() as db:
            queues = [worker.queue for worker in live_workers(db)]
        for queue, concurrency, count in ((JOB_QUEUE, 4, len(queues)), (device_queue, 1, queues.count(device_queue))):
            seconds = max(POLL_SECONDS, count / _POLLS_A_SECOND)
            self._client.register_queue(queue, worker_concurrency=concurrency, polling_interval_sec=seconds)

    def unregister(self, device_queue: str) -> None:
        self._client.delete_queue(device_queue)

    def enqueue_advance(self, db: Session, job_id: str) -> None:
        """Have some worker decide what the job does next."""
        self._enqueue(db, JOB_QUEUE, JOB_WORKFLOW, job_id, priority=1)

    def add_task(self, db: Session, kind: TaskKind, needs: Needs, yields: bool = False, **columns: Any) -> TaskRow:
        task = TaskRow(id=new_id(), kind=kind, status="queued", needs=asdict(needs), **columns)
        self.dispatch(db, task, yields)
        db.add(task)
        return task

    def dispatch(self, db: Session, task: TaskRow, yields: bool = False) -> None:
        """Queue the task afresh. Any earlier workflow for it finds another id in the row, and does nothing."""
        task.queue = task.workflow_id = None
        task.queue = choose_queue(Needs(**task.needs), live_workers(db), queue_lengths(db), live_devices(db))
        if task.queue is not None:
            # Within a priority the first come is the first served. A job keeps no more tasks open than it has
            # workers, and `yields` when its turn is over, so jobs take turns whatever their size.
            priority = 1 if task.kind in ("analyse", "verify") else 3 if yields else 2
            task.workflow_id = self._enqueue(db, task.queue, TASK_WORKFLOW, task.id, priority)

    def _enqueue(self, db: Session, queue: str, workflow: str, row_id: str, priority: int) -> str:
        handle: Any = self._client.enqueue_in_transaction(
            db.connection(),
            {"queue_name": queue, "workflow_name": workflow, "app_version": APPLICATION_VERSION, "priority": priority},
            row_id,
        )
        return handle.get_workflow_id()


def queue_lengths(db: Session) -> Counter[str | None]:
    """Running tasks included."""
    return Counter(db.scalars(select(TaskRow.queue).where(TaskRow.status.in_(OPEN))))


def choose_queue(
    needs: Needs, workers: Sequence[WorkerRow], lengths: Counter[str | None], devices: Sequence[DeviceRow] = ()
) -> str | None:
    """Among the queues whose workers fit, the one with the fewest tasks per worker. A GPU wins a tie."""
    if needs.timer and not any(each.name == needs.timer and needs.runtime in each.runtimes for each in devices):
        return None
    sizes = Counter(worker.queue for worker in workers if needs.met_by(worker))
    return min(sizes, key=lambda queue: (lengths[queue] // sizes[queue], not queue.startswith("cuda")), default=None)
