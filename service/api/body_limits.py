"""Limits on request bodies that are not file uploads, applied before anything parses them."""

from typing import Any

from fastapi import Request
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api.problems import problem_for
from service.refusals import Refusal

MAX_BODY_BYTES = 2**20
MAX_JSON_DEPTH = 32
UPLOAD_PATHS = ("/api/v1/models", "/api/v1/datasets")


def is_multipart(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


class BodyLimits:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive) if scope["type"] == "http" and scope["method"] == "POST" else None
        if request is None or (scope["path"] in UPLOAD_PATHS and is_multipart(request)):
            return await self._app(scope, receive, send)
        try:
            body = await _read(request)
            if body and scope["path"].startswith("/api/") and scope["path"] != "/api/v1/datasets":
                _check_json(body)
                # `curl -d` labels JSON as a form. Accepting it is safe, since the Origin check stops cross-site posts.
                MutableHeaders(scope=scope)["content-type"] = "application/json"
        except (Refusal, ClientDisconnect) as error:
            return await problem_for(error)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)


async def _read(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            remedy = "Send a file as the multipart field `file`, as `curl -F file=@PATH` does."
            raise Refusal(413, "request_too_large", "A request that is not an upload may be 1 MiB at most.", remedy)
    return bytes(body)


def _check_json(body: bytes) -> None:
    try:
        depth = _depth(from_json(body, allow_inf_nan=False))
    except ValueError as error:
        remedy = "Send a JSON object, or a file as the multipart field `file`."
        raise Refusal(422, "invalid_json", f"The request is not valid JSON: {error}.", remedy) from None
    if depth > MAX_JSON_DEPTH:
        detail = f"The request is nested over {MAX_JSON_DEPTH} levels deep."
        raise Refusal(422, "invalid_json", detail, "Correct the request. /docs describes every field.")


def _depth(value: Any) -> int:
    if isinstance(value, dict | list):
        return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
    return 0
