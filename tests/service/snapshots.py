"""What later versions must stay compatible with.

python -m tests.service.snapshots interface          record the REST API, SDK, CLI, settings, report.json and Task
python -m tests.service.snapshots home RELEASE       add a home written by this version
python -m tests.service.snapshots migration TITLE    draft a migration from changes to the tables
"""

import inspect
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_type_hints
from unittest.mock import patch

import pytest
from alembic import command
from pydantic import BaseModel
from typer.main import get_command

import prunery
from pruning import tasks
from pruning.task_names import ENTRY_POINT_GROUP
from search.report import Report
from service import cli
from service.api.app import create_app
from service.settings import Settings
from service.state.backend import open_backend, open_database
from service.state.database import alembic_config
from tests.service.client import Api
from tests.service.fake_engine import Script
from tests.service.homes import write_home
from tests.service.servers import Server, fake_settings

STORED = Path(__file__).with_name("stored")
INTERFACE = STORED / "interface.txt"
LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "maxItems", "pattern")


def interface(folder: Path, fake_server: str) -> set[str]:
    """One promise a line. A later version may add lines, but a line that goes missing is a break."""
    with open_backend(Settings(home=folder)) as backend:
        openapi = create_app(backend).openapi()
    return {
        *rest_promises(openapi),
        *sdk_promises(),
        *cli_promises(get_command(cli.app)),
        *exit_codes(folder, fake_server),
        *setting_promises(),
        *report_promises(),
        *task_promises(),
    }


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


def _types(name: str, schema: dict[str, Any], definitions: dict[str, Any] | None = None) -> Iterator[str]:
    """With `definitions`, references are followed, so that the names of the classes are no promise."""
    for choice in schema.get("anyOf", [schema]):
        if definitions and "$ref" in choice:
            choice = definitions[choice["$ref"].rpartition("/")[2]]
        kind = choice.get("$ref", choice.get("type", "any")).rpartition("/")[2]
        yield " ".join([f"{name}: {kind}", *(f"{limit}={choice[limit]}" for limit in LIMITS if limit in choice)])
        yield from (f"{name} may be {value}" for value in choice.get("enum", []))
        for field, inner in choice.get("properties", {}).items():
            yield from _types(f"{name}.{field}", inner, definitions)
        if "items" in choice:
            yield from _types(f"{name}[]", choice["items"], definitions)


def sdk_promises() -> Iterator[str]:
    for name in prunery.__all__:
        thing = getattr(prunery, name)
        members = inspect.getmembers(thing) if inspect.isclass(thing) and not issubclass(thing, Exception) else []
        for label, member in [(name, thing), *((f"{name}.{key}", value) for key, value in members if key[0] != "_")]:
            yield from _signature(f"prunery.{label}", member)


def _signature(label: str, member: Any) -> Iterator[str]:
    yield label
    if callable(member):
        parameters = list(inspect.signature(member).parameters.values())
        yield f"{label} requires {[each.name for each in parameters if each.default is each.empty]}"
        for index, each in enumerate(parameters):
            yield f"{label} takes {each.name}" + ("" if each.kind > each.VAR_POSITIONAL else f" at {index}")


def cli_promises(node: Any, parent: Any = None, name: str = "prunery") -> Iterator[str]:
    context = node.context_class(node, parent, name, **node.context_settings)
    label, parameters = f"command {context.command_path}", node.get_params(context)
    yield f"{label} requires {sorted(each.opts[0] for each in parameters if each.required)}"
    for index, each in enumerate(each for each in parameters if each.param_type_name == "argument"):
        yield f"{label} takes {each.name} at {index}"
    for each in (each for each in parameters if each.param_type_name == "option"):
        kind = "a switch" if each.is_flag else "repeatable" if each.multiple else "one value"
        yield from (f"{label} {flag}: {kind}" for flag in (*each.opts, *each.secondary_opts))
        if not (each.is_flag or each.required or each.default is None):
            yield f"{label} {each.opts[0]} defaults to {each.default}"
    for child, inner in getattr(node, "commands", {}).items():
        yield from cli_promises(inner, context, child)


