"""The `prunery` command. Each command imports what is slow only when it runs."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from prunery.errors import InputError, PruneryError
from service.cli import checking, housekeeping, jobs, offline, searching, serving
from service.cli.output import EXIT_BAD_INPUT, EXIT_FAILED, print_error
from service.disk_space import disk_full, is_disk_full

app = typer.Typer(
    help="Search for a smaller, faster version of a PyTorch model, with its accuracy and speed measured.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(searching.run, checking.check, offline.prune, offline.inspect, searching.demo),
    *(jobs.jobs, jobs.download, jobs.cancel, jobs.extend, jobs.convert, housekeeping.delete, housekeeping.clean),
    *(serving.serve, serving.worker, serving.backup),
):
    app.command()(command)
app.add_typer(serving.token_app, name="token")


def _print_version(asked: bool) -> None:
    if asked:
        print(version("prunery"))
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def main() -> None:
    try:
        app(prog_name="prunery")
    except PruneryError as error:
        print_error(error, as_json="--json" in sys.argv)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED)
    except Exception as error:
        if not is_disk_full(error):
            raise
        print_error(disk_full(), as_json="--json" in sys.argv)
        sys.exit(EXIT_FAILED)
    except SystemExit as stop:
        # typer exits with the shell's 130 on Ctrl-C. Scripts should only ever see our documented codes.
        sys.exit(EXIT_FAILED if stop.code == 130 else stop.code)
