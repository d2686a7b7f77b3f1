"""The parameters that the API's routes and the dashboard's pages share."""

from typing import Annotated

from fastapi import Depends, Path, Query, Request

from service.schemas import Id
from service.state.backend import Backend

MAX_NUMBER = 2**31 - 1


async def _backend(request: Request) -> Backend:
    return request.app.state.backend


BackendDep = Annotated[Backend, Depends(_backend)]
Limit = Annotated[int, Query(ge=1, le=10_000)]
IdCursor = Annotated[Id | None, Query(description="The `next` of the page before.")]
NumberCursor = Annotated[int, Query(ge=0, le=MAX_NUMBER, description="The `next` of the page before.")]
TrialNumber = Annotated[int, Path(ge=0, le=MAX_NUMBER)]
