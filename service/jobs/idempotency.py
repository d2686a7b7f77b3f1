"""Recognising a request that has been made before."""

from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from service.refusals import Refusal
from service.schemas import JobRequest
from service.state.tables import JobRow


def as_stored(request: JobRequest) -> dict[str, Any]:
    return request.model_dump(mode="json", exclude={"name"})


def earlier_job(db: Session, idempotency_key: str, request: JobRequest) -> str | None:
    job = db.scalar(select(JobRow).where(JobRow.idempotency_key == idempotency_key))
    if job is None:
        return None
    # Reading it again gives it the defaults of any field that it lacks.
    if as_stored(JobRequest.model_validate(job.request)) != as_stored(request) or request.name not in (None, job.name):
        detail = f"This Idempotency-Key made the job {job.id}, from a different request."
        raise Refusal(409, "idempotency_conflict", detail, "Use a new key for a new job.")
    return job.id
