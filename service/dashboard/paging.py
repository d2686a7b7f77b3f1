"""What the API's cursors do not give: where a page lies in its list, and the page before it."""

from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from search.records import Status
from service.queries import job_filters
from service.state.tables import JobRow, LogRow


@dataclass(frozen=True)
class Position:
    total: int
    skipped: int
    """How many come before this page."""
    previous: str
    """The cursor of the page before; empty for the first."""


def job_position(db: Session, limit: int, cursor: str, status: Status | None, text: str) -> Position:
    matching = job_filters(status, text, None)
    count = select(func.count()).select_from(JobRow).where(*matching)
    total = db.scalars(count).one()
    if not cursor:
        return Position(total, 0, "")
    newer = select(JobRow.id).where(*matching, JobRow.id >= cursor).order_by(JobRow.id)
    previous = db.scalar(newer.offset(limit).limit(1))
    return Position(total, db.scalars(count.where(JobRow.id >= cursor)).one(), previous or "")


def earlier_log_cursor(db: Session, job_id: str, limit: int, cursor: int) -> int:
    earlier = select(LogRow.revision).where(LogRow.job_id == job_id, LogRow.revision <= cursor)
    return db.scalar(earlier.order_by(LogRow.revision.desc()).offset(limit).limit(1)) or 0
