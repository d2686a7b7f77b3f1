"""What later versions must stay compatible with.

python -m tests.service.snapshots interface          record the REST schema and the SDK's names
python -m tests.service.snapshots home               add a home written by this version
python -m tests.service.snapshots migration TITLE    draft a migration from changes to the tables
"""

import inspect
import json
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from alembic import command

import prunery
from service.api.app import create_app
from service.launch import running_server
from service.settings import Settings
from service.state.backend import open_backend, open_database
from service.state.database import alembic_config
from service.tokens import create_token
from tests.service.client import Api
from tests.service.fake_engine import Script
from tests.service.servers import fake_settings, wait_for

STORED = Path(__file__).with_name("stored")
INTERFACE = STORED / "interface.txt"
LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "maxItems", "pattern")


def interface(home: Path) -> set[str]:
    """One promise a line. A later version may add lines, but a line that goes missing is a break."""
    with open_backend(Settings(home=home)) as backend:
        return {*rest_promises(create_app(backend).openapi()), *sdk_promises()}


def rest_promises(openapi: dict[str, Any]) -> Iterator[str]:
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            route, parameters = f"{method.upper()} {path}", operation.get("parameters", [])
            yield f"{route} requires {sorted(each['name'] for each in parameters if each['required'])}"
            for each in parameters:
                yield from _types(f"{route} {each['in']} {each['name']}", each["schema"])
            for name, body in {"takes": operation.get("requestBody", {}), **operation["responses"]}.items():
                for media_type, content in body.get("content", {"nothing": {}}).items():
                    yield from _types(f"{route} {name} {media_type}", content.get("schema", {}))
    for name, schema in openapi["components"]["schemas"].items():
        yield from _types(name, schema)
        if name.endswith(("Request", "Options")) or name in ("Goal", "Budget"):
            yield f"{name} requires {sorted(schema.get('required', []))}"


def _types(name: str, schema: dict[str, Any]) -> Iterator[str]:
    for choice in schema.get("anyOf", [schema]):
        kind = choice.get("$ref", choice.get("type", "any")).rpartition("/")[2]
        yield " ".join([f"{name}: {kind}", *(f"{limit}={choice[limit]}" for limit in LIMITS if limit in choice)])
        yield from (f"{name} may be {value}" for value in choice.get("enum", []))
        for field, inner in choice.get("properties", {}).items():
            yield from _types(f"{name}.{field}", inner)
        if "items" in choice:
            yield from _types(f"{name}[]", choice["items"])


def sdk_promises() -> Iterator[str]:
    for name in prunery.__all__:
        thing = getattr(prunery, name)
        members = inspect.getmembers(thing) if inspect.isclass(thing) and not issubclass(thing, Exception) else []
        for label, member in [(name, thing), *((f"{name}.{key}", value) for key, value in members if key[0] != "_")]:
            yield f"prunery.{label}"
            if callable(member):
                parameters = list(inspect.signature(member).parameters.values())
                yield f"prunery.{label} requires {[each.name for each in parameters if each.default is each.empty]}"
                for index, each in enumerate(parameters):
                    yield f"prunery.{label} takes {each.name}" + (
                        "" if each.kind > each.VAR_POSITIONAL else f" at {index}"
                    )


def write_home(home: Path, target: Path) -> None:
    """An ended job, a token, and a job stopped in the middle of a trial."""
    settings = fake_settings(home)
    secret = create_token(settings, "stored")
    with running_server(settings) as url, Api(url) as api:
        ended = api.ended(api.submit(Script(groups=1), trials=2))
        stopped = api.submit(Script(groups=1, seconds=1), trials=2, fine_tune=False)
        wait_for(lambda: [trial["status"] for trial in api.trials(stopped)] == ["succeeded", "running"])
    with closing(sqlite3.connect(home / "prunery.db")) as connection:
        # The page is large, and no later version reads it.
        connection.execute("DELETE FROM files WHERE name = 'report.html'")
        dump = "\n".join(connection.iterdump())
        named = [sha256 for (sha256,) in connection.execute("SELECT sha256 FROM files")]
    objects = {f"{name[:2]}/{name}": (home / "store" / name[:2] / name).read_text() for name in sorted(named)}
    facts = {"ended": ended["id"], "metric": ended["best"]["pruned"]["metric"], "stopped": stopped, "token": secret}
    target.mkdir(parents=True, exist_ok=True)
    (target / "database.sql").write_text(f"{dump}\n")
    (target / "store.json").write_text(json.dumps(objects, indent=1) + "\n")
    (target / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


def restore_home(stored: Path, home: Path) -> dict[str, Any]:
    with closing(sqlite3.connect(home / "prunery.db")) as connection:
        connection.executescript((stored / "database.sql").read_text())
    for name, content in json.loads((stored / "store.json").read_text()).items():
        (home / "store" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "store" / name).write_text(content)
    return json.loads((stored / "facts.json").read_text())


def main(home: Path) -> None:
    match sys.argv[1:]:
        case ["interface"]:
            INTERFACE.write_text("".join(f"{line}\n" for line in sorted(interface(home))))
        case ["home"]:
            write_home(home, STORED / f"home-{version('prunery')}")
        case ["migration", title]:
            with open_database(Settings(home=home, database_url=None)) as database, database.write() as db:
                config = alembic_config(db)
                number = len(list(Path(config.get_main_option("script_location"), "versions").glob("*.py"))) + 1
                command.revision(config, title, autogenerate=True, rev_id=f"{number:04}")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
