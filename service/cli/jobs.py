"""`jobs`, `download` and `cancel`."""

from typing import Annotated

import typer

from prunery._destination import SEARCH_FILES, Destination, expected_files
from prunery.errors import InputError
from service.cli import flags
from service.cli.connecting import connect, location_flags
from service.cli.following import follow, print_result, saving
from service.cli.output import echo, print_json
from service.cli.summaries import print_jobs
from service.schemas import JobSummary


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
            destination = found._destination(out, overwrite)
            destination.check([*expected_files(None, found.state["spec"]["latency"]["runtime"]), *SEARCH_FILES])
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
