"""The dashboard: Jinja pages that a few JavaScript modules keep live."""

from fastapi import FastAPI

from service.dashboard import pages, swagger
from service.dashboard.assets import Assets

__all__ = ["install"]


def install(app: FastAPI) -> None:
    app.include_router(pages.router)
    app.include_router(swagger.router)
    app.mount("/static", Assets())
