"""`jobs`, `download`, `cancel`, `extend` and `convert`."""

from pathlib import Path
from typing import Annotated

import typer

from prunery import Job
from prunery._destination import SEARCH_FILES, Destination, expected_files
from prunery.errors import InputError
from pruning.runtimes import runtime_names
from search.spec import DEFAULT_MINUTES
from service.cli import flags
from service.cli.connecting import connect, location_flags, page_link, remote_url
from service.cli.following import follow, print_result, saving, wait_or_cancel
from service.cli.output import EXIT_FAILED, echo, echo_stderr, exit_code, print_json
from service.cli.specs import checked_flags, require_runtime
from service.cli.summaries import print_jobs
from service.schemas import ConvertRequest, ExtendRequest, JobSummary


def jobs(
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="Show only this job.")] = None,
    status: Annotated[str | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most to list.")] = 100,
    server: flags.Server = None,
    home: flags.Home = None,
    as_json: flags.Json = False,
) -> None:
    """List jobs, the newest first."""
    with connect(server, home) as client:
        states = [found.state for found in ([client.job(job)] if job else client.jobs(status=status, limit=limit))]
    if as_json:
        print_json(states[0] if job else states)
    elif not states:
        echo("There are no jobs.")
    else:
        summaries = [JobSummary.model_validate(state) for state in states]
        print_jobs(summaries)
        if job and (error := summaries[0].error):
            echo(f"\n{error.detail}\n{error.remedy}")


def download(
    job: flags.JobId,
    out: flags.Out,
    trial: Annotated[int | None, typer.Option(help="This trial's model instead of the best.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow the job to its end, and exit as `run` does.")] = False,
    server: flags.Server = None,
    home: flags.Home = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Download a job's best model so far."""
    if wait and trial is not None:
        raise InputError("invalid_spec", "--wait fetches the best model, so it cannot take --trial.", "Give one.")
    Destination(out, overwrite).check()
    with connect(server, home) as client:
        found, location = client.job(job), location_flags(server, home)
        if wait:
            destination = _checked_destination(found, out, overwrite)
            raise typer.Exit(follow(found, destination, as_json=as_json, owned=False, location=location))
        with saving(found, out, location, trial):
            result = found.download(out, trial=trial, overwrite=overwrite)
        print_result(found, result, as_json)


def cancel(job: flags.JobId, server: flags.Server = None, home: flags.Home = None, as_json: flags.Json = False) -> None:
    """Stop a job. Its best model so far can still be downloaded."""
    with connect(server, home) as client:
        state = client.job(job).cancel().state
    if as_json:
        print_json(state)
    else:
        print_jobs([JobSummary.model_validate(state)])


def extend(
    job: flags.JobId,
    minutes: Annotated[float | None, typer.Option(help="More minutes. Default: 10, unless --trials is given.")] = None,
    trials: Annotated[int | None, typer.Option(help="More trials.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Wait, and download the new result.")] = None,
    server: flags.Server = None,
    home: flags.Home = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Add to a job's budget, and carry on if it had ended. Without a server, this waits for the job."""
    more = checked_flags(
        ExtendRequest, trials=trials, minutes=DEFAULT_MINUTES if minutes is trials is None else minutes
    )
    is_local = remote_url(server, home) is None
    with connect(server, home, with_workers=True) as client:
        found = client.job(job)
        destination = out and _checked_destination(found, out, overwrite)
        found.extend(trials=more.trials, minutes=more.minutes)
        echo_stderr(f"Job {found.id}: {page_link(client, found)}")
        if destination:
            location = location_flags(server, home)
            raise typer.Exit(follow(found, destination, as_json=as_json, owned=is_local, location=location))
        if is_local:
            wait_or_cancel(found)
    if as_json:
        print_json(found.state)
    else:
        print_jobs([JobSummary.model_validate(found.state)])
    raise typer.Exit(EXIT_FAILED if found.status == "cancelled" else exit_code(found.verdict))


def convert(
    job: flags.JobId,
    runtime: Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(runtime_names())}.")],
    out: flags.Out,
    precision: Annotated[str, typer.Option(metavar="KIND", help="float, int8, or auto: as the trial is.")] = "auto",
    trial: Annotated[int | None, typer.Option(help="This trial's weights instead of the best.")] = None,
    timed_on: flags.TimedOn = None,
    server: flags.Server = None,
    home: flags.Home = None,
    overwrite: flags.Overwrite = False,
    as_json: flags.Json = False,
) -> None:
    """Build and verify an ended job's weights for another runtime or precision, with no search. Exits as `run` does."""
    wanted = checked_flags(ConvertRequest, runtime=runtime, precision=precision, trial=trial, timed_on=timed_on)
    if is_local := remote_url(server, home) is None:
        require_runtime(runtime)
    with connect(server, home, with_workers=True) as client:
        found = client.job(job)
        destination = _checked_destination(found, out, overwrite, runtime)
        converted = found.convert(**wanted.model_dump())
        echo_stderr(f"Job {converted.id}: {page_link(client, converted)}")
        location = location_flags(server, home)
        raise typer.Exit(follow(converted, destination, as_json=as_json, owned=is_local, location=location))


def _checked_destination(job: Job, out: Path, overwrite: bool, runtime: str | None = None) -> Destination:
    destination = job._destination(out, overwrite)
    destination.check([*expected_files(None, runtime or job.state["spec"]["latency"]["runtime"]), *SEARCH_FILES])
    return destination
