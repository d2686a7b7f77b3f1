"""Deciding what a job does next. Any worker may do so at any time, and any number of times."""

import logging
from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from search import conversion
from search.forecast import expected_end
from search.policy import schedule
from search.runs import Finish, Run, Step, Wait
from service.failures import failure, failure_of
from service.jobs.checkpoints import release_earlier_slices
from service.jobs.ending import end_if_cancelled, end_job
from service.jobs.history import History, rank, read_history, record_ranking
from service.jobs.reuse import reuse_preparation
from service.jobs.rows import cancel_open_tasks, lock_job, next_revision, publish_change, write_log
from service.state.backend import Backend
from service.state.database import OUTAGES
from service.state.fleet import live_workers, needs_of, slots_for
from service.state.tables import OPEN, JobRow, TaskRow, UploadRow

TURN_SECONDS = 60
"""Of a job's own clock. After each turn, its next task waits behind those of the other jobs."""
logger = logging.getLogger(__name__)


def advance(backend: Backend, job_id: str) -> None:
    """Queue as many of the job's next tasks as it has workers for."""
    try:
        while _take_step(backend, job_id):
            pass
    except OUTAGES:
        raise
    except Exception as error:
        # Deciding is deterministic, so trying again would fail again and leave the job running for ever.
        logger.exception("The search could not decide what to do next", extra={"job": job_id})
        with backend.database.write() as db:
            if (job := lock_job(db, job_id)) and job.status in OPEN:
                end_job(db, job, "failed", failure_of(error))


def _take_step(backend: Backend, job_id: str) -> bool:
    """Returns whether there may be more to do."""
    with backend.database.read() as db:
        seen = db.get(JobRow, job_id)
        if seen is None or seen.stage not in ("waiting", "searching"):
            return False
        history = read_history(db, seen) if seen.stage == "searching" else None
        slots = slots_for(seen, live_workers(db))
    if history is None:
        return _start(backend, job_id)
    if seen.cancelled_at is not None:
        with backend.database.write() as db:
            if job := lock_job(db, job_id):
                end_if_cancelled(db, job)
        return False

    # Deciding can be slow, so it runs outside any transaction. The write below checks that the job has not changed.
    runs_ended = len(history.runs) - history.open_runs
    ranking = rank(history) if runs_ended > seen.runs_ranked else None
    decision: Step | Wait | Finish = Wait()
    if history.open_runs < slots:
        decide = conversion.decide if history.preparation.conversion else schedule.decide
        decision = decide(history.state(seen.elapsed, slots))
    if isinstance(decision, Wait) and not history.open_runs:
        raise RuntimeError("The search waits, but no run is open")
    if ranking is None and isinstance(decision, Wait):
        return False

    with backend.database.write() as db:
        job = lock_job(db, job_id)
        if job is None or job.stage != "searching" or job.round != seen.round:
            return job is not None
        if ranking:
            record_ranking(db, job, ranking)
            release_earlier_slices(db, job, history)
        if isinstance(decision, Wait) or job.cancelled_at is not None:
            return False
        if job.runs_started != len(history.runs):
            # Another worker queued a run meanwhile, and will also fill the remaining slots.
            return False
        if not isinstance(decision, Finish):
            _queue_run(backend, db, job, history, decision, slots)
            return job.runs_started - job.runs_ended < slots
        if job.runs_ended != runs_ended:
            return True
        _finish_search(backend, db, job, history, decision.winner)
        return False


def _start(backend: Backend, job_id: str) -> bool:
    with backend.database.write() as db:
        job = lock_job(db, job_id)
        if job is None or job.stage != "waiting":
            return False
        uploads = [db.get_one(UploadRow, upload_id) for upload_id in job.upload_ids.values()]
        if failed := [upload for upload in uploads if upload.status == "failed"]:
            end_job(db, job, "failed", failed[0].error)
        elif all(upload.status == "ready" for upload in uploads):
            if not job.source and reuse_preparation(db, job, uploads):
                return True
            job.stage = "preparing"
            next_revision(job)
            backend.queues.add_task(db, "prepare", needs_of(job, timed=True), job_id=job.id)
    return False


def _queue_run(backend: Backend, db: Session, job: JobRow, history: History, step: Step, slots: int) -> None:
    if step.index != job.runs_started:
        raise RuntimeError(f"The search numbered run {job.runs_started} as {step.index}")
    job.runs_started += 1
    runs = [*history.runs, Run(step=step, status="queued")]
    job.expected_end = expected_end(replace(history, runs=runs).state(step.clock, slots))
    if not history.runs and job.expected_end:
        write_log(db, job, f"The job should take about {max(1, round(job.expected_end / 60))} min in all.")
    before = history.runs[-1].step.clock if history.runs else 0
    yields = step.clock // TURN_SECONDS > before // TURN_SECONDS
    columns = {"job_id": job.id, "run": step.index, "trial": step.trial, "step": step.model_dump()}
    publish_change(db, job, backend.queues.add_task(db, "run", needs_of(job, step.is_timed), yields, **columns))


def _finish_search(backend: Backend, db: Session, job: JobRow, history: History, winner: int | None) -> None:
    if winner is None:
        errors = select(TaskRow.error).where(TaskRow.job_id == job.id, TaskRow.status == "failed")
        error = db.scalar(errors.order_by(TaskRow.run).limit(1)) or failure(
            "no_trial", "The budget ran out before any trial had finished.", "Extend the job, or give it more minutes."
        )
        end_job(db, job, "failed", error)
        return
    cancel_open_tasks(db, job)
    job.stage, job.expected_end = "verifying", job.elapsed + history.preparation.space.verify_seconds
    write_log(db, job, f"Verifying trial {history.runs[winner].step.trial} from its files.")
    backend.queues.add_task(db, "verify", needs_of(job, timed=True), job_id=job.id, step={"winner": winner})
