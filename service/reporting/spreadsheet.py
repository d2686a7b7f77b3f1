"""Trials and parts as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from search.csv_cells import as_text
from search.records import Preparation
from search.report import Part
from service.reporting.trial_columns import optional_columns
from service.reporting.winner import ExportedFields, exported_fields
from service.schemas import JobSummary, JobTrial

_COLUMNS = (
    "number",
    "status",
    "fine_tuned",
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


def trials_csv(job: JobSummary, trials: Sequence[JobTrial], preparation: Preparation | None) -> str:
    """One row for each trial, ending with a `ratio:GROUP` column for each group."""
    return _as_csv(_trial_rows(job, trials, preparation))


def parts_csv(parts: Sequence[Part]) -> str:
    columns = [name for name in Part.model_fields if name != "drop_interval"]
    rows = ([*(getattr(part, name) for name in columns), *part.drop_interval] for part in parts)
    return _as_csv([[*columns, "drop_low", "drop_high"], *rows])


def _as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(as_text, rows))
    return text.getvalue()


def _trial_rows(job: JobSummary, trials: Sequence[JobTrial], preparation: Preparation | None) -> Iterator[list[object]]:
    groups = list(dict.fromkeys(group for trial in trials for group in trial.ratios))
    optional = optional_columns(trials)
    added = [name for name in ExportedFields.model_fields if name not in _COLUMNS]
    yield ["job", *_COLUMNS, "dropped", "error", *optional, *added, *(f"ratio:{group}" for group in groups)]
    for trial in trials:
        fields = dict(trial) | dict(exported_fields(trial, job.spec, preparation, job.best))
        yield [
            job.name,
            *(fields[column] for column in _COLUMNS),
            " ".join(trial.dropped),
            trial.error.detail if trial.error else None,
            *(read(trial) for read in optional.values()),
            *(fields[column] for column in added),
            *(trial.ratios.get(group) for group in groups),
        ]
