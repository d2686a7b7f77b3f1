"""Running one task at a time on the worker's device: claim it, compute, store the files, record the result."""

import json
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from sqlalchemy.orm import Session
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from search.report import Report
from service import queries
from service.failures import failure_of
from service.jobs import tasks
from service.jobs.ending import end_if_cancelled
from service.jobs.rows import advance_clock, write_log
from service.jobs.tasks import StepResult
from service.reporting.html_report import render_report
from service.state.backend import Backend
from service.state.database import OUTAGES
from service.state.files import describe_folder, set_owner
from service.state.store import StoreError, store_errors
from service.state.tables import OPEN, JobRow, TaskRow, UploadRow
from service.workers.device_link import DeviceLink
from service.workers.registration import Registration
from service.workers.supervisor import ComputeProcess, Interrupted, StepFailed
from service.workers.workspace import StepCall, Workspace

STORE_RETRY_SECONDS = 60
T = TypeVar("T")
logger = logging.getLogger(__name__)


class Abandoned(BaseException):
    """Leaves a workflow pending, for its next owner. DBOS would record an `Exception` as the workflow's end."""


@dataclass(frozen=True)
class Attempt:
    task: TaskRow
    job: JobRow | None
    upload: tuple[str, str] | None
    interrupted: threading.Event = field(default_factory=threading.Event)
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Asks a fine-tune to save what it has, where `interrupted` throws the work away."""
    lines: deque[str] = field(default_factory=lambda: deque(maxlen=1000))


class Runner:
    def __init__(self, backend: Backend, registration: Registration, compute: ComputeProcess) -> None:
        self._backend = backend
        self._registration = registration
        self._compute = compute
        self._workspace = Workspace(backend)
        self._device = threading.Lock()
        self._stopping = threading.Event()
        self._released = threading.Event()
        self._attempt: Attempt | None = None
        self._link: DeviceLink | None = None
        self._last_job: str | None = None

    def run(self, task_id: str, workflow_id: str) -> None:
        with self._device:
            attempt = self.retry_database(partial(self._claim, task_id, workflow_id))
            if attempt is None:
                return
            self._attempt, self._last_job = attempt, attempt.task.job_id
            try:
                result = self._work(attempt)
                self.retry_database(partial(self._record, attempt, result))
            finally:
                self._attempt = None
                self._workspace.clear()

    def heartbeat(self) -> None:
        """Renew the registration, advance the job's clock, and interrupt a task that was cancelled or reassigned."""
        attempt = self._attempt
        with self._backend.database.write() as db:
            if attempt and (attempt.lines or tasks.needs_update(self._backend, db, attempt.task)):
                task, job = tasks.lock_task(db, attempt.task.id)
                if task is None or not tasks.is_current(task, attempt.task.attempt):
                    attempt.interrupted.set()
                elif job:
                    advance_clock(self._backend, db, job, counts=not ((link := self._link) and link.away_since))
                    _write_lines(db, job, attempt)
                    if job.cancelled_at is not None:
                        attempt.cancelled.set()
                        end_if_cancelled(db, job)
            self._registration.renew(db)
        # A worker has no port, so this is what a container's health check looks at.
        (self._backend.scratch / "heartbeat").touch()

    @property
    def is_busy(self) -> bool:
        return self._attempt is not None

    def free_idle_resources(self) -> None:
        """When idle, free the disk space and the memory of jobs that have ended."""
        if self._device.acquire(blocking=False):
            try:
                self._last_job = None
                if self._workspace.drop_ended_jobs():
                    self._compute.stop()
            finally:
                self._device.release()
        else:
            self._workspace.drop_deleted_jobs()

    def interrupt(self) -> None:
        """Stop computing, but keep the workflow's slot so that DBOS hands this worker nothing else."""
        self._stopping.set()
        if attempt := self._attempt:
            attempt.interrupted.set()

    def release(self) -> None:
        self._released.set()
        if self._device.acquire(timeout=10):
            self._compute.stop()

    def retry_database(self, action: Callable[[], T]) -> T:
        """Wait out a database outage, however long it lasts."""

        def unless_stopping() -> T:
            if self._stopping.is_set():
                self._released.wait()
                raise Abandoned
            return action()

        return _retrying("the database", OUTAGES, wait=wait_fixed(0.5), sleep=self._stopping.wait)(unless_stopping)

    def _claim(self, task_id: str, workflow_id: str) -> Attempt | None:
        with self._backend.database.write() as db:
            task, job = tasks.lock_task(db, task_id)
            if task is None or task.status not in OPEN or task.workflow_id != workflow_id:
                return None
            tasks.begin(self._backend, db, task, job, self._registration.id, back_to_back=task.job_id == self._last_job)
            self._registration.renew(db)
            upload = None if job else db.get_one(UploadRow, task.upload_id)
            return Attempt(task, job, (upload.kind, upload.name) if upload else None)

    def _work(self, attempt: Attempt) -> StepResult | StepFailed | None:
        """None when it was interrupted."""
        task = attempt.task
        about = {"task": task.id, "kind": task.kind, "job": task.job_id, "trial": task.trial, "attempt": task.attempt}
        logger.info("Task started", extra=about)
        if self._stopping.is_set():
            return None
        try:
            call = self._retry_store(attempt, partial(self._workspace.set_up, task, attempt.job, attempt.upload))
            if task.kind == "verify":
                self._compute.stop()
            value = self._call(attempt, call)
            return self._store(attempt, value)
        except Interrupted:
            logger.info("Task interrupted", extra=about)
            return None
        except StepFailed as failed:
            logger.warning("Task failed: %s", failed, extra=about | {"code": failed.error["code"]})
            if failed.error["code"] == "storage_full":
                attempt.interrupted.wait(5 * self._backend.settings.heartbeat_seconds)
            return failed
        except Exception as error:
            logger.exception("Task failed", extra=about)
            return StepFailed(failure_of(error), retry=True)

    def _call(self, attempt: Attempt, call: StepCall) -> dict[str, Any]:
        link = DeviceLink(self._backend, attempt.task, attempt.interrupted, partial(self._retry_store, attempt))
        self._link, ask = link, link.ask if attempt.job and attempt.job.timer else None
        try:
            events = attempt.interrupted, attempt.lines.append, attempt.cancelled
            return self._compute.call(call.step, call.arguments, call.seconds, *events, ask)
        finally:
            self._link = None
            # What is not given up expires in a day.
            with suppress(*OUTAGES):
                link.close()

    def _store(self, attempt: Attempt, value: dict[str, Any]) -> StepResult:
        out = self._workspace.out
        if attempt.task.kind == "run" and not value["has_files"] and not value["slice"]:
            return StepResult(value)
        if attempt.task.kind == "verify" and attempt.job:
            self._retry_store(attempt, partial(self._write_report_page, attempt.job, Report.model_validate(value)))
        report = (
            json.loads((out / "report.json").read_bytes())
            if attempt.task.kind == "run" and value["has_files"]
            else None
        )
        files = describe_folder(out)
        reserved = self.retry_database(partial(self._backend.files.reserve, files))
        try:
            for file in files:
                self._retry_store(attempt, partial(self._backend.store.put, out / file.name, file.sha256))
        except Exception:
            self.retry_database(partial(self._discard, reserved))
            raise
        return StepResult(value, report, files, reserved)

    def _write_report_page(self, job: JobRow, report: Report) -> None:
        with self._backend.database.read() as db:
            _, preparation = queries.search_inputs(db, job.id)
            trials = queries.all_trials(db, job.id)
        assert preparation is not None
        page = render_report(report, preparation, trials, job.name)
        with store_errors():
            (self._workspace.out / "report.html").write_text(page, encoding="utf-8")

    def _retry_store(self, attempt: Attempt, action: Callable[[], T]) -> T:
        """Wait out a short outage of the store, rather than throw finished work away."""

        def sleep(seconds: float) -> None:
            if attempt.interrupted.wait(seconds):
                raise Interrupted

        patience = {"wait": wait_fixed(1), "stop": stop_after_delay(STORE_RETRY_SECONDS), "sleep": sleep}
        return _retrying("the store", StoreError, **patience)(self.retry_database, action)

    def _discard(self, reserved: list[str]) -> None:
        with self._backend.database.write() as db:
            set_owner(db, reserved, None)

    def _record(self, attempt: Attempt, result: StepResult | StepFailed | None) -> None:
        with self._backend.database.write() as db:
            task, job = tasks.lock_task(db, attempt.task.id)
            if result and task and tasks.is_current(task, attempt.task.attempt):
                if job:
                    _write_lines(db, job, attempt)
                if isinstance(result, StepResult):
                    tasks.succeed(self._backend, db, task, job, result)
                else:
                    tasks.fail(self._backend, db, task, job, result.error, result.retry)
                return
            if isinstance(result, StepResult):
                set_owner(db, result.reserved, None)
        if task and task.status in OPEN and task.workflow_id == attempt.task.workflow_id:
            raise Abandoned


def _retrying(what: str, errors: Any, **settings: Any) -> Retrying:
    def warn(tries: RetryCallState) -> None:
        error = tries.outcome and tries.outcome.exception()
        logger.warning("Waiting for %s: %s", what, getattr(error, "orig", error))

    return Retrying(retry=retry_if_exception_type(errors), before_sleep=warn, reraise=True, **settings)


def _write_lines(db: Session, job: JobRow, attempt: Attempt) -> None:
    while attempt.lines:
        write_log(db, job, attempt.lines.popleft())
