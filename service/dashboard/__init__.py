"""The dashboard: Jinja pages that a few JavaScript modules keep live, and what can be taken away from a job."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["install"]


def install(app: "FastAPI") -> None:
    # Imported here because workers import this package for report.html, and need no web framework.
    from service.dashboard import exports, pages
    from service.dashboard.assets import Assets

    app.include_router(exports.router)
    app.include_router(pages.router)
    app.mount("/static", Assets())
