"""The dashboard: Jinja pages that a few JavaScript modules keep live."""

from fastapi import FastAPI

from service.dashboard import pages, swagger
from service.dashboard.assets import Assets
from service.dashboard.responses import not_found_as_page

__all__ = ["install"]


def install(app: FastAPI) -> None:
    app.include_router(pages.router)
    app.include_router(swagger.router)
    app.mount("/static", Assets())
    app.router.default = not_found_as_page(app.router.default)
