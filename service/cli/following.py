"""Waiting for a job to end, then downloading and printing its result."""

import signal
from pathlib import Path

import typer

from prunery import Job, Result, ServerError
from search.records import Report
from service.cli.output import EXIT_FAILED, EXIT_GOAL_MISSED, echo_stderr, print_json
from service.cli.summaries import print_report


def follow(job: Job, out: Path, *, overwrite: bool, as_json: bool, owned: bool) -> int:
    """The exit code. An `owned` job runs on this command's own workers, so it cannot outlive the command."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        job.wait()
    except KeyboardInterrupt:
        if not owned:
            echo_stderr(f"Detached. The job carries on: {job.url}")
            echo_stderr(
                f"Return to it with `prunery download {job.id} --wait`, or stop it with `prunery cancel {job.id}`."
            )
            raise typer.Exit(EXIT_FAILED) from None
        echo_stderr("Cancelling")
        if job.refresh().status in ("queued", "running"):
            job.cancel()
    if job.status != "succeeded" and not job.state["files"]:
        raise ServerError("cancelled", f"Job {job.id} was cancelled before its first result.", "Run it again.")
    result = job.download(out, overwrite=overwrite)
    print_result(job, result, as_json)
    if job.status != "succeeded":
        echo_stderr("The job was cancelled. This is its best model so far.", "yellow")
        return EXIT_FAILED
    return 0 if result.goal_met else EXIT_GOAL_MISSED


def print_result(job: Job, result: Result, as_json: bool) -> None:
    if as_json:
        print_json({**result.report, "job": job.id, "out": str(result.folder)})
    else:
        print_report(Report.model_validate(result.report), result.folder)
