"""`serve`, `worker`, `backup` and `token`."""

from pathlib import Path
from typing import Annotated

import typer

from service.cli import flags
from service.cli.output import echo, echo_stderr, print_json, print_table
from service.settings import Settings

token_app = typer.Typer(help="Manage the tokens that give access to a server.", no_args_is_help=True)
TokenName = Annotated[str, typer.Argument(metavar="NAME", help="Who or what holds the token.")]


def serve(
    home: flags.Home = None,
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1. Beyond loopback, a token is needed.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000.")] = None,
    workers: Annotated[int | None, typer.Option(min=0, help="Default: one for each GPU, or one on the CPU.")] = None,
) -> None:
    """Run the API, the dashboard and workers."""
    settings = Settings.load(home=home, host=host, port=port)
    from service import launch

    launch.serve(settings, workers, on_ready=lambda url: echo(f"Prunery is serving at {url}"))


def worker(
    device: Annotated[str, typer.Option(help="cpu, or a GPU such as cuda:0.")] = "cpu", home: flags.Home = None
) -> None:
    """Run one more worker, on a home folder or on PRUNERY_DATABASE_URL and PRUNERY_STORAGE_URL."""
    settings = Settings.load(home=home)
    from service import launch

    launch.work(settings, device)


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder, or an earlier backup to update.")],
    home: flags.Home = None,
) -> None:
    """Copy the database and the stored files. Jobs may run meanwhile."""
    from service.state.backup import back_up

    count = back_up(Settings.load(home=home), folder)
    echo(f"Saved the database and its {count:,} files in {folder}.")


@token_app.command()
def create(
    name: TokenName,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow only looking and downloading.")] = False,
    timer: Annotated[bool, typer.Option("--timer", help="Allow only timing, as the device of this name.")] = False,
    home: flags.Home = None,
    as_json: flags.Json = False,
) -> None:
    """Make a token and print it."""
    from service.tokens import create_token

    secret = create_token(Settings.load(home=home), name, read_only=read_only, timer=timer)
    if as_json:
        print_json({"name": name, "read_only": read_only, "timer": timer, "token": secret})
    else:
        echo(secret)
        echo_stderr("It is shown only now. Clients read it from PRUNERY_TOKEN.")


@token_app.command("list")
def list_(home: flags.Home = None, as_json: flags.Json = False) -> None:
    """List the tokens by name."""
    from service.tokens import list_tokens

    tokens = list_tokens(Settings.load(home=home))
    if as_json:
        print_json([token.model_dump(mode="json") for token in tokens])
        return
    rows = [
        [
            t.name,
            "timer" if t.timer else "read-only" if t.read_only else "full",
            f"{t.created_at.astimezone():%Y-%m-%d %H:%M}",
        ]
        for t in tokens
    ]
    print_table(["Name", "Access", "Created"], rows)


@token_app.command()
def revoke(name: TokenName, home: flags.Home = None) -> None:
    """End a token's access at once."""
    from service.tokens import revoke_token

    revoke_token(Settings.load(home=home), name)
    echo(f"Revoked {name}.")
