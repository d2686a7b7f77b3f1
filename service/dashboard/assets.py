"""Static files. Plotly's script is served from the installed Python package, so no page needs a CDN."""

import os
from importlib.resources import files

from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope


class Assets(StaticFiles):
    def __init__(self) -> None:
        super().__init__(packages=[("service.dashboard", "static"), ("service.reporting", "static")])

    def lookup_path(self, path: str) -> tuple[str, os.stat_result | None]:
        if path == "plotly.min.js":
            script = str(files("plotly") / "package_data" / path)
            return script, os.stat(script)
        return super().lookup_path(path)

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        # Browsers keep the file but ask whether it changed, so an upgrade never pairs new pages with old scripts.
        response.headers["Cache-Control"] = "no-cache"
        return response
