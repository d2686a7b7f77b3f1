"""`prune` and `inspect`: no data, no search and no server."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from prunery._destination import Destination, expected_files
from prunery.errors import InputError
from prunery.libraries import yolo
from pruning.libraries import as_archive
from search.spec import JobSpec
from service.cli import flags
from service.cli.models import export_yolo, resolve_model
from service.cli.output import echo_stderr, print_json
from service.cli.specs import build_spec, require_runtime
from service.cli.summaries import print_model, print_report


def prune(
    context: typer.Context,
    model: flags.Model,
    ratio: Annotated[float, typer.Option(help="The share to remove from every group, such as 0.3.")],
    out: flags.Out,
    spec: flags.Spec = None,
    input_shape: flags.InputShape = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    runtime: flags.Runtime = None,
    latency_device: flags.LatencyDevice = None,
    dtype: flags.Dtype = None,
    batch: flags.Batch = None,
    threads: flags.Threads = None,
    sparsity: flags.Sparsity = None,
    criterion: flags.Criterion = None,
    keep: flags.Keep = None,
    keep_operator: flags.KeepOperator = None,
    max_ratio: flags.MaxRatio = None,
    alignment: flags.Alignment = None,
    keep_code: flags.KeepCode = None,
    stock: flags.Stock = None,
) -> None:
    """Make one uniform cut. Nothing is repaired, so the result needs training."""
    if not 0 <= ratio < 1:
        remedy = f"Did you mean {ratio / 100:g}?" if 1 < ratio < 100 else "Give a ratio such as 0.3."
        raise InputError("invalid_spec", f"--ratio is the share to remove, from 0 to below 1, not {ratio:g}.", remedy)
    options = build_spec(JobSpec, spec, context.params)
    require_runtime(options.latency.runtime)
    destination = Destination(out, overwrite, [model])
    destination.check(expected_files(model, options.latency.runtime))
    with model_file(model, input_shape) as path, destination.staged() as scratch:
        from search.steps.offline import prune_once

        report = prune_once(path, ratio, options.cuts, options.latency, scratch)
    if checkpoint := yolo.checkpoint_of(model):
        yolo.write_back(checkpoint, out)
    if as_json:
        print_json({**report.model_dump(mode="json"), "out": str(out)})
    else:
        print_report(report, out)


def inspect(
    context: typer.Context,
    model: flags.Model,
    spec: flags.Spec = None,
    input_shape: flags.InputShape = None,
    as_json: flags.Json = False,
    keep: flags.Keep = None,
    keep_operator: flags.KeepOperator = None,
    max_ratio: flags.MaxRatio = None,
    depth: flags.Depth = None,
    keep_code: flags.KeepCode = None,
    stock: flags.Stock = None,
) -> None:
    """Show what can be cut, what cannot and why, and the cost of each layer."""
    options = build_spec(JobSpec, spec, context.params)
    with model_file(model, input_shape) as path:
        from search.steps.offline import inspect_model

        summary = inspect_model(path, options.cuts)
    if as_json:
        print_json(summary.model_dump(mode="json"))
    else:
        print_model(summary)


@contextmanager
def model_file(
    model: str, input_shape: str | None, data: Path | None = None, size: Sequence[int] | None = None
) -> Iterator[Path]:
    """While it is open, whatever a library prints goes to standard error. `size` is that of a detector's images."""
    with tempfile.TemporaryDirectory(prefix="prunery-") as scratch, redirect_stdout(sys.stderr):
        source = resolve_model(model, Path(scratch), input_shape, data)
        if checkpoint := yolo.checkpoint_of(source):
            source = export_yolo(
                checkpoint, Path(scratch, "yolo.pt2"), input_shape or (size and ",".join(map(str, size))) or None
            )
        elif isinstance(source, str):
            echo_stderr(f"Fetching {source}")
        yield as_archive(source, Path(scratch, "model.pt2"))
