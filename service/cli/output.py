"""Results on standard output, everything else on standard error, and the exit codes."""

import json
import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from prunery._progress import printable
from prunery._verdicts import Verdict
from prunery.errors import PruneryError

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
_VERDICT_CODES = {None: 0, "met": 0, "missed": 3, "unsettled": 4}

# Wide enough that no name is folded when the output goes to a file or to grep.
PIPED_WIDTH = 400


def exit_code(verdict: Verdict | None) -> int:
    return _VERDICT_CODES[verdict]


def echo(text: str = "", style: str | None = None) -> None:
    Console().out(printable(text), style=style, highlight=False)


def echo_stderr(text: str, style: str | None = None) -> None:
    Console(stderr=True).out(printable(text), style=style, highlight=False)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_error(error: PruneryError, as_json: bool) -> None:
    echo_stderr(f"Error: {error.detail}", "red")
    echo_stderr(error.remedy)
    if as_json:
        print_json({"error": {"code": error.code, "detail": error.detail, "remedy": error.remedy}})


def print_table(headers: list[str], rows: list[list[str]], numeric: range = range(0)) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for position, header in enumerate(headers):
        table.add_column(header, justify="right" if position in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else PIPED_WIDTH).print(table)


def si_count(number: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.2f} {suffix}"
    return f"{number:.0f}"
