"""Rows as responses. Each query walks an index, so its cost does not grow with the number of stored jobs."""

import re
from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

from sqlalchemy import ColumnElement, or_, select
from sqlalchemy.orm import Session, selectinload, undefer

from search.records import STATE_FILE, Preparation, Status
from search.report import Report
from search.spec import JobSpec
from service.jobs.ending import is_slice
from service.jobs.rows import open_tasks
from service.jobs.tasks import describe
from service.records import File
from service.refusals import Refusal, not_found
from service.reporting.parts import worst_parts
from service.schemas import (
    Dataset,
    Job,
    JobEvent,
    JobSummary,
    JobTrial,
    LogLine,
    Model,
    Page,
    Progress,
    Upload,
    Worker,
)
from service.state.files import files_of
from service.state.fleet import device_kind, live_workers, waiting_for, waiting_for_turn
from service.state.tables import OPEN, FileRow, JobRow, LogRow, TaskRow, TrialRow, UploadKind, UploadRow

FOR_USERS = FileRow.name != STATE_FILE
NO_DETAIL: dict[str, Any] = {"ratios": {}, "widths": {}, "curve": []}


def model_detail(db: Session, model_id: str) -> Model:
    return Model.model_validate(_upload_row(db, "model", model_id), from_attributes=True)


def dataset_detail(db: Session, dataset_id: str) -> Dataset:
    return Dataset.model_validate(_upload_row(db, "dataset", dataset_id), from_attributes=True)


def _upload_row(db: Session, kind: UploadKind, upload_id: str) -> UploadRow:
    upload = db.get(UploadRow, upload_id) if upload_id.isalnum() else None
    if upload is None or upload.kind != kind:
        raise not_found(kind, upload_id)
    return upload


def upload_page(db: Session, kind: UploadKind, limit: int, cursor: str | None) -> Page[Upload]:
    query = select(UploadRow).where(UploadRow.kind == kind).order_by(UploadRow.id.desc()).limit(limit + 1)
    rows = db.scalars(query.where(UploadRow.id < cursor) if cursor else query).all()
    items = [Upload.model_validate(row, from_attributes=True) for row in rows[:limit]]
    return Page[Upload](items=items, next=items[-1].id if len(rows) > limit else None)


def job_row(db: Session, job_id: str) -> JobRow:
    job = db.get(JobRow, job_id) if job_id.isalnum() else None
    if job is None:
        raise not_found("job", job_id)
    return job


def job_detail(db: Session, job_id: str) -> Job:
    job = job_row(db, job_id)
    own = {"preparation": job.preparation, "converted_from": job.source}
    return Job.model_validate(_job_fields(db, [job], is_brief=False)[0] | own)


def job_event(db: Session, job: JobRow) -> JobEvent:
    return JobEvent.model_validate(_job_fields(db, [job], is_brief=True)[0] | {"front": job.front})


def job_page(
    db: Session,
    limit: int,
    cursor: str | None,
    status: Status | None = None,
    text: str | None = None,
    model: str | None = None,
) -> Page[JobSummary]:
    query = select(JobRow).options(selectinload(JobRow.model), selectinload(JobRow.dataset))
    if cursor:
        query = query.where(JobRow.id < cursor)
    query = query.where(*job_filters(status, text, model))
    rows = db.scalars(query.order_by(JobRow.id.desc()).limit(limit + 1)).all()
    items = [JobSummary.model_validate(fields) for fields in _job_fields(db, rows[:limit], is_brief=True)]
    return Page[JobSummary](items=items, next=items[-1].id if len(rows) > limit else None)


def job_filters(status: Status | None, text: str | None, model: str | None) -> list[ColumnElement[bool]]:
    filters = [column == value for column, value in ((JobRow.status, status), (JobRow.model_id, model)) if value]
    return [*filters, or_(JobRow.id == text, JobRow.name.regexp_match(_any_spelling(text)))] if text else filters


def _any_spelling(text: str) -> str:
    """A pattern for either case, and for accents as macOS stores them. SQLite's LIKE folds only ASCII."""

    def choices(letter: str) -> str:
        spellings = {
            normalize(form, each) for each in (letter, letter.lower(), letter.upper()) for form in ("NFC", "NFD")
        }
        return f"(?:{'|'.join(map(re.escape, sorted(spellings)))})"

    return "".join(map(choices, normalize("NFC", text)))


def search_inputs(db: Session, job_id: str) -> tuple[JobSpec, Preparation | None]:
    job = job_row(db, job_id)
    return JobSpec.model_validate(job.spec), Preparation.model_validate(job.preparation) if job.preparation else None


def trials_where(
    db: Session, job: JobRow, *conditions: ColumnElement[bool], detail: bool = True, limit: int | None = None
) -> list[tuple[int, JobTrial]]:
    """By number, each with the revision at which it last changed."""
    query = select(TrialRow).where(TrialRow.job_id == job.id, *conditions).order_by(TrialRow.number).limit(limit)
    rows = db.scalars(query.options(undefer(TrialRow.detail)) if detail else query).all()
    files, front = files_of(db, [job.best_task_id, *(row.task_id for row in rows)], FOR_USERS), set(job.front)

    def trial(row: TrialRow) -> JobTrial:
        own = {
            "on_front": row.number in front,
            "finished_at": row.finished_at,
            "elapsed_seconds": row.elapsed,
            "lock_wait_seconds": row.lock_wait,
            "files": files[row.task_id] or (files[job.best_task_id] if row.number == job.best_trial else []),
        }
        return JobTrial.model_validate(row.figures | (row.detail if detail else NO_DETAIL) | own)

    return [(row.revision, trial(row)) for row in rows]


