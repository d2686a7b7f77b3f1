"""What users may do to a job: submit, cancel and extend it."""

import logging
import time

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prunery.errors import InputError
from pruning.task_names import check_task
from search.spec import MAX_MINUTES, MAX_TRIALS, Budget
from service.jobs.ending import end_if_cancelled
from service.jobs.idempotency import as_stored, earlier_job
from service.jobs.rows import cancel_open_tasks, lock_job, write_log
from service.jobs.timers import on_its_timer
from service.refusals import Refusal, not_found
from service.schemas import ExtendRequest, JobRequest
from service.state.backend import Backend
from service.state.database import advisory_lock, now
from service.state.fleet import live_workers
from service.state.tables import OPEN, JobRow, UploadRow, new_id

_CANCEL_POLL_SECONDS = 0.2
logger = logging.getLogger(__name__)


def submit(backend: Backend, request: JobRequest, idempotency_key: str | None) -> str:
    """Returns the id of the new job, or of the one that this key already made."""
    with backend.database.write() as db:
        advisory_lock(db, "submit")
        if idempotency_key and (earlier := earlier_job(db, idempotency_key, request)):
            return earlier
        uploads = {
            field: _usable_upload(db, field, upload_id)
            for field in ("model", "dataset", "validation", "test")
            if (upload_id := getattr(request, field))
        }
        check_room(backend, db)
        _check_task(db, request.data.task)
        timer, spec = on_its_timer(db, request.timed_on, request.spec())
        job = JobRow(
            id=new_id(),
            name=request.name or uploads["model"].name,
            status="queued",
            stage="waiting",
            device=request.device,
            timed_on=request.timed_on,
            timer=timer,
            spec=spec.model_dump(mode="json"),
            idempotency_key=idempotency_key,
            request=as_stored(request),
            owner=backend.owner,
            created_at=now(db),
            **{f"{field}_id": upload.id for field, upload in uploads.items()},
        )
        db.add(job)
        backend.queues.enqueue_advance(db, job.id)
    logger.info("Job submitted", extra={"job": job.id})
    return job.id


def cancel(backend: Backend, job_id: str) -> None:
    """Returns when the job has ended. A fine-tune that is running first gets a moment to save its progress."""
    database = backend.database
    with database.even_if_full() as is_full, database.write() as db:
        job = existing_job(db, job_id)
        if job.status in OPEN and job.cancelled_at is None:
            job.cancelled_at = now(db)
            end_if_cancelled(db, job, can_save=not is_full)
            if job.status in OPEN:
                write_log(db, job, "Cancelled. Saving what the fine-tune has learnt.")
    while job.cancelled_at is not None:
        time.sleep(_CANCEL_POLL_SECONDS)
        with database.even_if_full() as is_full, database.write() as db:
            end_if_cancelled(db, job := existing_job(db, job_id), can_save=not is_full)


def extend(backend: Backend, job_id: str, more: ExtendRequest) -> None:
    with backend.database.write() as db:
        job = existing_job(db, job_id)
        if job.error and job.error["kind"] == "input":
            remedy = "Correct the input, and submit a new job."
            raise Refusal(409, "job_failed", f"The job cannot go on: {job.error['detail']}", remedy)
        if job.source:
            remedy = f"Extend the job {job.source['job']}, and convert that again."
            raise Refusal(409, "no_search", "The job is a conversion, and has no search to carry on.", remedy)
        budget = _raised_budget(job, more)
        job.spec = job.spec | {"budget": budget.model_dump()}
        # A private server's workers take only its own jobs, and the one that began this job has gone.
        job.owner = job.owner if job.status in OPEN else backend.owner
        job.round += 1
        job.cancelled_at = job.expected_end = None
        if job.status not in OPEN:
            check_room(backend, db)
            job.status, job.error, job.finished_at = "queued", None, None
        if job.stage in ("verifying", "done"):
            cancel_open_tasks(db, job)
            job.stage = "searching" if job.hardware else "waiting"
        limits = [f"{limit:.4g} {unit}" for unit, limit in budget.model_dump(exclude_none=True).items()]
        write_log(db, job, f"The budget is now {' or '.join(limits)}.")
        backend.queues.enqueue_advance(db, job.id)


def existing_job(db: Session, job_id: str) -> JobRow:
    job = lock_job(db, job_id) if job_id.isalnum() else None
    if job is None:
        raise not_found("job", job_id)
    return job


def _usable_upload(db: Session, field: str, upload_id: str) -> UploadRow:
    kind = "model" if field == "model" else "dataset"
    upload = db.get(UploadRow, upload_id, with_for_update={"read": True})
    if upload is None or upload.kind != kind:
        remedy = f"Upload it to /api/v1/{kind}s, and give the id that comes back as {field}."
        raise Refusal(422, f"unknown_{kind}", f"There is no {kind} {upload_id!r}.", remedy, field)
    if upload.error:
        raise Refusal(422, upload.error["code"], upload.error["detail"], upload.error["remedy"], field)
    return upload


def _check_task(db: Session, name: str | None) -> None:
    """Without a worker, nobody knows which tasks the operator has installed."""
    if name is not None and (workers := live_workers(db)):
        try:
            check_task(name, {task for worker in workers for task in worker.tasks or ()})
        except InputError as error:
            raise Refusal(
                422, error.code, f"{error.detail} {error.remedy}", "Correct it, or leave it out.", "data.task"
            ) from None


def check_room(backend: Backend, db: Session) -> None:
    limit = backend.settings.max_queued_jobs
    if db.scalars(select(func.count()).where(JobRow.status.in_(OPEN))).one() >= limit:
        remedy = "Wait for some to end, cancel some, or raise PRUNERY_MAX_QUEUED_JOBS."
        raise Refusal(429, "queue_full", f"The server already has {limit} unfinished jobs.", remedy)


def _raised_budget(job: JobRow, more: ExtendRequest) -> Budget:
    if job.stage in ("verifying", "done"):
        # The search has stopped at one of its old limits, so only the new ones count.
        trials = more.trials and job.trials_started + more.trials
        minutes = more.minutes and job.elapsed / 60 + more.minutes
    else:
        budget = Budget.model_validate(job.spec["budget"])
        if not ((more.trials and budget.trials) or (more.minutes and budget.seconds)):
            absent, present = ("trials", "minutes") if more.trials else ("minutes", "trials")
            remedy = f"Add {present}, or extend it once it has ended."
            raise Refusal(409, "no_such_limit", f"The job has no limit on its {absent} to raise.", remedy)
        trials = budget.trials and budget.trials + (more.trials or 0)
        minutes = budget.seconds and budget.seconds / 60 + (more.minutes or 0)
    if (trials or 0) > MAX_TRIALS or (minutes or 0) > MAX_MINUTES:
        detail = f"A job may have at most {MAX_TRIALS} trials and {MAX_MINUTES} minutes."
        raise Refusal(422, "budget_too_large", detail, "Add less, or submit a new job.")
    return Budget(trials=trials, minutes=minutes)
