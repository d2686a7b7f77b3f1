"""The users' own devices: the timer's file, and the routes that it calls."""

import asyncio
import time
from importlib.resources import files
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from service import devices
from service.api.jobs import DOWNLOAD, stream_object
from service.refusals import Refusal, not_found
from service.route_parameters import BackendDep
from service.schemas import Device, DeviceFailure, DeviceGreeting, DeviceName, DeviceWelcome, Id, Measurement, Page
from service.state.backend import Backend
from service.state.tables import new_id

TIMER_PATH, DEVICES_PATH = "/timer.py", "/api/v1/devices"
_POLL_SECONDS, _LONGEST_POLL = 0.1, 20
_MOST_RESULT_BYTES = 2**30
_NPZ = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
router = APIRouter(tags=["devices"])


@router.get(TIMER_PATH, include_in_schema=False)
def download_timer() -> Response:
    return Response((files("pruning.timing") / "timer.py").read_bytes(), media_type="text/x-python")


@router.get(DEVICES_PATH)
def list_devices(backend: BackendDep) -> Page[Device]:
    """All that are connected, on one page. `GET /timer.py` gives the program that calls the other routes here."""
    with backend.database.read() as db:
        return Page[Device](items=devices.connected(db), next=None)


@router.post(DEVICES_PATH + "/{name}")
def connect_device(name: DeviceName, greeting: DeviceGreeting, backend: BackendDep) -> DeviceWelcome:
    """Also the heartbeat."""
    devices.greet(backend, name, greeting)
    return DeviceWelcome(heartbeat_seconds=backend.settings.lost_after_seconds / 6)


@router.get(DEVICES_PATH + "/{name}/measurement", response_model=Measurement, responses={204: {}})
async def take_measurement(
    name: DeviceName, session: Annotated[Id, Query()], request: Request, backend: BackendDep
) -> Measurement | Response:
    """It waits some seconds for one."""
    deadline = time.monotonic() + min(_LONGEST_POLL, backend.settings.lost_after_seconds / 2)
    while time.monotonic() < deadline and not request.app.state.closing and not await request.is_disconnected():
        if found := await run_in_threadpool(devices.next_measurement, backend, name, session):
            return found
        await asyncio.sleep(_POLL_SECONDS)
    return Response(status_code=204)


@router.get(DEVICES_PATH + "/{name}/measurements/{measurement_id}/files/{sha256}", **DOWNLOAD)
def download_to_device(name: DeviceName, measurement_id: Id, sha256: str, backend: BackendDep) -> StreamingResponse:
    order = _open(backend, name, measurement_id)
    if sha256 not in (order.inputs, *(each for model in order.models for each in model.values())):
        raise not_found("file", sha256)
    return stream_object(backend, sha256, {"Cache-Control": "no-store"}, "application/octet-stream")


@router.put(
    DEVICES_PATH + "/{name}/measurements/{measurement_id}",
    status_code=204,
    openapi_extra={"requestBody": {"required": True, "content": _NPZ}},
)
async def answer_measurement(name: DeviceName, measurement_id: Id, request: Request, backend: BackendDep) -> None:
    """An .npz with the seconds of each turn, or with the model's outputs."""
    await run_in_threadpool(_open, backend, name, measurement_id)
    path = backend.scratch / new_id()
    try:
        with path.open("wb") as file:
            async for chunk in request.stream():
                if file.tell() + len(chunk) > _MOST_RESULT_BYTES:
                    raise Refusal(413, "request_too_large", "The outputs are over 1 GiB.", "Time a smaller batch.")
                await run_in_threadpool(file.write, chunk)
        await run_in_threadpool(devices.answer, backend, name, measurement_id, path)
    finally:
        path.unlink(missing_ok=True)


@router.post(DEVICES_PATH + "/{name}/measurements/{measurement_id}/failure", status_code=204)
def fail_measurement(name: DeviceName, measurement_id: Id, failure: DeviceFailure, backend: BackendDep) -> None:
    _open(backend, name, measurement_id)
    devices.answer(backend, name, measurement_id, None, failure.detail)


def _open(backend: Backend, name: str, measurement_id: str) -> Measurement:
    with backend.database.read() as db:
        return devices.measurement(db, name, measurement_id)
