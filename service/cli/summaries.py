"""Reports, models and jobs as text for people."""

from pathlib import Path

from prunery._progress import clock
from prunery._verdicts import verdict_text
from search.model_summary import ModelSummary, TensorSummary
from search.report import Report
from service.cli.output import echo, echo_stderr, print_table, si_count
from service.reporting.comparison import Column, describes_files, side_by_side
from service.reporting.parts import part_text, worst_parts
from service.reporting.wording import data_name, int8_advice, megabytes, params_label, shipped_text, timed_on
from service.schemas import JobSummary

_COLOURS = {"met": "green", "missed": "red", "unsettled": "yellow"}


def print_report(report: Report, folder: Path | None = None) -> None:
    """The closing table. `folder` is where the report was written, if it was."""
    columns = side_by_side(report)
    echo()
    headers = ["", *(column.label for column in columns), "Change"]
    print_table(headers, _report_rows(report, columns), numeric=range(1, len(columns) + 1))
    echo()
    if report.shipped:
        echo(f"Ship {shipped_text(report)}.")
    if report.metric_name:
        data = f"{report.samples:,} test samples" if report.verified and report.samples else "the validation data"
        scored = "Scored" if report.trial is None else f"Trial {report.trial}, scored"
        echo(f"{scored} on {data}{'' if report.verified else ' and not verified'}.")
    echo(f"Timed on {timed_on(report)}. Ranges are 95% intervals.")
    _print_parts(report)
    if changed := report.changed:
        where = f" They are in {folder / 'changed.csv'}." if folder and changed.count else ""
        echo(f"Changed answers: {changed.count:,}.{where}")
    if report.verdict:
        echo(f"Goal {verdict_text(report)}.", _COLOURS[report.verdict] if report.verified else "yellow")
    if report.onnx and not report.onnx.written:
        echo_stderr(f"No model.onnx: {report.onnx.reason}", "yellow")
    print_warnings(report.warnings)
    if folder:
        echo(f"Written to {folder}")
    if advice := int8_advice(report):
        echo(advice)


def _print_parts(report: Report) -> None:
    """Those that are harmed, or else the worst."""
    shown = [part for part in worst_parts(report) if part.harmed]
    for part in shown:
        echo(f"Harmed: {part_text(part)}.", "red")
    if more := sum(part.harmed for part in report.parts) - len(shown):
        echo(f"Harmed: {more:,} more, which the report lists.", "red")
    if report.parts and not shown:
        echo(f"Worst part: {part_text(report.parts[0])}.")


def _report_rows(report: Report, columns: list[Column]) -> list[list[str]]:
    dense, pruned = report.dense, report.pruned
    low, high = report.speedup_interval
    rows = []
    if report.metric_name and dense.metric is not None and pruned.metric is not None:
        rows.append([report.metric_name, *(f"{column.metric:.2f}" for column in columns), _metric_change(report)])
    for name, value in pruned.other_metrics.items():
        rows.append([name, f"{dense.other_metrics[name]:.2f}", *[""] * (len(columns) - 2), f"{value:.2f}", ""])
    rows += [
        ["MACs", *(si_count(column.macs) for column in columns), _kept(pruned.macs, dense.macs)],
        [params_label(report), *(si_count(column.params) for column in columns), _kept(pruned.params, dense.params)],
    ]
    latencies = [_ms(column.latency_ms) for column in columns]
    if describes_files(report):
        rows += [
            ["Latency", *latencies, ""],
            ["Speed-up", *(f"{column.speedup:.2f}x" for column in columns), f"({low:.2f} to {high:.2f})"],
            ["File size", *(megabytes(column.size_mb) for column in columns), _kept(pruned.size_mb, dense.size_mb)],
        ]
    else:
        rows.append(["Latency", *latencies, f"{report.speedup:.2f}x speed ({low:.2f} to {high:.2f})"])
    if generation := report.generation:
        before, after = (f"{rate:.1f}" for rate in (generation.dense_tokens_per_second, generation.tokens_per_second))
        change = "{:.2f}x ({:.2f} to {:.2f})".format(generation.speedup, *generation.speedup_interval)
        rows.append(["Tokens a second", before, *[""] * (len(columns) - 2), after, change])
    if sparse := report.sparsity:
        before, after = (f"{size / 1e6:.2f} MB" for size in (sparse.dense_compressed_bytes, sparse.compressed_bytes))
        rows.append(["Compressed", before, *[""] * (len(columns) - 2), after, f"{sparse.zero_share:.1%} zeros"])
    return rows


