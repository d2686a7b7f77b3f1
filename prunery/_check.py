"""`prunery.check`: the command of that name, in a child process, so that nothing of the caller's is timed."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prunery._packing import Source, pack
from prunery._progress import open_display
from prunery.errors import InputError, ServerError
from prunery.libraries import yolo

if TYPE_CHECKING:
    from torch import nn

_BAD_INPUT = 2


def check(
    folder: str | os.PathLike[str],
    against: nn.Module | str | os.PathLike[str],
    data: Source,
    *,
    max_drop: float | None = None,
    example: Any = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Measure the shipped file in `folder` against the dense model on `data`, and return the report.

    The model and the data are given as for `prune`. `max_drop` defaults to the result's own limit. `out` is a new
    folder for report.json and changed.csv.
    """
    with tempfile.TemporaryDirectory(prefix="prunery-") as scratch:
        given: dict[str, Any] = {"model": against, "dataset": data}
        if not yolo.checkpoint_of(against):
            with open_display(progress) as display:
                given = pack(against, {"dataset": data}, example, Path(scratch), display)
        flags = {"against": given["model"], "data": given["dataset"], "max-drop": max_drop, "out": out}
        arguments = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        # `-P` keeps the working folder off the path, where a `search.py` of the user's would hide ours.
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-P", "-c", "from service.cli import main; main()", "check", "--json", *arguments]
        ended = subprocess.run(
            [*command, "--", os.fspath(folder)],
            env={**os.environ, "PYTHONPATH": path},
            stdout=subprocess.PIPE,
            stderr=None if progress else subprocess.PIPE,
            text=True,
            check=False,
        )
    if not ended.stdout:
        detail = f"The check ended with status {ended.returncode}. {(ended.stderr or '')[-2000:]}".strip()
        raise ServerError("check_failed", detail, "See its traceback on standard error.")
    report = json.loads(ended.stdout)
    if error := report.get("error"):
        kind = InputError if ended.returncode == _BAD_INPUT else ServerError
        raise kind(error["code"], error["detail"], error["remedy"])
    return report
