"""Trials as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from service.reporting.trial_columns import optional_columns
from service.schemas import JobTrial

_COLUMNS = (
    "number",
    "status",
    "rung",
    "origin",
    "metric",
    "drop",
    "divergence",
    "macs",
    "params",
    "latency_ms",
    "speedup",
    "goal_met",
    "on_front",
    "seconds",
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def trials_csv(job_name: str, trials: Sequence[JobTrial]) -> str:
    """One row for each trial, ending with a `ratio:GROUP` column for each group."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, _rows(job_name, trials)))
    return text.getvalue()


def _rows(job_name: str, trials: Sequence[JobTrial]) -> Iterator[list[object]]:
    groups = list(dict.fromkeys(group for trial in trials for group in trial.ratios))
    optional = optional_columns(trials)
    yield ["job", *_COLUMNS, "dropped", "error", *optional, *(f"ratio:{group}" for group in groups)]
    for trial in trials:
        yield [
            job_name,
            *(getattr(trial, column) for column in _COLUMNS),
            " ".join(trial.dropped),
            trial.error.detail if trial.error else None,
            *(read(trial) for read in optional.values()),
            *(trial.ratios.get(group) for group in groups),
        ]


def _as_text(row: Iterable[object]) -> list[object]:
    """A leading apostrophe stops a spreadsheet from running a cell as a formula."""
    return [
        f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell for cell in row
    ]
