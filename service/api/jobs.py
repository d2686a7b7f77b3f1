"""Jobs, their trials and their files."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, BinaryIO

from fastapi import APIRouter, Header, Query
from fastapi.responses import StreamingResponse

from search.records import Status
from service import queries
from service.api.context import IdCursor, Limit, NumberCursor, Services, TrialNumber
from service.api.uploads import free_files
from service.jobs import requests
from service.refusals import Refusal
from service.schemas import ExtendRequest, File, Id, Job, JobRequest, JobSummary, JobTrial, LogLine, Name, Page
from service.state.backend import Backend
from service.state.tables import OPEN

CHUNK_BYTES = 2**20
MEDIA_TYPES = {".json": "application/json", ".html": "text/html"}
DOWNLOAD: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"description": "The file. Its ETag is its SHA-256.", "content": {"*/*": {}}}},
}
router = APIRouter(prefix="/jobs", tags=["jobs"])


@router.post("", status_code=202)
def submit_job(
    request: JobRequest, services: Services, idempotency_key: Annotated[Name | None, Header()] = None
) -> Job:
    """The same request with the same `Idempotency-Key` returns the same job."""
    return get_job(requests.submit(services, request, idempotency_key), services)


@router.get("")
def list_jobs(
    services: Services,
    limit: Limit = 100,
    cursor: IdCursor = None,
    status: Status | None = None,
    q: Annotated[str, Query(max_length=200, pattern=r"^[^\x00]*$", description="An id, or part of a name.")] = "",
    model: Id | None = None,
) -> Page[JobSummary]:
    """Newest first."""
    with services.database.read() as db:
        return queries.job_page(db, limit, cursor, status, q, model)


@router.get("/{job_id}")
def get_job(job_id: str, services: Services) -> Job:
    with services.database.read() as db:
        return queries.job_detail(db, job_id)


@router.delete("/{job_id}", status_code=204)
def delete_job(job_id: str, services: Services) -> None:
    """Stops the job if it is running, and frees the files that nothing else uses."""
    requests.delete_job(services, job_id)
    free_files(services)


@router.post("/{job_id}/cancel")
def cancel_job(job_id: str, services: Services) -> Job:
    """Keeps the best so far. A job that has ended stays as it is."""
    requests.cancel(services, job_id)
    return get_job(job_id, services)


@router.post("/{job_id}/extend", status_code=202)
def extend_job(job_id: str, request: ExtendRequest, services: Services) -> Job:
    """Add to the budget of a running job, or take an ended one up again."""
    requests.extend(services, job_id, request)
    return get_job(job_id, services)


@router.get("/{job_id}/log")
def get_log(job_id: str, services: Services, limit: Limit = 100, cursor: NumberCursor = 0) -> Page[LogLine]:
    """Oldest first."""
    with services.database.read() as db:
        return queries.log_page(db, job_id, limit, cursor)


@router.get("/{job_id}/best/{file}", **DOWNLOAD)
def download_best(job_id: str, file: str, services: Services) -> StreamingResponse:
    """While the job runs, the best so far, which is not yet verified."""
    with services.database.read() as db:
        files = queries.best_files(db, job_id)
    return _download(services, files, file)


@router.get("/{job_id}/trials")
def list_trials(
    job_id: str, services: Services, limit: Limit = 100, cursor: NumberCursor = 0, detail: bool = True
) -> Page[JobTrial]:
    """By number."""
    with services.database.read() as db:
        return queries.trial_page(db, job_id, limit, cursor, detail)


@router.get("/{job_id}/trials/{number}")
def get_trial(job_id: str, number: TrialNumber, services: Services) -> JobTrial:
    with services.database.read() as db:
        return queries.trial_detail(db, job_id, number)


@router.get("/{job_id}/trials/{number}/{file}", **DOWNLOAD)
def download_trial(job_id: str, number: TrialNumber, file: str, services: Services) -> StreamingResponse:
    trial = get_trial(job_id, number, services)
    if not trial.files:
        remedy = "Wait for it to finish." if trial.status in OPEN else "Take one on the front: only those keep files."
        raise Refusal(409, "no_result", f"Trial {number} is {trial.status} and has no files.", remedy)
    return _download(services, trial.files, file)


def _download(backend: Backend, files: list[File], name: str) -> StreamingResponse:
    file = next((file for file in files if file.name == name), None)
    if file is None:
        remedy = f"The files are: {', '.join(file.name for file in files)}."
        raise Refusal(404, "not_found", f"There is no file {name!r}.", remedy)
    headers = {
        "Content-Length": str(file.size),
        "Content-Disposition": f'attachment; filename="{file.name}"',
        "ETag": f'"{file.sha256}"',
        "Cache-Control": "private, no-cache",
    }
    media_type = MEDIA_TYPES.get(PurePosixPath(name).suffix, "application/octet-stream")
    return StreamingResponse(_chunks(backend.store.open(file.sha256)), headers=headers, media_type=media_type)


def _chunks(source: BinaryIO) -> Iterator[bytes]:
    with source:
        while chunk := source.read(CHUNK_BYTES):
            yield chunk
