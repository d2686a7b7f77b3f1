"""`delete` and `clean`."""

from typing import Annotated

import typer

from service.cli import flags
from service.cli.connecting import connect
from service.cli.output import echo, print_json, print_table
from service.reporting.wording import amount, counted


def delete(
    job: flags.JobId,
    keep_uploads: Annotated[bool, typer.Option("--keep-uploads", help="Leave its model and data.")] = False,
    server: flags.Server = None,
    home: flags.Home = None,
    as_json: flags.Json = False,
) -> None:
    """Delete a job, with the model and data that no other job uses. One that is running is stopped."""
    with connect(server, home) as client:
        client.job(job).delete(keep_uploads=keep_uploads)
    if as_json:
        print_json({"deleted": job})
    else:
        echo(f"Deleted {job}.")


def clean(
    older_than: Annotated[float, typer.Option(min=0, metavar="DAYS", help="Since a job ended.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    server: flags.Server = None,
    home: flags.Home = None,
    as_json: flags.Json = False,
) -> None:
    """Delete old jobs, and the models and data that no other job uses."""
    with connect(server, home) as client:
        cleaned = client.clean(older_than_days=older_than, dry_run=dry_run)
    if as_json:
        print_json(vars(cleaned) | {"dry_run": dry_run})
        return
    if cleaned.jobs:
        print_table(["Job", "Name"], [list(entry) for entry in cleaned.jobs.items()])
    what = f"{counted(len(cleaned.jobs), 'job')} and {counted(len(cleaned.uploads), 'upload')}"
    freed = amount(cleaned.freed_bytes, "B")
    echo(f"Would delete {what}, and free {freed}." if dry_run else f"Deleted {what}, and freed {freed}.")
