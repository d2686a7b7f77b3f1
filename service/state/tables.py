"""The tables. They are the only truth about a job: DBOS holds nothing but ids. Times are seconds since 1970."""

import json
import secrets
import time
from typing import Any, ClassVar, Literal

from sqlalchemy import BigInteger, Dialect, Double, ForeignKey, Index, MetaData, Text, TypeDecorator, false
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from search.records import Status
from service.records import Stage, UploadStatus

OPEN = ("queued", "running")
UploadKind = Literal["model", "dataset"]
TaskKind = Literal["analyse", "prepare", "run", "verify"]
_DIGITS = "0123456789abcdefghjkmnpqrstvwxyz"


def new_id() -> str:
    """Sixteen characters that sort by time, so that an id is also a list's cursor."""
    number = (time.time_ns() // 1_000_000) << 35 | secrets.randbits(35)
    return "".join(_DIGITS[number >> shift & 31] for shift in range(75, -1, -5))


class JsonText(TypeDecorator[Any]):
    """JSON kept as text, because PostgreSQL's JSON types refuse the NaN of a diverged trial."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(value, separators=(",", ":"))

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else json.loads(value)


class Row(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        Literal: Text,
        float: Double,
        dict[str, Any]: JsonText,
        list[int]: JsonText,
        list[str]: JsonText,
    }


class UploadRow(Row):
    __tablename__ = "uploads"
    __table_args__ = (Index(None, "kind", "id"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[UploadKind]
    name: Mapped[str]
    status: Mapped[UploadStatus]
    size: Mapped[int | None] = mapped_column(BigInteger)
    sha256: Mapped[str | None]
    created_at: Mapped[float]
    summary: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)
    error: Mapped[dict[str, Any] | None]


class JobRow(Row):
    """Whoever changes a job, or one of its tasks, trials or log lines, locks this row first."""

    __tablename__ = "jobs"
    __table_args__ = (Index(None, "status", "id"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    status: Mapped[Status]
    stage: Mapped[Stage]
    model_id: Mapped[str] = mapped_column(ForeignKey("uploads.id"), index=True)
    dataset_id: Mapped[str] = mapped_column(ForeignKey("uploads.id"), index=True)
    validation_id: Mapped[str | None] = mapped_column(ForeignKey("uploads.id"), index=True)
    test_id: Mapped[str | None] = mapped_column(ForeignKey("uploads.id"), index=True)
    device: Mapped[str | None]
    timed_on: Mapped[str | None]
    timer: Mapped[str | None]
    """The connected device that `timed_on` names, if it names one and not a kind of worker."""
    spec: Mapped[dict[str, Any]]
    source: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)
    """For a conversion: the `job` and `trial` that it comes from, with their `plan` and `preparation`."""
    preparation_key: Mapped[str | None] = mapped_column(index=True)
    """Equal for jobs that would measure the same before their search."""
    idempotency_key: Mapped[str | None] = mapped_column(unique=True)
    request: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)
    """As it was submitted, but for its name. The spec changes when the job is extended."""
    owner: Mapped[str | None]
    """The private server that it was submitted to, if it was."""

    created_at: Mapped[float]
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]
    elapsed: Mapped[float] = mapped_column(default=0)
    clock_at: Mapped[float | None]
    """The moment up to which `elapsed` has been counted."""
    expected_end: Mapped[float | None]
    """What `elapsed` will be in the end, by the search's latest estimate."""
    cancelled_at: Mapped[float | None]
    """Set while a cancelled job waits for its fine-tunes to save their progress."""

    revision: Mapped[int] = mapped_column(default=0)
    """Rises with every change that clients are told of. It is the id of a server-sent event."""
    round: Mapped[int] = mapped_column(default=0)
    """Rises when the job is extended or ends, which invalidates workers' cached runs and pending decisions."""
    runs_started: Mapped[int] = mapped_column(default=0)
    runs_ended: Mapped[int] = mapped_column(default=0)
    runs_ranked: Mapped[int] = mapped_column(default=0)
    """How many had ended when the best and the front were worked out."""
    trials_started: Mapped[int] = mapped_column(default=0)
    trials_finished: Mapped[int] = mapped_column(default=0)

    hardware: Mapped[str | None]
    best_run: Mapped[int | None]
    best_task_id: Mapped[str | None]
    best: Mapped[dict[str, Any] | None]
    error: Mapped[dict[str, Any] | None]
    front: Mapped[list[int]] = mapped_column(default=list, deferred=True)
    preparation: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)

    model: Mapped[UploadRow] = relationship(foreign_keys=model_id)
    dataset: Mapped[UploadRow] = relationship(foreign_keys=dataset_id)

    @property
    def best_trial(self) -> int | None:
        """The one that every page, download and export names. Its files are those of `best_task_id`."""
        return self.best["trial"] if self.best else None

    @property
    def is_verified(self) -> bool:
        """A verified result stays the best until another has been verified, whatever an extension finds."""
        return bool(self.best and self.best["verified"])

    @property
    def upload_ids(self) -> dict[str, str]:
        ids = {"model": self.model_id, "data": self.dataset_id, "validation": self.validation_id, "test": self.test_id}
        return {role: upload_id for role, upload_id in ids.items() if upload_id}


