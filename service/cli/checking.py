"""`check`: a result against its dense model, on new data and on this machine."""

import math
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from prunery._destination import Destination
from prunery._packing import existing, pack
from prunery._progress import open_display
from prunery.errors import InputError
from search.report import CHANGED_FILE
from service.cli import flags
from service.cli.offline import model_file
from service.cli.output import echo_stderr, exit_code, print_json
from service.cli.summaries import print_report


def check(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A result.")],
    against: Annotated[str, typer.Option(metavar="MODEL", help="The dense model, in any form that `run` takes.")],
    data: Annotated[Path, typer.Option(metavar="PATH", help="A file or folder. Of several splits, the test split.")],
    max_drop: Annotated[float | None, typer.Option(help="The most to lose. Default: the result's own limit.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write report.json and changed.csv here.")
    ] = None,
    input_shape: flags.InputShape = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Measure a result's shipped file against the dense model on new data, with no server and no search.

    Exits with 0 if the goal is met, 3 if it is missed, 4 if the data cannot settle it, and 2 on bad input.
    """
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise InputError("invalid_spec", f"--max-drop is the most to lose, not {max_drop:g}.", "Give 0 or more.")
    folder, data = existing(folder), existing(data)
    if out and (out / "recipe.json").exists():
        detail = f"{out} holds a result, which the check's report would replace."
        raise InputError("out_would_replace", detail, "Give --out a folder of its own.")
    destination = out and Destination(out, overwrite, inputs=[folder, against, data])
    if destination:
        destination.check(["report.json", CHANGED_FILE])

    from search.steps import StepContext
    from search.steps.checking import check_result, read_result

    size = read_result(folder, max_drop)[1].data.size
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="prunery-")))
        written = stack.enter_context(destination.staged()) if destination else scratch
        model = stack.enter_context(model_file(against, input_shape, data, size))
        with open_display(data.is_dir()) as display:
            packed = Path(pack(model, {"test": data}, None, scratch, display)["test"])
        report = check_result(folder, model, packed, max_drop, scratch, written, StepContext(progress=echo_stderr))
    if as_json:
        print_json(report.model_dump(mode="json") | ({"out": str(out)} if out else {}))
    else:
        print_report(report, out)
    raise typer.Exit(exit_code(report.verdict))