def exit_codes(folder: Path, fake_server: str) -> Iterator[str]:
    """Brings about each way that a command can end."""
    (folder / "model.pt2").write_text(Script().model_dump_json())
    (folder / "broken.pt2").write_text(Script(refuse_data=True).model_dump_json())
    (folder / "unsettled.pt2").write_text(Script(is_unsettled=True).model_dump_json())
    (folder / "data.npz").write_text("data")
    with Api(fake_server) as api:
        cancelled = api.submit(Script(hang=[0]))
        api.post(f"/jobs/{cancelled}/cancel").raise_for_status()
    run = ["run", "--data", folder / "data.npz", "--trials", 1, "--no-fine-tune"]
    endings = {
        "the goal is met": [*run, folder / "model.pt2", "--macs", 0.9],
        "the goal is missed": [*run, folder / "model.pt2", "--macs", 0.01],
        "the goal is unsettled": [*run, folder / "unsettled.pt2", "--macs", 0.9, "--max-drop", 5],
        "a flag is unknown": [*run, folder / "model.pt2", "--no-such-flag"],
        "a value is out of range": [*run, folder / "model.pt2", "--macs", 50],
        "the job refuses its data": [*run, folder / "broken.pt2"],
        "the job was cancelled": ["download", cancelled, "--wait"],
    }
    for ending, arguments in endings.items():
        line = ["prunery", *arguments, "--server", fake_server, "--out", folder / ending]
        with patch.object(sys, "argv", list(map(str, line))), pytest.raises(SystemExit) as stop:
            cli.main()
        yield f"exit code {stop.value.code} when {ending}"


def setting_promises() -> Iterator[str]:
    schema = Settings.model_json_schema()
    # `engine` is how tests swap in their own steps, and is not documented.
    for name in Settings.model_fields.keys() - {"engine"}:
        variable, field = f"{Settings.model_config['env_prefix']}{name}".upper(), schema["properties"][name]
        yield from _types(f"setting {variable}", field, schema.get("$defs"))
        yield f"setting {variable} defaults to {json.dumps(field['default'])}"


def report_promises() -> Iterator[str]:
    schema = Report.model_json_schema(mode="serialization")
    yield from _types("report.json", schema, schema["$defs"])
    yield f"report.json has format {schema['properties']['format_version']['default']}"


def task_promises() -> Iterator[str]:
    """What an installed task subclasses, and what it reads. The latter classes may live anywhere, under any name."""
    yield f"tasks are installed under {ENTRY_POINT_GROUP}"
    yield from (f"pruning.tasks.{kind.__name__}" for kind in (tasks.Evidence, tasks.SummedTask, tasks.Task))
    for base in (tasks.Task, tasks.SummedTask):
        label = f"pruning.tasks.{base.__name__}"
        yield f"{label} must define {sorted(base.__abstractmethods__)}"
        yield from _members(label, base)
        yield f"{label}.higher_is_better defaults to {base.higher_is_better}"
    evidence = get_type_hints(tasks.Evidence)
    role, labels = get_args(evidence["labels"])
    yield from (f"a task's evidence.labels may hold {name}" for name in get_args(role))
    yield from (f"a task's labels.kind may be {kind}" for kind in get_args(get_type_hints(labels)["kind"]))
    handed = {"evidence": tasks.Evidence, "labels": labels}
    for name, kind in (handed | {name: evidence[name] for name in ("batch", "options", "preprocessing")}).items():
        yield from _members(f"a task's {name}", kind)


def _members(label: str, kind: type) -> Iterator[str]:
    """The attributes and methods of a class, without those that pydantic gives it."""
    for name in {*get_type_hints(kind), *dir(kind)} - {*dir(BaseModel), *BaseModel.__annotations__}:
        if not name.startswith("_"):
            yield from _signature(f"{label}.{name}", getattr(kind, name, None))


def main(home: Path) -> None:
    match sys.argv[1:]:
        case ["interface"]:
            with Server(fake_settings(home / "server")) as server:
                INTERFACE.write_text("".join(f"{line}\n" for line in sorted(interface(home, server.url))))
        case ["home", release]:
            write_home(home, STORED / f"home-{release}")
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
