"""`prunery.prune`: a whole search from one call, on a private server in a child process."""

from __future__ import annotations

import inspect
import json
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prunery._client import Client, checked_destination, overlay
from prunery._job import Job
from prunery._packing import Source, existing
from prunery._progress import open_display
from prunery._results import Result
from prunery.errors import InputError, PruneryError, ServerError
from prunery.libraries import yolo

if TYPE_CHECKING:
    from torch import nn

    from prunery._functions import Functions, Loss, Metric


def prune(
    model: nn.Module | str | os.PathLike[str],
    data: Source,
    *,
    home: str | os.PathLike[str] | None = None,
    metric: Metric | None = None,
    loss: Loss | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Result:
    """`Client.prune` on this machine, with nothing to start first. The `options` are those of `Client.submit`.

    The job is kept in `home`, by default that of the command line. `metric(outputs, targets)` scores all rows at
    once, higher being better, and `loss(outputs, targets)` joins the fine-tuning. Both run in this process.
    An interrupt ends the search and returns the best model so far.
    """
    inspect.signature(Client.submit).bind(None, model, data, **options)
    for name, function in (("metric", metric), ("loss", loss)):
        if function is not None and not callable(function):
            detail = f"The {name} is a {type(function).__name__}, not a function."
            raise InputError("invalid_spec", detail, f"Pass one that is called as {name}(outputs, targets).")
    yolo.checkpoint_of(model)
    for source in (data, options.get("validation"), options.get("test")):
        if isinstance(source, str | os.PathLike):
            existing(source)
    destination = None if out is None else checked_destination(out, overwrite, model, data, options)

    with ExitStack() as stack:
        variables = {} if home is None else {"PRUNERY_HOME": os.fspath(home)}
        functions = None
        if metric is not None or loss is not None:
            from prunery._functions import SOCKET_VARIABLE, Functions, serving

            spec = options.get("spec") or {}
            functions = Functions(metric, loss, (spec.get("data") or {}).get("task"))
            address = stack.enter_context(serving(functions))
            variables[SOCKET_VARIABLE] = str(address)
            options["spec"] = overlay(spec, {"data": {"task": address.name}})
        client = stack.enter_context(_private_server(variables, progress))
        job = client.submit(model, data, progress=progress, **options)
        try:
            _wait(job, progress, functions)
        except PruneryError:
            if functions and functions.failure:
                raise functions.failure from functions.failure.__cause__
            raise
        if functions and functions.failure:
            warnings.warn(f"Some trials were lost. {functions.failure.detail}", stacklevel=2)
        return job._deliver(destination)


def _wait(job: Job, progress: bool, functions: Functions | None) -> None:
    try:
        if functions:
            # Every later trial would fail too. Cancelling waits for a worker, which waits for the caller's answer.
            functions.on_broken = lambda: threading.Thread(target=_cancel, args=(job,), daemon=True).start()
        if not (functions and functions.is_broken):
            job.wait(progress=progress)
        if functions and functions.is_broken and functions.failure:
            raise functions.failure
    except KeyboardInterrupt:
        if functions:
            functions.hurry()
        if job.refresh().status in ("queued", "running"):
            job.cancel()
        if not job.wait(progress=progress).state["files"]:
            raise
        warnings.warn("The search was interrupted. This is its best model so far.", stacklevel=3)


def _cancel(job: Job) -> None:
    # The job may have failed by itself, and the client is then closed.
    with suppress(PruneryError, RuntimeError):
        job.cancel()


@contextmanager
def _private_server(variables: Mapping[str, str], progress: bool) -> Iterator[Client]:
    """Its client. It has a session of its own, so that Ctrl-C reaches only us, and it ends when we do."""
    # `-P` keeps the working folder off the path, but an IDE puts it in PYTHONPATH, where our packages must come first.
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "service.private_server"],
        env={**os.environ, **variables, "PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as server:
        try:
            with open_display(progress) as display:
                display.show("Starting a worker")
                client = _await_client(server)
            with client:
                yield client
        finally:
            # Closing the pipe would not do: a DataLoader's forked workers may hold it open.
            server.terminate()
            server.wait()


def _await_client(server: subprocess.Popen[bytes]) -> Client:
    assert server.stdout is not None
    if not (line := server.stdout.readline()):
        detail = f"Prunery's server ended with status {server.wait()} as it started."
        raise ServerError("server_failed", detail, "See its traceback on standard error.")
    reply = json.loads(line)
    if "url" not in reply:
        raise (InputError if reply["kind"] == "input" else ServerError)(reply["code"], reply["detail"], reply["remedy"])
    return Client(reply["url"], token=reply["token"])
