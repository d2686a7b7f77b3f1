"""`run` and `demo`: a whole search from one command."""

import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from prunery._client import checked_destination
from prunery._destination import SEARCH_FILES, Destination, expected_files
from prunery._packing import existing
from pruning.task_names import check_task, installed_tasks
from search.spec import JobSpec
from service.cli import flags
from service.cli.connecting import connect, location_flags, page_link, remote_url
from service.cli.following import follow
from service.cli.models import resolve_model
from service.cli.output import echo, echo_stderr
from service.cli.specs import build_spec, require_runtime
from service.schemas import DeviceKind, Name
from service.settings import Settings


class RunSpec(JobSpec):
    """A job request without its files."""

    name: Name | None = None
    device: DeviceKind | None = None
    timed_on: DeviceKind | None = None


def run(
    context: typer.Context,
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    val: flags.Val = None,
    test: flags.Test = None,
    spec: flags.Spec = None,
    input_shape: flags.InputShape = None,
    name: flags.Name = None,
    device: flags.Device = None,
    server: flags.Server = None,
    home: flags.Home = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
    # The rest reach the spec through the context.
    speedup: flags.Speedup = None,
    latency_ms: flags.LatencyMs = None,
    size_mb: flags.SizeMb = None,
    macs: flags.Macs = None,
    params: flags.Params = None,
    max_drop: flags.MaxDrop = None,
    trials: flags.Trials = None,
    minutes: flags.Minutes = None,
    seed: flags.Seed = None,
    fine_tune: flags.FineTune = None,
    runtime: flags.Runtime = None,
    precision: flags.Precision = None,
    latency_device: flags.LatencyDevice = None,
    dtype: flags.Dtype = None,
    timed_on: flags.TimedOn = None,
    batch: flags.Batch = None,
    threads: flags.Threads = None,
    sparsity: flags.Sparsity = None,
    criterion: flags.Criterion = None,
    keep: flags.Keep = None,
    keep_operator: flags.KeepOperator = None,
    max_ratio: flags.MaxRatio = None,
    alignment: flags.Alignment = None,
    depth: flags.Depth = None,
    keep_code: flags.KeepCode = None,
    stock: flags.Stock = None,
    rescale: flags.Rescale = None,
    factorise: flags.Factorise = None,
    trim_vocabulary: flags.TrimVocabulary = None,
    task: flags.Task = None,
    output: flags.Output = None,
    classes: flags.Classes = None,
    label_map: flags.LabelMap = None,
    size: flags.Size = None,
    resize: flags.Resize = None,
    input_range: flags.InputRange = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    input_column: flags.InputColumn = None,
    label_column: flags.LabelColumn = None,
    delimiter: flags.Delimiter = None,
    header: flags.Header = None,
    skip_rows: flags.SkipRows = None,
    decimal: flags.Decimal = None,
    sheet: flags.Sheet = None,
    encoding: flags.Encoding = None,
    pixel_range: flags.PixelRange = None,
    max_length: flags.MaxLength = None,
    prefix: flags.Prefix = None,
    box_format: flags.BoxFormat = None,
) -> None:
    """Search for the best pruned model, and download it.

    Exits with 0 if the goal is met, 3 if it is missed and 4 if the test data cannot settle it. Each writes the model.
    Exits with 2 on bad input, and 1 otherwise.
    """
    options = build_spec(RunSpec, spec, context.params)
    request = options.model_dump(mode="json", exclude_unset=True)
    is_local = remote_url(server, home) is None
    if is_local:
        require_runtime(options.latency.runtime)
        check_task(options.data.task, installed_tasks())
    destination = checked_destination(out, overwrite, model, data, {"validation": val, "test": test, "spec": request})
    for path in filter(None, (data, val, test)):
        existing(path)
    with tempfile.TemporaryDirectory(prefix="prunery-") as scratch:
        source = resolve_model(model, Path(scratch), input_shape, data)
        with connect(server, home, with_workers=True) as client:
            job = client.submit(source, data, validation=val, test=test, spec=request)
            echo_stderr(f"Job {job.id}: {page_link(client, job)}")
            location = location_flags(server, home)
            raise typer.Exit(follow(job, destination, as_json=as_json, owned=is_local, location=location))


def demo(
    home: flags.Home = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: demo, in the home folder.")] = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Train a small CNN on handwritten digits, then prune and quantise it through a real server and worker."""
    settings = Settings.load(home=home)
    destination = Destination(out or settings.home / "demo", overwrite or out is None)
    destination.check([*expected_files(None, "onnxruntime"), *SEARCH_FILES])
    with connect(None, settings.home, with_workers=True) as client:
        echo_stderr("Training a small CNN on scikit-learn's handwritten digits")
        from service.demo import submit_demo

        job = submit_demo(client)
        status = follow(job, destination, as_json=as_json, owned=True, location=location_flags(None, home))
    command = "prunery" if shutil.which("prunery") else sys.argv[0]
    show = echo_stderr if as_json else echo
    show("\nTo see the search on the dashboard, run")
    show(f"    {shlex.join([command, 'serve', '--home', str(settings.home)])}")
    show(f"and open http://127.0.0.1:{settings.port}/jobs/{job.id}")
    raise typer.Exit(status)
