"""Passing a step's measurements to the job's device, through the tables and the store, and waiting for the answers."""

import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import delete, select

from service.jobs import tasks
from service.records import File
from service.state.backend import Backend
from service.state.devices import waiting_for_device
from service.state.files import set_owner
from service.state.store import sha256_of
from service.state.tables import JobRow, MeasurementRow, TaskRow, new_id
from service.workers.supervisor import Interrupted

_POLL_SECONDS, _POLL_WHILE_AWAY = 0.05, 1.0
_PATIENCE = 10
"""Times `lost_after_seconds` that the worker waits for a lost device, if other jobs' tasks are waiting for it."""


class DeviceLink:
    """For one attempt at a task. `retrying` calls an action until the database and the store allow it."""

    def __init__(self, backend: Backend, task: TaskRow, interrupted: threading.Event, retrying: Callable) -> None:
        self._backend, self._task, self._interrupted, self._retrying = backend, task, interrupted, retrying
        self._reserved: dict[str, list[str]] = {}
        """By checksum. The dense model's file goes with every measurement, and is stored once."""
        self.away_since: float | None = None

    def ask(self, order: dict[str, Any]) -> dict[str, Any]:
        result, inputs = Path(order.pop("result")), self._retrying(partial(self._store, order["inputs"]))
        models = [
            {Path(path).name: self._retrying(partial(self._store, path)) for path in own} for own in order["models"]
        ]
        row_id = self._retrying(partial(self._post, order | {"models": models, "inputs": inputs}))
        while (answer := self._retrying(partial(self._look, row_id))) is None:
            if self._interrupted.wait(_POLL_WHILE_AWAY if self.away_since else _POLL_SECONDS):
                raise Interrupted
        if answer["sha256"]:
            self._reserved.setdefault(answer["sha256"], []).extend(answer["reserved"])
            self._retrying(partial(self._backend.store.copy, answer["sha256"], result))
        return {"hardware": answer["hardware"], "error": answer["error"]}

    def close(self) -> None:
        if self._reserved:
            with self._backend.database.write() as db:
                db.execute(
                    delete(MeasurementRow).where(
                        MeasurementRow.task_id == self._task.id, MeasurementRow.attempt <= self._task.attempt
                    )
                )
                set_owner(db, [each for own in self._reserved.values() for each in own], None)

    def _store(self, name: str) -> str:
        path = Path(name)
        if (sha256 := sha256_of(path)) not in self._reserved:
            reserved = self._backend.files.reserve([File(name=path.name, size=path.stat().st_size, sha256=sha256)])
            self._backend.store.put(path, sha256)
            self._reserved[sha256] = reserved
        return sha256

    def _post(self, request: dict[str, Any]) -> str:
        with self._backend.database.write() as db:
            task, job = tasks.lock_task(db, self._task.id)
            if task is None or job is None or not tasks.is_current(task, self._task.attempt):
                raise Interrupted
            row = MeasurementRow(id=new_id(), device=job.timer, task_id=task.id, attempt=task.attempt, request=request)
            db.add(row)
        return row.id

    def _look(self, row_id: str) -> dict[str, Any] | None:
        with self._backend.database.read() as db:
            row, job = db.get(MeasurementRow, row_id), db.get(JobRow, self._task.job_id)
            if row is None or job is None:
                raise Interrupted
            if row.answer or not waiting_for_device(db, job):
                self.away_since = None
                return row.answer
            self.away_since = self.away_since or time.monotonic()
            others = select(TaskRow.id).where(TaskRow.status == "queued", TaskRow.queue == self._task.queue)
            is_in_the_way = db.scalar(others.limit(1)) is not None
        # The files are only reserved, and for no more than a day.
        patience = _PATIENCE * self._backend.settings.lost_after_seconds if is_in_the_way else 3600
        if time.monotonic() - self.away_since > patience:
            self._give_way()
        return None

    def _give_way(self) -> None:
        """The task then waits on no queue, until the device is back."""
        with self._backend.database.write() as db:
            task, job = tasks.lock_task(db, self._task.id)
            if task and tasks.is_current(task, self._task.attempt):
                tasks.mark_queued(db, task, job, "its device has been gone for long.")
                self._backend.queues.dispatch(db, task)
        raise Interrupted