def print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        echo_stderr(f"Warning: {warning}", "yellow")


def print_model(model: ModelSummary) -> None:
    echo(f"Inputs:     {_tensors(model.inputs)}")
    echo(f"Outputs:    {_tensors(model.outputs)}")
    echo(f"MACs:       {si_count(model.macs)} a sample, {si_count(model.least_macs)} at the least")
    echo(f"Parameters: {si_count(model.params)}, {si_count(model.least_params)} at the least")
    _section(
        "Cost of each layer",
        ["Layer", "Operator", "Width", "MACs", "Parameters", "Time"],
        [
            [
                layer.name,
                layer.operator,
                str(layer.width),
                si_count(layer.macs),
                si_count(layer.params),
                _ms(layer.time_ms),
            ]
            for layer in model.layers
        ],
        range(2, 6),
    )
    _section(
        "Groups that can be cut",
        ["Group", "Width", "MACs", "Parameters", "Time", "Layers"],
        [
            [g.name, str(g.width), si_count(g.macs), si_count(g.params), _ms(g.time_ms), _some(g.layers)]
            for g in model.groups
        ],
        range(1, 5),
    )
    _section(
        "Branches that can be dropped",
        ["Branch", "MACs", "Layers"],
        [[branch.name, si_count(branch.macs), _some(branch.layers)] for branch in model.branches],
        range(1, 2),
    )
    _section(
        "What cannot be cut",
        ["Layer", "Axis", "Width", "Reason"],
        [[lock.layer, lock.axis, str(lock.width), lock.reason] for lock in model.locks],
        range(2, 3),
    )
    if model.unknown_operators:
        echo(f"\nOperators without a rule: {', '.join(model.unknown_operators)}")
    print_warnings(model.warnings)


def print_jobs(jobs: list[JobSummary]) -> None:
    headers = ["Job", "Name", "Status", "Trials", "Time", "Metric", "Speed-up", "Scored on", "Created"]
    print_table(headers, [_job_row(job) for job in jobs], numeric=range(3, 7))
    for job in jobs:
        if job.waiting_for:
            echo(f"{job.id}: {job.waiting_for}")


def _job_row(job: JobSummary) -> list[str]:
    best, status = job.best, job.stage if job.status == "running" else job.status
    said = verdict_text(best) if best and job.verdict else ""
    return [
        job.id,
        job.name,
        f"{status}, goal {said}" if said else status,
        str(job.progress.trials_finished),
        clock(job.elapsed_seconds),
        f"{best.pruned.metric:.2f}" if best and best.pruned.metric is not None else "",
        f"{best.speedup:.2f}x" if best else "",
        data_name(best) if best else "",
        f"{job.created_at.astimezone():%Y-%m-%d %H:%M}",
    ]


def _section(title: str, headers: list[str], rows: list[list[str]], numeric: range) -> None:
    if rows:
        echo(f"\n{title}", "bold")
        print_table(headers, rows, numeric)


def _metric_change(report: Report) -> str:
    """A drop is a worsening, which is a rise where lower is better."""
    if report.drop is None:
        return ""
    sign, unit = (-1, " points") if report.higher_is_better else (1, "%")
    change = f"{sign * report.drop + 0.0:+.2f}{unit}"
    if report.drop_interval is None:
        return change
    low, high = sorted(sign * end + 0.0 for end in report.drop_interval)
    return f"{change} ({low:+.2f} to {high:+.2f})"


def _kept(pruned: float | None, dense: float | None) -> str:
    return f"{pruned / dense:.1%} kept" if dense and pruned is not None else ""


def _ms(milliseconds: float | None) -> str:
    return "" if milliseconds is None else f"{milliseconds:.{3 if milliseconds < 1 else 2}f} ms"


def _tensors(tensors: list[TensorSummary]) -> str:
    return ", ".join(f"{tensor.name} {tensor.dtype}[{', '.join(map(str, tensor.shape))}]" for tensor in tensors)


def _some(names: list[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
