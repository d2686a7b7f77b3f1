"""A worker's row in the `workers` table, which its heartbeats keep fresh."""

import os
import socket
from contextlib import suppress
from typing import Any

import psutil
from sqlalchemy import delete, update
from sqlalchemy.orm import Session

from pruning.runtimes import runtimes
from pruning.task_names import installed_tasks
from service.settings import Settings
from service.state.database import now
from service.state.queues import device_queue
from service.state.tables import WorkerRow, new_id


class Registration:
    def __init__(self, settings: Settings, device: str, hardware: dict[str, Any], owner: str | None = None) -> None:
        self.id = new_id()
        remedies = {name: runtime.missing() for name, runtime in runtimes().items()}
        usable = [name for name, remedy in remedies.items() if remedy is None]
        self.queue = device_queue(device, hardware, usable, owner)
        self._lost_after = settings.lost_after_seconds
        self._pid_space = _pid_space()
        self._columns = {
            "device": device,
            "hardware": hardware,
            "runtimes": remedies,
            "tasks": installed_tasks(),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "owner": owner,
        }

    def renew(self, db: Session) -> None:
        """Record a heartbeat. The row is inserted if it is missing, as it is after the worker was declared lost."""
        times = {"seen_at": now(db), "lost_at": now(db) + self._lost_after}
        if db.scalar(update(WorkerRow).where(WorkerRow.id == self.id).values(times).returning(WorkerRow.id)) is None:
            names = {"id": self.id, "queue": self.queue, "pid_space": self._pid_space}
            db.add(WorkerRow(started_at=now(db), **names, **self._columns, **times))

    def leave(self, db: Session) -> None:
        db.execute(delete(WorkerRow).where(WorkerRow.id == self.id))

    def is_dead_locally(self, other: WorkerRow) -> bool:
        """Whether `other` ran on this machine and has exited, which is known before its heartbeat times out."""
        if other.pid_space != self._pid_space:
            return False
        try:
            return psutil.Process(other.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)


def _pid_space() -> str:
    """Containers on one host may share its name, but not its pids."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace}"
