"""Waiting for a job to end, then downloading and printing its result."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from prunery import InputError, Job, Result, ServerError
from prunery._destination import Destination
from search.report import Report
from service.cli.output import EXIT_FAILED, echo_stderr, exit_code, print_json
from service.cli.summaries import print_report
from service.disk_space import disk_full, is_disk_full


def follow(job: Job, destination: Destination, *, as_json: bool, owned: bool, location: Sequence[str] = ()) -> int:
    """The exit code. An `owned` job runs on this command's own workers, so it cannot outlive the command."""
    out = destination.folder
    try:
        wait_or_cancel(job) if owned else job.wait()
    except KeyboardInterrupt:
        if owned:
            raise
        echo_stderr(f"Detached. The job carries on: {job.url}")
        resume = shlex.join(["prunery", "download", job.id, "--wait", "--out", str(out), *location])
        cancel = shlex.join(["prunery", "cancel", job.id, *location])
        echo_stderr(f"Return to it with `{resume}`, or stop it with `{cancel}`.")
        raise typer.Exit(EXIT_FAILED) from None
    if job.status != "succeeded" and not job.state["files"]:
        raise ServerError("cancelled", f"Job {job.id} was cancelled before its first result.", "Run it again.")
    with saving(job, out, location):
        result = job._deliver(destination)
    print_result(job, result, as_json)
    if job.status != "succeeded":
        echo_stderr("The job was cancelled. This is its best model so far.", "yellow")
        return EXIT_FAILED
    return exit_code(result.verdict)


def wait_or_cancel(job: Job) -> None:
    try:
        job.wait()
    except KeyboardInterrupt:
        echo_stderr("Cancelling")
        if job.refresh().status in ("queued", "running"):
            job.cancel()


@contextmanager
def saving(job: Job, out: Path, location: Sequence[str], trial: int | None = None) -> Iterator[None]:
    """When the files cannot be written, says how to fetch them again."""
    try:
        yield
    except (OSError, InputError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        which = [] if trial is None else ["--trial", str(trial)]
        again = shlex.join(["prunery", "download", job.id, "--out", str(out), "--overwrite", *which, *location])
        code, detail = "out_not_writable", f"Cannot write into {out}: {cause.strerror}."
        if is_disk_full(cause):
            code, detail = "storage_full", disk_full(out).detail
        remedy = f"The result is safe. Put that right or change --out, and run:\n    {again}"
        raise ServerError(code, detail, remedy) from error


def print_result(job: Job, result: Result, as_json: bool) -> None:
    if as_json:
        print_json({**result.report, "job": job.id, "out": str(result.folder)})
    else:
        print_report(Report.model_validate(result.report), result.folder)
