"""Models and datasets."""

from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from service import queries, uploads
from service.api.body_limits import is_multipart
from service.api.multipart import receive_file
from service.route_parameters import BackendDep, IdCursor, Limit
from service.schemas import Dataset, HubModelRequest, Model, Page, Upload
from service.state.backend import Backend
from service.state.store import StoreError
from service.state.tables import UploadKind, new_id

FILE = {"type": "string", "format": "binary"}
FORM = {"multipart/form-data": {"schema": {"type": "object", "required": ["file"], "properties": {"file": FILE}}}}
HUB_NAME = {"application/json": {"schema": HubModelRequest.model_json_schema()}}
router = APIRouter()


def _body(content: dict[str, Any]) -> dict[str, Any]:
    """The routes read their bodies themselves, in order to stream them."""
    return {"requestBody": {"required": True, "content": content}}


@router.post("/models", status_code=201, tags=["models"], openapi_extra=_body(FORM | HUB_NAME))
async def add_model(request: Request, backend: BackendDep) -> Model:
    """Upload a `.pt2` file or an archive of a library's folder, or name a hub model. A job may name the id at once."""
    if is_multipart(request) or not await request.body():
        model_id = await _receive(backend, "model", request)
    else:
        model_id = await run_in_threadpool(uploads.add_hub_model, backend, _hub_name(await request.body()))
    return await run_in_threadpool(get_model, model_id, backend)


@router.get("/models", tags=["models"])
def list_models(backend: BackendDep, limit: Limit = 100, cursor: IdCursor = None) -> Page[Upload]:
    """Newest first."""
    with backend.database.read() as db:
        return queries.upload_page(db, "model", limit, cursor)


@router.get("/models/{model_id}", tags=["models"])
def get_model(model_id: str, backend: BackendDep) -> Model:
    with backend.database.read() as db:
        return queries.model_detail(db, model_id)


@router.delete("/models/{model_id}", status_code=204, tags=["models"])
def delete_model(model_id: str, backend: BackendDep) -> None:
    """Refused while a job names it."""
    with backend.database.even_if_full():
        uploads.delete_upload(backend, "model", model_id)
        free_files(backend)


@router.post("/datasets", status_code=201, tags=["datasets"], openapi_extra=_body(FORM))
async def add_dataset(request: Request, backend: BackendDep) -> Dataset:
    """Upload a data file or an archive. A job may name the id at once."""
    return await run_in_threadpool(get_dataset, await _receive(backend, "dataset", request), backend)


@router.get("/datasets", tags=["datasets"])
def list_datasets(backend: BackendDep, limit: Limit = 100, cursor: IdCursor = None) -> Page[Upload]:
    """Newest first."""
    with backend.database.read() as db:
        return queries.upload_page(db, "dataset", limit, cursor)


@router.get("/datasets/{dataset_id}", tags=["datasets"])
def get_dataset(dataset_id: str, backend: BackendDep) -> Dataset:
    with backend.database.read() as db:
        return queries.dataset_detail(db, dataset_id)


@router.delete("/datasets/{dataset_id}", status_code=204, tags=["datasets"])
def delete_dataset(dataset_id: str, backend: BackendDep) -> None:
    """Refused while a job names it."""
    with backend.database.even_if_full():
        uploads.delete_upload(backend, "dataset", dataset_id)
        free_files(backend)


def free_files(backend: Backend) -> None:
    """Best effort: the workers' periodic garbage collection removes whatever this misses."""
    with suppress(StoreError):
        backend.files.collect(limit=5000)
    backend.database.shrink()


async def _receive(backend: Backend, kind: UploadKind, request: Request) -> str:
    path = backend.scratch / new_id()
    try:
        file = await receive_file(request, path, backend.settings.max_upload_bytes)
        return await run_in_threadpool(uploads.add_file, backend, kind, path, file)
    finally:
        await run_in_threadpool(path.unlink, missing_ok=True)


def _hub_name(body: bytes) -> str:
    try:
        return HubModelRequest.model_validate_json(body).name
    except ValidationError as error:
        raise RequestValidationError([{**each, "loc": ("body", *each["loc"])} for each in error.errors()]) from None
