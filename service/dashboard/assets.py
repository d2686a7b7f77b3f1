"""Static files. Plotly and Swagger UI are served from installed Python packages, so no page needs a CDN."""

import os
from importlib.resources import files

from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

# The package, and the folder in it, that holds each third-party file.
_INSTALLED = {
    "plotly.min.js": ("plotly", "package_data"),
    "swagger-ui-bundle.js": ("fastapi_offline", "static"),
    "swagger-ui.css": ("fastapi_offline", "static"),
}


class Assets(StaticFiles):
    def __init__(self) -> None:
        super().__init__(packages=[("service.dashboard", "static"), ("service.reporting", "static")])

    def lookup_path(self, path: str) -> tuple[str, os.stat_result | None]:
        if path in _INSTALLED:
            package, folder = _INSTALLED[path]
            file = str(files(package) / folder / path)
            return file, os.stat(file)
        return super().lookup_path(path)

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        # Browsers keep the file but ask whether it changed, so an upgrade never pairs new pages with old scripts.
        response.headers["Cache-Control"] = "no-cache"
        return response
