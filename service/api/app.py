"""Putting the application together."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from service import dashboard
from service.api import access, devices, events, exports, jobs, monitoring, uploads
from service.api.body_limits import BodyLimits
from service.api.one_time import OneTimeSecrets
from service.api.problems import MEDIA_TYPE, handle_errors
from service.schemas import Problem
from service.state.backend import Backend

REFUSALS: dict[int | str, dict[str, Any]] = {"default": {"model": Problem, "description": "A refusal."}}


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add what happens in middleware and error handlers, where FastAPI cannot see it."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}, {}]
        problem = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
        for operations_of_path in schema["paths"].values():
            for operation in operations_of_path.values():
                operation["responses"]["default"]["content"] = problem
        return schema


def create_app(backend: Backend, one_time: OneTimeSecrets | None = None) -> FastAPI:
    """With `one_time` it is a private server, where every request needs a token."""
    app = _Application(
        title="Prunery",
        version=version("prunery"),
        summary="Automated pruning search for PyTorch models.",
        docs_url=None,
        redoc_url=None,
        responses=REFUSALS,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.backend = backend
    app.state.metrics = monitoring.create_registry(backend)
    app.state.one_time = one_time
    app.state.closing = False
    for router in (uploads.router, jobs.router, events.router):
        app.include_router(router, prefix="/api/v1")
    app.include_router(monitoring.router)
    app.include_router(access.router)
    app.include_router(devices.router)
    handle_errors(app)
    app.include_router(exports.router)
    dashboard.install(app)
    # The last added is the first to see a request.
    app.add_middleware(BodyLimits)
    app.add_middleware(access.AccessGate, backend=backend, one_time=one_time)
    app.add_middleware(monitoring.RequestObserver, registry=app.state.metrics)
    return app
