"""The users' own devices, on which a timer runs, and whether one can serve a job just now."""

import shlex
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from service.state.database import now
from service.state.tables import DeviceRow, JobRow, MeasurementRow, TaskRow


def live_devices(db: Session) -> Sequence[DeviceRow]:
    return db.scalars(select(DeviceRow).where(DeviceRow.lost_at > now(db)).order_by(DeviceRow.name)).all()


def waiting_for_device(db: Session, job: JobRow) -> str | None:
    """None unless the job is timed on a device that cannot serve it."""
    if job.timer is None:
        return None
    device, runtime = db.get(DeviceRow, job.timer), job.spec["latency"]["runtime"]
    start, command = f"Waiting for the device {job.timer}", f"`python timer.py URL --name {shlex.quote(job.timer)}`"
    if device is None or device.lost_at <= now(db):
        return f"{start}, which is not connected. On it, run {command}."
    if runtime not in device.runtimes:
        return f"{start}, which lacks the runtime {runtime}. Install it there, and run {command} again."
    if job.hardware not in (None, device.label):
        return f"{start}. The job was timed on {job.hardware} so far, and {device.hardware} has taken the name."
    return None


def open_measurements(db: Session, device: str) -> Sequence[MeasurementRow]:
    """Those that a worker is waiting for, the oldest first."""
    is_awaited = (TaskRow.status == "running") & (TaskRow.attempt == MeasurementRow.attempt)
    query = select(MeasurementRow).join(TaskRow).where(MeasurementRow.device == device, is_awaited)
    return db.scalars(query.where(MeasurementRow.answer.is_(None)).order_by(MeasurementRow.id)).all()