class TaskRow(Row):
    """One call into a compute process. It belongs to an upload or to a job."""

    __tablename__ = "tasks"
    __table_args__ = (Index(None, "job_id", "run", unique=True), Index(None, "job_id", "trial"))

    id: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[TaskKind]
    status: Mapped[Status] = mapped_column(index=True)
    upload_id: Mapped[str | None] = mapped_column(ForeignKey("uploads.id", ondelete="CASCADE"), index=True)
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"))
    run: Mapped[int | None]
    trial: Mapped[int | None]

    needs: Mapped[dict[str, Any]]
    queue: Mapped[str | None]
    workflow_id: Mapped[str | None]
    """The one DBOS workflow that may run it; null while no worker fits."""
    worker_id: Mapped[str | None]
    attempt: Mapped[int] = mapped_column(default=0)
    """Only the latest attempt may record a result."""
    failures: Mapped[int] = mapped_column(default=0)

    step: Mapped[dict[str, Any] | None]
    outcome: Mapped[dict[str, Any] | None]
    report: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)
    error: Mapped[dict[str, Any] | None]


class TrialRow(Row):
    """A trial as users see it, rewritten from its runs whenever one of them changes."""

    __tablename__ = "trials"
    __table_args__ = (Index(None, "job_id", "revision"),)

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    revision: Mapped[int]
    task_id: Mapped[str | None]
    """The task whose files it offers."""
    finished_at: Mapped[float | None]
    elapsed: Mapped[float | None]
    lock_wait: Mapped[float]
    figures: Mapped[dict[str, Any]]
    detail: Mapped[dict[str, Any]] = mapped_column(deferred=True)


class LogRow(Row):
    __tablename__ = "log_lines"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)
    revision: Mapped[int] = mapped_column(primary_key=True)
    time: Mapped[float]
    text: Mapped[str]


class FileRow(Row):
    """A reference to a stored object. The object is kept for as long as any row refers to it."""

    __tablename__ = "files"

    id: Mapped[str] = mapped_column(primary_key=True)
    owner_id: Mapped[str | None] = mapped_column(index=True)
    """An upload, a task or a conversion; null while the object is being written, and once it is released."""
    expires_at: Mapped[float | None] = mapped_column(index=True)
    name: Mapped[str]
    size: Mapped[int] = mapped_column(BigInteger)
    sha256: Mapped[str] = mapped_column(index=True)


class WorkerRow(Row):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    pid_space: Mapped[str]
    """Workers that share this can tell from a pid whether the other is alive."""
    pid: Mapped[int]
    device: Mapped[str]
    hardware: Mapped[dict[str, Any]]
    """What it can measure latency on, by `cpu` and `cuda`. With a GPU, `card` has the fields of a `Card`."""
    runtimes: Mapped[dict[str, Any]]
    """By name: None for one that it has, or else what to do about it."""
    tasks: Mapped[list[str] | None]
    """Those that its operator has installed."""
    queue: Mapped[str]
    owner: Mapped[str | None]
    """The private server that started it, if one did. It then serves only the jobs and uploads of that server."""
    started_at: Mapped[float]
    seen_at: Mapped[float]
    lost_at: Mapped[float]
    """When it counts as lost, unless it is heard from again."""

    @property
    def usable_runtimes(self) -> list[str]:
        return sorted(name for name, remedy in self.runtimes.items() if remedy is None)


class DeviceRow(Row):
    """A user's own device. The row stays when its timer stops, so that a job can wait for it."""

    __tablename__ = "devices"

    name: Mapped[str] = mapped_column(primary_key=True)
    session: Mapped[str]
    """Chosen by the timer that connected last."""
    hardware: Mapped[str]
    runtimes: Mapped[list[str]]
    seen_at: Mapped[float]
    lost_at: Mapped[float]

    @property
    def label(self) -> str:
        """As a report's `hardware`."""
        return f"{self.hardware} ({self.name})"


class MeasurementRow(Row):
    """What a running task asks of a device."""

    __tablename__ = "measurements"

    id: Mapped[str] = mapped_column(primary_key=True)
    device: Mapped[str]
    task_id: Mapped[str] = mapped_column(ForeignKey("tasks.id", ondelete="CASCADE"), index=True)
    attempt: Mapped[int]
    request: Mapped[dict[str, Any]]
    answer: Mapped[dict[str, Any] | None]


class TokenRow(Row):
    __tablename__ = "tokens"

    name: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(unique=True)
    read_only: Mapped[bool]
    timer: Mapped[bool] = mapped_column(default=False, server_default=false())
    """It allows only timing, as the device of its own name."""
    created_at: Mapped[float]


class LoginRow(Row):
    __tablename__ = "logins"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    token_name: Mapped[str] = mapped_column(ForeignKey("tokens.name", ondelete="CASCADE"))
    expires_at: Mapped[float]
