"""The sorted, paged table of trials. Its state lives in the page's address, so it outlasts updates and reloads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from service.reporting.trial_columns import optional_columns
from service.schemas import JobTrial

ROWS = 15
COLUMNS = (
    "number",
    "status",
    "fine_tuned",
    "origin",
    "metric",
    "drop",
    "divergence",
    "speedup",
    "macs",
    "params",
    "scale",
    "size_mb",
    "seconds",
)
DEFAULT_SORT = "-number"


@dataclass(frozen=True)
class TrialTable:
    rows: list[JobTrial]
    total: int
    column: str
    descending: bool
    page: int
    pages: int
    optional: list[str]
    """The columns that this job has and others may lack."""


def trial_table(trials: Sequence[JobTrial], sort: str, page: int) -> TrialTable:
    """`sort` is a column, after a minus sign for descending. Trials with no such figure come last either way."""
    if sort.removeprefix("-") not in COLUMNS:
        sort = DEFAULT_SORT
    column, descending = sort.removeprefix("-"), sort.startswith("-")
    known = [trial for trial in trials if _has(trial, column)]
    known.sort(key=lambda trial: getattr(trial, column), reverse=descending)
    ordered = known + [trial for trial in trials if not _has(trial, column)]
    pages = max(1, math.ceil(len(ordered) / ROWS))
    page = min(max(page, 1), pages)
    rows = ordered[(page - 1) * ROWS : page * ROWS]
    return TrialTable(rows, len(ordered), column, descending, page, pages, list(optional_columns(trials)))


def _has(trial: JobTrial, column: str) -> bool:
    value = getattr(trial, column)
    return value is not None and not (isinstance(value, float) and math.isnan(value))
