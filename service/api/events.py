"""A job's server-sent events. They are read from the tables, so a stream resumes on any API process."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request
from fastapi.responses import StreamingResponse
from fastapi.sse import EventSourceResponse, format_sse_event

from search.record import Record
from service import queries
from service.api.access import Access
from service.refusals import Refusal
from service.route_parameters import BackendDep
from service.state.backend import Backend
from service.state.database import OUTAGES
from service.state.tables import OPEN, TrialRow

POLL_SECONDS = 0.2
REPEAT_SECONDS = 1.0
router = APIRouter(tags=["jobs"])


@router.get(
    "/jobs/{job_id}/events",
    response_class=StreamingResponse,
    responses={200: {"description": "The stream.", "content": {"text/event-stream": {}}}},
)
def watch_job(
    job_id: str,
    request: Request,
    backend: BackendDep,
    after: Annotated[str, Query(pattern=r"^([0-9]{1,9}|now)$", description="An event's id, or `now`.")] = "0",
    last_event_id: Annotated[str, Header(pattern=r"^[0-9]{0,9}$")] = "",
) -> StreamingResponse:
    """Events: `job` (the job and its front), `trial` (without detail), `log`, and `end`, after which it closes."""
    with backend.database.read() as db:
        revision = queries.job_row(db, job_id).revision
    start = last_event_id or after
    watcher = _Watcher(backend, request.state.access, job_id, revision if start == "now" else int(start))
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return EventSourceResponse(_stream(request, watcher), headers=headers)


class _Watcher:
    def __init__(self, backend: Backend, access: Access, job_id: str, revision: int) -> None:
        self._backend, self._access, self._job_id, self._revision = backend, access, job_id, revision
        self._repeat_at = 0.0
        self.ended = False

    def new_events(self) -> bytes:
        with self._backend.database.read() as db:
            job = queries.job_row(db, self._job_id)
            if job.revision == self._revision and time.monotonic() < self._repeat_at:
                return b""
            if self._access.has_lapsed(db):
                # With no `end` event, the client connects again and is told why.
                self.ended = True
                return b""
            span = (TrialRow.revision > self._revision, TrialRow.revision <= job.revision)
            trials = queries.trials_where(db, job, *span, detail=False)
            lines = queries.log_lines(db, job.id, self._revision, job.revision)
            events = [_event("job", queries.job_event(db, job))]
        changes: list[tuple[int, str, Record]] = [(revision, "trial", trial) for revision, trial in trials]
        changes += [(revision, "log", line) for revision, line in lines]
        events += [_event(name, data, at) for at, name, data in sorted(changes, key=lambda each: each[0])]
        self._revision, self._repeat_at = job.revision, time.monotonic() + REPEAT_SECONDS
        if job.status not in OPEN:
            self.ended = True
            events.append(_end(job.status))
        return b"".join(events)


async def _stream(request: Request, watcher: _Watcher) -> AsyncIterator[bytes]:
    yield format_sse_event(retry=1000)
    while not (watcher.ended or request.app.state.closing):
        try:
            with suppress(*OUTAGES):
                if new_events := await asyncio.to_thread(watcher.new_events):
                    yield new_events
        except Refusal:
            yield _end("deleted")
            return
        await asyncio.sleep(0 if watcher.ended else POLL_SECONDS)


def _event(name: str, data: Record, revision: int | None = None) -> bytes:
    return format_sse_event(event=name, data_str=data.model_dump_json(), id=None if revision is None else str(revision))


def _end(status: str) -> bytes:
    return format_sse_event(event="end", data_str=json.dumps({"status": status}))
