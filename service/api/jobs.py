"""Jobs, their trials and their files."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, BinaryIO

from fastapi import APIRouter, Header, Query
from fastapi.responses import StreamingResponse

from search.records import Status
from service import cleaning, queries
from service.api.uploads import free_files
from service.jobs import actions, conversions
from service.records import File
from service.refusals import Refusal
from service.route_parameters import BackendDep, IdCursor, Limit, NumberCursor, TrialNumber
from service.schemas import (
    Cleaned,
    CleanRequest,
    ConvertRequest,
    ExtendRequest,
    Id,
    Job,
    JobRequest,
    JobSummary,
    JobTrial,
    LogLine,
    Name,
    Page,
)
from service.state.backend import Backend
from service.state.tables import OPEN

CHUNK_BYTES = 2**20
MEDIA_TYPES = {".json": "application/json", ".html": "text/html", ".csv": "text/csv"}
DOWNLOAD: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"description": "The file. Its ETag is its SHA-256.", "content": {"*/*": {}}}},
}
router = APIRouter(prefix="/jobs", tags=["jobs"])


@router.post("", status_code=202)
def submit_job(
    request: JobRequest, backend: BackendDep, idempotency_key: Annotated[Name | None, Header()] = None
) -> Job:
    """The same request with the same `Idempotency-Key` returns the same job."""
    return get_job(actions.submit(backend, request, idempotency_key), backend)


@router.get("")
def list_jobs(
    backend: BackendDep,
    limit: Limit = 100,
    cursor: IdCursor = None,
    status: Status | None = None,
    q: Annotated[str, Query(max_length=200, pattern=r"^[^\x00]*$", description="An id, or part of a name.")] = "",
    model: Id | None = None,
) -> Page[JobSummary]:
    """Newest first."""
    with backend.database.read() as db:
        return queries.job_page(db, limit, cursor, status, q, model)


@router.get("/{job_id}")
def get_job(job_id: str, backend: BackendDep) -> Job:
    with backend.database.read() as db:
        return queries.job_detail(db, job_id)


@router.delete("/{job_id}", status_code=204)
def delete_job(job_id: str, backend: BackendDep, uploads: bool = False) -> None:
    """Stops the job if it is running. With `uploads`, its model and data go too, unless another job uses them."""
    with backend.database.even_if_full():
        cleaning.delete_job(backend, job_id, uploads)
        free_files(backend)


@router.post("/clean")
def clean_jobs(request: CleanRequest, backend: BackendDep) -> Cleaned:
    """Delete the jobs that ended that long ago, and the old uploads that no other job uses."""
    with backend.database.even_if_full():
        cleaned = cleaning.clean(backend, request)
        free_files(backend)
    return cleaned


@router.post("/{job_id}/convert", status_code=202)
def convert_job(job_id: str, request: ConvertRequest, backend: BackendDep) -> Job:
    """A new job, which builds and verifies this one's weights for another runtime or precision, with no search."""
    return get_job(conversions.convert(backend, job_id, request), backend)


@router.post("/{job_id}/cancel")
def cancel_job(job_id: str, backend: BackendDep) -> Job:
    """Keeps the best so far. A running fine-tune first saves its progress, which can take up to 45 seconds."""
    actions.cancel(backend, job_id)
    return get_job(job_id, backend)


@router.post("/{job_id}/extend", status_code=202)
def extend_job(job_id: str, request: ExtendRequest, backend: BackendDep) -> Job:
    """Add to the budget of a running job, or take an ended one up again."""
    actions.extend(backend, job_id, request)
    return get_job(job_id, backend)


@router.get("/{job_id}/log")
def get_log(job_id: str, backend: BackendDep, limit: Limit = 100, cursor: NumberCursor = 0) -> Page[LogLine]:
    """Oldest first."""
    with backend.database.read() as db:
        return queries.log_page(db, job_id, limit, cursor)


@router.get("/{job_id}/best/{file}", **DOWNLOAD)
def download_best(job_id: str, file: str, backend: BackendDep) -> StreamingResponse:
    """While the job runs, the best so far, which is not yet verified."""
    with backend.database.read() as db:
        files = queries.best_files(db, job_id)
    return _download(backend, files, file)


@router.get("/{job_id}/trials")
def list_trials(
    job_id: str, backend: BackendDep, limit: Limit = 100, cursor: NumberCursor = 0, detail: bool = True
) -> Page[JobTrial]:
    """By number."""
    with backend.database.read() as db:
        return queries.trial_page(db, job_id, limit, cursor, detail)


@router.get("/{job_id}/trials/{number}")
def get_trial(job_id: str, number: TrialNumber, backend: BackendDep) -> JobTrial:
    with backend.database.read() as db:
        return queries.trial_detail(db, job_id, number)


@router.get("/{job_id}/trials/{number}/{file}", **DOWNLOAD)
def download_trial(
    job_id: str, number: TrialNumber, file: str, backend: BackendDep, numbered: bool = False
) -> StreamingResponse:
    """With `numbered`, the file is saved under a name such as `trial-4-model.pt2`."""
    trial = get_trial(job_id, number, backend)
    if not trial.files:
        remedy = "Wait for it to finish." if trial.status in OPEN else "Take one on the front: only those keep files."
        raise Refusal(409, "no_result", f"Trial {number} is {trial.status} and has no files.", remedy)
    return _download(backend, trial.files, file, f"trial-{number}-" if numbered else "")


def _download(backend: Backend, files: list[File], name: str, prefix: str = "") -> StreamingResponse:
    file = next((file for file in files if file.name == name), None)
    if file is None:
        remedy = f"The files are: {', '.join(file.name for file in files)}."
        raise Refusal(404, "not_found", f"There is no file {name!r}.", remedy)
    headers = {
        "Content-Length": str(file.size),
        "Content-Disposition": f'attachment; filename="{prefix}{file.name}"',
        "ETag": f'"{file.sha256}"',
        "Cache-Control": "private, no-cache",
    }
    media_type = MEDIA_TYPES.get(PurePosixPath(name).suffix, "application/octet-stream")
    return stream_object(backend, file.sha256, headers, media_type)


def stream_object(backend: Backend, sha256: str, headers: dict[str, str], media_type: str) -> StreamingResponse:
    return StreamingResponse(_chunks(backend.store.open(sha256)), headers=headers, media_type=media_type)


def _chunks(source: BinaryIO) -> Iterator[bytes]:
    with source:
        while chunk := source.read(CHUNK_BYTES):
            yield chunk
