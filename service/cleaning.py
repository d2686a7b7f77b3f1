"""Deleting jobs together with the uploads that only they use."""

from collections.abc import Collection

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from service.jobs.actions import existing_job
from service.jobs.rows import lock_job
from service.schemas import Cleaned, CleanRequest
from service.state.backend import Backend
from service.state.database import now
from service.state.files import release_files, unshared_bytes
from service.state.tables import OPEN, JobRow, TaskRow, UploadRow
from service.uploads import uses_upload

_DAY = 24 * 3600
_SUBMITTING_SECONDS = 3600
"""An upload that no job names may be waiting for the rest of its job's files, for about so long."""


def delete_job(backend: Backend, job_id: str, with_uploads: bool) -> None:
    """A worker that is running one of its tasks stops at its next heartbeat."""
    with backend.database.write() as db:
        job = existing_job(db, job_id)
        _remove(db, [job.id], _unused(db, job.upload_ids.values(), [job.id]) if with_uploads else [])


def clean(backend: Backend, request: CleanRequest) -> Cleaned:
    """Jobs that ended that long ago, with their uploads, and the uploads of that age that no job names."""
    with backend.database.write() as db:
        before = now(db) - request.older_than_days * _DAY
        old = db.scalars(select(JobRow.id).where(JobRow.finished_at <= before).order_by(JobRow.id.desc())).all()
        # One may have been extended meanwhile.
        jobs = [job for job in (lock_job(db, job_id) for job_id in old) if job and job.status not in OPEN]
        job_ids, named = [job.id for job in jobs], {each for job in jobs for each in job.upload_ids.values()}
        aged = select(UploadRow.id).where(UploadRow.created_at <= min(before, now(db) - _SUBMITTING_SECONDS))
        upload_ids = _unused(db, {*named, *db.scalars(aged)}, job_ids)
        freed = unshared_bytes(db, _owners(db, job_ids, upload_ids))
        names = {job.id: job.name for job in jobs}
        if not request.dry_run:
            _remove(db, job_ids, upload_ids)
    return Cleaned(jobs=names, uploads=upload_ids, freed_bytes=freed, dry_run=request.dry_run)


def _unused(db: Session, upload_ids: Collection[str], but_by: Collection[str]) -> list[str]:
    """They are locked, so that no job can come to name one."""
    leaving, found = set(but_by), []
    for upload_id in sorted(set(upload_ids)):
        upload = db.get(UploadRow, upload_id, with_for_update=True)
        if upload and leaving.issuperset(db.scalars(select(JobRow.id).where(uses_upload(upload_id)))):
            found.append(upload_id)
    return found


def _owners(db: Session, job_ids: Collection[str], upload_ids: Collection[str]) -> list[str]:
    tasks = (task for job_id in job_ids for task in db.scalars(select(TaskRow.id).where(TaskRow.job_id == job_id)))
    return [*job_ids, *upload_ids, *tasks]


def _remove(db: Session, job_ids: Collection[str], upload_ids: Collection[str]) -> None:
    for job_id in job_ids:
        release_files(db, [job_id])
        release_files(db, select(TaskRow.id).where(TaskRow.job_id == job_id))
        db.execute(delete(JobRow).where(JobRow.id == job_id))
    for upload_id in upload_ids:
        release_files(db, [upload_id])
        db.execute(delete(UploadRow).where(UploadRow.id == upload_id))
