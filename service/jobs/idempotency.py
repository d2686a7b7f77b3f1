"""Recognising a request that has been made before."""

import hashlib
from functools import reduce
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from service.refusals import Refusal
from service.schemas import JobRequest
from service.state.tables import JobRow

# Stored checksums cover every field that version 0.1.0 had. One added since counts only where it is not the default.
_LATER_FIELDS = (
    "precision",
    "goal.latency_ms",
    "goal.size_mb",
    "cuts.rescale",
    "cuts.stock",
    "latency.dtype",
    "data.input_range",
)
_LATER_DATA_FIELDS = ("delimiter", "header", "skip_rows", "decimal", "sheet", "encoding", "pixel_range", "prefix")


def request_checksum(request: JobRequest) -> str:
    left_out: dict[str, Any] = {}
    for path in (*_LATER_FIELDS, *(f"data.{name}" for name in _LATER_DATA_FIELDS)):
        *sections, name = path.split(".")
        owner = reduce(getattr, sections, request)
        if getattr(owner, name) == type(owner).model_fields[name].default:
            reduce(lambda part, section: part.setdefault(section, {}), sections, left_out)[name] = True
    return hashlib.sha256(request.model_dump_json(exclude=left_out).encode()).hexdigest()


def earlier_job(db: Session, idempotency_key: str, checksum: str) -> str | None:
    job = db.scalar(select(JobRow).where(JobRow.idempotency_key == idempotency_key))
    if job and job.request_sha256 != checksum:
        detail = f"This Idempotency-Key made the job {job.id}, from a different request."
        raise Refusal(409, "idempotency_conflict", detail, "Use a new key for a new job.")
    return job.id if job else None
