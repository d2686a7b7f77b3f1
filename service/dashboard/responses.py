"""HTML responses with their Content-Security-Policy, and error pages."""

from collections.abc import Callable, Coroutine
from functools import partial
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from service.dashboard.hints import TOKEN_PREFIX, completed
from service.refusals import Refusal
from service.reporting.rendering import template_environment

# Plotly writes its styles inline, and saves a plot as an image through a blob.
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)


def page(request: Request, template: str, http_status: int = 200, /, **values: Any) -> HTMLResponse:
    access = getattr(request.state, "access", None)
    text = (
        template_environment("service.dashboard")
        .get_template(template)
        .render(
            request=request,
            origin=str(request.base_url).rstrip("/"),
            user=access.name if access else None,
            read_only=access.read_only if access else False,
            token_prefix=TOKEN_PREFIX if access and access.name else None,
            completed=partial(completed, request=request),
            **values,
        )
    )
    return HTMLResponse(
        text, http_status, {"Content-Security-Policy": CONTENT_SECURITY_POLICY, "Cache-Control": "no-store"}
    )


class PageRoute(APIRoute):
    """A route that answers a refusal with an HTML page instead of JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_page(request: Request) -> Response:
            try:
                return await handle(request)
            except Refusal as refusal:
                return _problem(request, refusal.status, refusal.detail)
            except RequestValidationError as error:
                first = error.errors()[0]
                return _problem(request, 422, f"The address has a wrong {first['loc'][-1]}. {first['msg']}.")

        return handle_as_page


def not_found_as_page(otherwise: ASGIApp) -> ASGIApp:
    """For a request that matches no route. The API's own addresses are left to `otherwise`."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "GET" and not scope["path"].startswith("/api/"):
            await _problem(Request(scope), 404, "There is no page at this address.")(scope, receive, send)
        else:
            await otherwise(scope, receive, send)

    return answer


def _problem(request: Request, status: int, detail: str) -> HTMLResponse:
    title = "Wrong address" if status == 422 else HTTPStatus(status).phrase.capitalize()
    return page(request, "problem.html", status, title=title, detail=detail)
