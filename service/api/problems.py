"""Every refusal, as `application/problem+json` with a code, the cause and the remedy."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from prunery.errors import InputError, PruneryError
from service.refusals import Refusal
from service.schemas import FieldProblem, Problem
from service.state.database import OUTAGES, Database

MEDIA_TYPE = "application/problem+json"
MAX_FIELD_PROBLEMS = 20
logger = logging.getLogger(__name__)


def handle_errors(app: FastAPI) -> None:
    for kind in (PruneryError, RequestValidationError, HTTPException, ClientDisconnect, *OUTAGES, Exception):
        app.add_exception_handler(kind, _handle)


def problem_for(error: Exception, database: Database | None = None) -> Response:
    if database and isinstance(error, OUTAGES):
        error = database.blame_disk(error) or error
    if isinstance(error, Refusal):
        fields = [FieldProblem(field=error.field, detail=error.detail)] if error.field else []
        return _problem(error.status, error.code, error.detail, error.remedy, fields)
    if isinstance(error, PruneryError):
        status = 422 if isinstance(error, InputError) else 507 if error.code == "storage_full" else 503
        return _problem(status, error.code, error.detail, error.remedy)
    if isinstance(error, RequestValidationError):
        fields = [_field_problem(each) for each in error.errors()[:MAX_FIELD_PROBLEMS]]
        detail = " ".join(f"{each.field}: {each.detail}" if each.field else each.detail for each in fields)
        return _problem(422, "invalid_request", detail, "Correct the request. /docs describes every field.", fields)
    if isinstance(error, HTTPException):
        code = HTTPStatus(error.status_code).phrase.lower().replace(" ", "_")
        return _problem(error.status_code, code, f"{error.detail}.", "See /docs for the routes.", headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return _problem(400, "disconnected", "The request broke off.", "Send it again.")
    if isinstance(error, OUTAGES):
        logger.warning("The database is unavailable: %s", getattr(error, "orig", error))
        return _problem(503, "unavailable", "The database is unavailable.", "Try again in a moment.")
    remedy = "This is a fault in Prunery. Please report it, with the traceback from the server's log."
    return _problem(500, "internal_error", "The server failed.", remedy)


async def _handle(request: Request, error: Exception) -> Response:
    return problem_for(error, request.app.state.backend.database)


def _field_problem(error: Mapping[str, Any]) -> FieldProblem:
    detail = error["msg"].removeprefix("Value error, ")[:500]
    field = ".".join(map(str, error["loc"][1:]))[:200]
    return FieldProblem(field=field, detail=detail if detail.endswith((".", "?")) else f"{detail}.")


def _problem(
    status: int,
    code: str,
    detail: str,
    remedy: str,
    errors: Sequence[FieldProblem] = (),
    headers: Mapping[str, str] | None = None,
) -> Response:
    title = HTTPStatus(status).phrase
    body = Problem(title=title, status=status, code=code, detail=detail, remedy=remedy, errors=list(errors))
    usual = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "30"}, 503: {"Retry-After": "1"}}
    return Response(body.model_dump_json(), status, headers or usual.get(status), MEDIA_TYPE)
