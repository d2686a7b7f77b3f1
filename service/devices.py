"""What a device's timer may do: announce itself, take a measurement, and answer it."""

from dataclasses import asdict
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from service.jobs.rows import lock_job, next_revision, open_tasks
from service.records import File
from service.refusals import Refusal, not_found
from service.schemas import Device, DeviceGreeting, Measurement
from service.state.backend import Backend
from service.state.database import advisory_lock, now
from service.state.devices import live_devices, open_measurements, waiting_for_device
from service.state.files import set_owner
from service.state.fleet import needs_of
from service.state.store import sha256_of
from service.state.tables import DeviceRow, JobRow, MeasurementRow, TaskRow


def greet(backend: Backend, name: str, greeting: DeviceGreeting) -> None:
    """A timer that has just started takes the name over, and any other that had it is refused from then on."""
    if name.lower() in ("cpu", "cuda"):
        raise Refusal(422, "bad_name", f"{name!r} stands for a kind of worker.", "Give the device another name.")
    with backend.database.write() as db:
        advisory_lock(db, f"device {name}")
        if not greeting.is_new:
            _own_row(db, name, greeting.session)
        times = {"seen_at": now(db), "lost_at": now(db) + backend.settings.lost_after_seconds}
        db.merge(DeviceRow(name=name, **greeting.model_dump(exclude={"is_new"}), **times))
        if greeting.is_new:
            _adopt_jobs(backend, db, name)


def next_measurement(backend: Backend, name: str, session: str) -> Measurement | None:
    """The same one is given until it has been answered, so a timer that was killed goes on where it was."""
    with backend.database.read() as db:
        _own_row(db, name, session)
        for row in open_measurements(db, name):
            if not waiting_for_device(db, db.get_one(JobRow, db.get_one(TaskRow, row.task_id).job_id)):
                return Measurement(id=row.id, **row.request)
    return None


def measurement(db: Session, name: str, measurement_id: str) -> Measurement:
    for row in open_measurements(db, name):
        if row.id == measurement_id:
            return Measurement(id=row.id, **row.request)
    raise not_found("measurement", measurement_id)


def answer(backend: Backend, name: str, measurement_id: str, result: Path | None, error: str | None = None) -> None:
    """The result stays a reservation in the store, which the worker gives up when it has read it."""
    files = [File(name="result.npz", size=result.stat().st_size, sha256=sha256_of(result))] if result else []
    reserved = backend.files.reserve(files)
    if result:
        backend.store.put(result, files[0].sha256)
    with backend.database.write() as db:
        row = db.get(MeasurementRow, measurement_id, with_for_update=True)
        if row and row.device == name and row.answer is None:
            hardware, sha256 = db.get_one(DeviceRow, name).label, files[0].sha256 if files else None
            row.answer = {"hardware": hardware, "error": error, "sha256": sha256, "reserved": reserved}
        else:
            set_owner(db, reserved, None)


def connected(db: Session) -> list[Device]:
    def job_of(name: str) -> str | None:
        return next((db.get_one(TaskRow, row.task_id).job_id for row in open_measurements(db, name)), None)

    fields = ("name", "hardware", "runtimes", "seen_at")
    return [Device(job=job_of(row.name), **{name: getattr(row, name) for name in fields}) for row in live_devices(db)]


def _own_row(db: Session, name: str, session: str) -> None:
    if (row := db.get(DeviceRow, name)) is None:
        raise not_found("device", name)
    if row.session != session:
        raise Refusal(409, "name_taken", f"Another timer has connected as {name}.", "Give each device its own name.")


def _adopt_jobs(backend: Backend, db: Session, name: str) -> None:
    """Those that named the device before it had ever connected, and so wait for a worker with that hardware."""
    waiting = select(JobRow.id).where(JobRow.status == "queued", JobRow.timed_on == name, JobRow.timer.is_(None))
    for job_id in db.scalars(waiting.order_by(JobRow.id)).all():
        if (job := lock_job(db, job_id)) and job.started_at is None and job.hardware is None:
            job.timer = name
            next_revision(job)
            for task in open_tasks(db, job):
                task.needs = asdict(needs_of(job, timed=True))
                backend.queues.dispatch(db, task)
