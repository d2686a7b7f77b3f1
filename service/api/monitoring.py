"""What an operator looks at: health, metrics, the workers, and a log line for each request."""

import logging
import time
from collections.abc import Iterator
from typing import get_args

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from search.records import Status
from service import queries
from service.route_parameters import BackendDep
from service.schemas import Page, Worker
from service.state.backend import Backend
from service.state.fleet import device_kind, live_workers
from service.state.tables import OPEN, JobRow, TaskRow

METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")
logger = logging.getLogger(__name__)
router = APIRouter(tags=["operations"])


@router.get("/healthz")
def check_health(backend: BackendDep) -> dict[str, str]:
    """200 while the database answers and no disk is full. It needs no token."""
    backend.require_room()
    with backend.database.read() as db:
        db.execute(select(JobRow.id).limit(1))
    return {"status": "ok"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    return Response(generate_latest(request.app.state.metrics), media_type=CONTENT_TYPE_LATEST)


@router.get("/api/v1/workers")
def list_workers(backend: BackendDep) -> Page[Worker]:
    """All the live ones, on one page."""
    with backend.database.read() as db:
        return Page[Worker](items=queries.workers(db), next=None)


class RequestObserver:
    """Counts, times and logs each request."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        labels = ["method", "route", "status"]
        self._count = Counter("prunery_requests", "Requests answered.", labels, registry=registry)
        self._seconds = Histogram("prunery_request_seconds", "Time to the first byte.", labels[:2], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()

        async def observe(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).setdefault("x-content-type-options", "nosniff")
                self._record(scope, message["status"], time.monotonic() - started)
            await send(message)

        await self._app(scope, receive, observe)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # Labels come from fixed sets, so that requests cannot make the metrics grow.
        method = scope["method"] if scope["method"] in METHODS else "other"
        route = getattr(scope.get("route"), "name", "other")
        self._count.labels(method, route, status).inc()
        self._seconds.labels(method, route).observe(seconds)
        token = getattr(scope.get("state", {}).get("access"), "name", None)
        fields = {"method": method, "path": scope["path"], "status": status, "ms": round(seconds * 1e3), "token": token}
        is_routine = method == "GET" or route in ("connect_device", "answer_measurement")
        logger.log(logging.DEBUG if is_routine and status < 400 else logging.INFO, "Request", extra=fields)


class _StateCollector(Collector):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self._backend.database.read() as db:
            jobs = dict(db.execute(select(JobRow.status, func.count()).group_by(JobRow.status)).all())
            tasks: list[str] = list(db.scalars(select(TaskRow.status).where(TaskRow.status.in_(OPEN))))
            devices = [device_kind(worker.device) for worker in live_workers(db)]
        yield _gauge("jobs", "Stored jobs.", "status", {status: jobs.get(status, 0) for status in get_args(Status)})
        yield _gauge("tasks", "Unfinished tasks.", "status", {status: tasks.count(status) for status in OPEN})
        yield _gauge("workers", "Live workers.", "device", {kind: devices.count(kind) for kind in ("cpu", "cuda")})


def create_registry(backend: Backend) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_StateCollector(backend))
    ProcessCollector(registry=registry)
    return registry


def _gauge(name: str, meaning: str, label: str, values: dict[str, int]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"prunery_{name}", meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
