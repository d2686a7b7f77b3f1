"""The dense model, int8 alone and the result, side by side. The CLI, the pages and report.html all show these rows."""

from dataclasses import dataclass

from search.report import Report


@dataclass(frozen=True)
class Column:
    label: str
    metric: float | None
    latency_ms: float
    speedup: float
    size_mb: float | None
    macs: int
    params: int


def side_by_side(report: Report) -> list[Column]:
    """Dense first and the result last, with int8 alone between them where the job measured it."""
    dense, pruned = report.dense, report.pruned
    columns = [Column("Dense", dense.metric, dense.latency_ms, 1, dense.size_mb, dense.macs, dense.params)]
    if alone := report.baselines.get("int8"):
        measured = (alone.metric, alone.latency_ms, alone.speedup, alone.size_mb)
        columns.append(Column("int8 alone", *measured, dense.macs, dense.params))
    measured_result = (pruned.metric, pruned.latency_ms, report.speedup, pruned.size_mb)
    return [*columns, Column(_result_label(report), *measured_result, pruned.macs, pruned.params)]


def describes_files(report: Report) -> bool:
    """False for a report from before files were measured."""
    return bool(report.shipped or report.baselines or report.dense.size_mb)


def _result_label(report: Report) -> str:
    if report.quantisation is None:
        return "Pruned"
    is_cut = (report.pruned.macs, report.pruned.params) != (report.dense.macs, report.dense.params)
    return "Pruned + int8" if is_cut else "Result"