def all_trials(db: Session, job_id: str, detail: bool = True) -> list[JobTrial]:
    return [trial for _, trial in trials_where(db, job_row(db, job_id), detail=detail)]


def trial_page(db: Session, job_id: str, limit: int, cursor: int, detail: bool) -> Page[JobTrial]:
    found = trials_where(db, job_row(db, job_id), TrialRow.number >= cursor, detail=detail, limit=limit + 1)
    trials = [trial for _, trial in found]
    return Page[JobTrial](items=trials[:limit], next=str(trials[limit].number) if len(trials) > limit else None)


def trial_detail(db: Session, job_id: str, number: int) -> JobTrial:
    for _, trial in trials_where(db, job_row(db, job_id), TrialRow.number == number):
        return trial
    raise not_found("trial", number)


def trials_in_training(db: Session, job_id: str) -> list[int]:
    """Those with a slice of a fine-tune under way or queued. A trial's own status is that of its result."""
    return sorted(
        {task.trial for task in open_tasks(db, job_row(db, job_id)) if task.trial is not None and is_slice(task)}
    )


def best_files(db: Session, job_id: str) -> list[File]:
    job = job_row(db, job_id)
    if job.best_task_id is None:
        remedy = "Wait for a trial to finish." if job.status in OPEN else "See the job's error, or extend the job."
        raise Refusal(409, "no_result", f"The job is {job.status} and has no result.", remedy)
    return files_of(db, [job.best_task_id], FOR_USERS)[job.best_task_id]


def log_lines(db: Session, job_id: str, after: int, until: int, limit: int | None = None) -> list[tuple[int, LogLine]]:
    query = select(LogRow).where(LogRow.job_id == job_id, LogRow.revision > after, LogRow.revision <= until)
    rows = db.scalars(query.order_by(LogRow.revision).limit(limit))
    return [(row.revision, LogLine.model_validate(row, from_attributes=True)) for row in rows]


def log_page(db: Session, job_id: str, limit: int, cursor: int) -> Page[LogLine]:
    lines = log_lines(db, job_id, cursor, job_row(db, job_id).revision, limit + 1)
    following = str(lines[limit - 1][0]) if len(lines) > limit else None
    return Page[LogLine](items=[line for _, line in lines[:limit]], next=following)


def log_tail(db: Session, job_id: str, count: int) -> list[LogLine]:
    rows = db.scalars(select(LogRow).where(LogRow.job_id == job_id).order_by(LogRow.revision.desc()).limit(count))
    return [LogLine.model_validate(row, from_attributes=True) for row in rows][::-1]


def workers(db: Session) -> list[Worker]:
    running = {task.worker_id: task for task in db.scalars(select(TaskRow).where(TaskRow.status == "running"))}
    found = []
    for row in live_workers(db):
        task = running.get(row.id)
        fields = {name: getattr(row, name) for name in ("id", "host", "pid", "device", "started_at", "seen_at")}
        doing = {"job": task and task.job_id, "activity": task and describe(task)}
        abilities = {"hardware": row.hardware[device_kind(row.device)], "runtimes": row.usable_runtimes}
        found.append(Worker.model_validate(fields | doing | abilities))
    return found


def _job_fields(db: Session, jobs: Sequence[JobRow], is_brief: bool) -> list[dict[str, Any]]:
    files = files_of(db, (job.best_task_id for job in jobs), FOR_USERS)
    fleet = live_workers(db) if any(job.status in OPEN for job in jobs) else []
    busy = select(TaskRow.worker_id, TaskRow.job_id).where(TaskRow.status == "running", TaskRow.job_id.is_not(None))
    running = {row.worker_id: row.job_id for row in db.execute(busy)} if fleet else {}
    same = ("id", "name", "status", "stage", "device", "timed_on", "created_at", "started_at", "finished_at")
    found = []
    for job in jobs:
        spec, is_open = JobSpec.model_validate(job.spec), job.status in OPEN
        lacking = waiting_for(job, fleet) if is_open else None
        derived = {
            "waiting_for": lacking or (waiting_for_turn(job, fleet, running) if is_open else None),
            "model": job.model_id,
            "model_name": job.model.name,
            "dataset": job.dataset_id,
            "dataset_name": job.dataset.name,
            "validation": job.validation_id,
            "test": job.test_id,
            "spec": spec,
            "elapsed_seconds": job.elapsed,
            "progress": _progress(job, spec, is_stuck=lacking is not None),
            "files": files[job.best_task_id],
            "error": job.error,
        }
        found.append({name: getattr(job, name) for name in same} | derived | _result_fields(job, is_brief))
    return found


def _result_fields(job: JobRow, is_brief: bool) -> dict[str, Any]:
    """The job's verdict is only ever a verified one, since programs ship a model on it."""
    best = Report.model_validate(job.best) if job.best else None
    if best and is_brief:
        # A thousand parts and some pictures are too much for each job of a list, or for every second of a stream.
        best.parts, best.changed = worst_parts(best), None
    if best is None or not best.verified or job.status in OPEN:
        return {"best": best, "verdict": None, "goal_met": None, "parts": []}
    return {"best": best, "verdict": best.verdict, "goal_met": best.verdict == "met", "parts": best.parts}


def _progress(job: JobRow, spec: JobSpec, is_stuck: bool) -> Progress:
    end, trials = job.expected_end or spec.budget.seconds, spec.budget.trials
    fraction = job.elapsed / end if end else job.trials_finished / trials if trials else 0
    return Progress(
        trials_finished=job.trials_finished,
        trials_started=job.trials_started,
        fraction=1 if job.status == "succeeded" else min(fraction, 0.99),
        seconds_left=end - job.elapsed
        if end and end > job.elapsed + 1 and job.status in OPEN and not is_stuck
        else None,
    )
