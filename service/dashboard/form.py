"""The new-job form: a control for every field of a job's request, filled with the defaults or an earlier job's."""

import json
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pydantic import BaseModel

from pruning.runtimes import runtimes
from pruning.task_names import BUILT_IN_TASKS
from search.spec import Goal
from service.reporting.spec_flags import SPEC_FIELDS
from service.reporting.wording import runtime_label
from service.schemas import Job, JobRequest, Upload

_UPLOADS = ("model", "dataset", "validation", "test")
_LIMITS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}
_FIRST_JOB = {"budget.minutes": 10, "latency.runtime": "onnxruntime", "precision": "auto"}
_ASKS = {
    "sides": "Enter a side in pixels, such as 224, or a height and a width, such as 224x320.",
    "decimals": "Enter numbers with commas between them, such as 0.5, 0.5, 0.5.",
    "lines": "Enter one on each line.",
    "pairs": "Enter one NAME=NUMBER on each line.",
}
_LABELS = {
    "goal.speedup": "Times faster",
    "goal.latency_ms": "Milliseconds a call",
    "goal.macs": "Share of MACs to keep",
    "goal.params": "Share of parameters to keep",
    "goal.size_mb": "Largest file, in MB",
    "goal.max_drop": "Largest drop",
    "latency.device": "Time on",
    "timed_on": "Your device",
    "device": "Workers",
    "fine_tune": "Fine-tune",
    "cuts.keep": "Layers to keep whole",
    "cuts.depth": "May drop whole blocks",
    "cuts.keep_code": "Keep the model's code working",
    "cuts.rescale": "May shrink images inside the model",
    "cuts.factorise": "May turn a layer into two thinner ones",
    "cuts.trim_vocabulary": "May trim the vocabulary",
    "data.size": "Image size",
    "data.std": "Standard deviation",
}
"""Any other field goes by its own name."""


@dataclass(frozen=True)
class Control:
    path: str
    """The dotted path of its field in the request."""
    label: str
    hint: str
    reads: str
    """`switch`, `choice`, or the reader in fields.js that understands what is typed."""
    default: str
    text: str = ""
    asks: str = ""
    """What it takes, for when the server refuses its type or its range."""
    options: tuple[tuple[str, str], ...] = ()
    """Values and their labels. A field that takes any text may have some too, as suggestions."""


@dataclass(frozen=True)
class JobForm:
    controls: dict[str, Control]
    goal: str
    uploads: dict[str, Upload]

    def others(self, part: str, placed: list[str]) -> list[str]:
        """The fields of one part of the request that the page has not put elsewhere."""
        return [path for path in self.controls if path.rpartition(".")[0] == part and path not in placed]

    @property
    def flags(self) -> list[tuple[str, str]]:
        """Each field of the request, by its dotted path, with its option of `prunery run`."""
        return [(path, name.replace("_", "-")) for name, path in SPEC_FIELDS.items()]

    @property
    def int8_runtimes(self) -> list[str]:
        return [name for name, runtime in runtimes().items() if runtime.schemes]


def job_form(earlier: Job | None, uploads: dict[str, Upload], devices: list[str]) -> JobForm:
    given, goal = _FIRST_JOB | {"goal.speedup": 2, "goal.macs": 0.5, "goal.params": 0.5}, "speedup"
    if earlier:
        spec, name = earlier.spec, None if earlier.name == earlier.model_name else earlier.name
        given = {path: given[path] for path in given if path.startswith("goal.")}
        given |= _by_path(spec.model_dump(mode="json", exclude_none=True))
        given |= {"name": name, "device": earlier.device, "timed_on": earlier.timed_on}
        if minutes := spec.budget.minutes:
            # Extending an ended job adds to the time that it happened to take.
            given["budget.minutes"] = round(minutes, 2) or minutes
        goal = next((kind for kind in Goal.model_fields if getattr(spec.goal, kind) is not None), "none")
    controls = {
        path: replace(control, text=_as_text(given[path], control.reads) if path in given else control.default)
        for path, control in _controls().items()
    }
    controls["timed_on"] = replace(controls["timed_on"], options=tuple((name, name) for name in devices))
    return JobForm(controls, goal, uploads)


def number_wanted(name: str, request: type[BaseModel]) -> str:
    return _number_wanted(_without_null(request.model_json_schema()["properties"][name]))


@cache
def _controls() -> dict[str, Control]:
    schema, found = JobRequest.model_json_schema(), dict[str, Control]()
    for name, field in schema["properties"].items():
        if "$ref" in field:
            inner = schema["$defs"][field["$ref"].rpartition("/")[2]]["properties"]
            found |= {f"{name}.{key}": _control(f"{name}.{key}", own) for key, own in inner.items()}
        elif name not in _UPLOADS:
            found[name] = _control(name, field)
    return found


def _control(path: str, field: dict[str, Any]) -> Control:
    own, is_optional = _without_null(field), "anyOf" in field
    reads, label = _reader(path, own, is_optional), path.rpartition(".")[2].replace("_", " ").capitalize()
    options = [(value, runtime_label(value)) for value in own.get("enum", BUILT_IN_TASKS * (path == "data.task"))]
    options += [("true", "Yes"), ("false", "No")] * (reads == "answer")
    return Control(
        path,
        _LABELS.get(path, label),
        " ".join(field.get("description", "").split()),
        reads,
        default=_as_text(field.get("default"), reads),
        asks=_number_wanted(own) if reads == "number" else _ASKS.get(reads, ""),
        options=(*[("", "Automatic")] * (is_optional and reads in ("choice", "answer")), *options),
    )


def _reader(path: str, field: dict[str, Any], is_optional: bool) -> str:
    if "enum" in field:
        return "choice"
    if field["type"] == "array":
        items = field.get("items") or field["prefixItems"][0]
        return {"string": "lines", "integer": "sides", "number": "decimals"}[items["type"]]
    by_type = {"boolean": "answer" if is_optional else "switch", "object": "pairs", "string": "text"}
    return "device" if path in ("device", "timed_on") else by_type.get(field["type"], "number")


def _as_text(value: Any, reads: str) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{key}={json.dumps(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ("\n" if reads == "lines" else ", ").join(_as_text(item, "") for item in value)
    if value is None or isinstance(value, str):
        return "tab" if value == "\t" else value or ""
    return json.dumps(value).removesuffix(".0")


def _number_wanted(field: dict[str, Any]) -> str:
    """With the limits that the server holds it to."""
    ends = [f"{words} {field[key]:,.10g}" for key, words in _LIMITS.items() if key in field]
    return f"Enter a {'whole ' * (field['type'] == 'integer')}number that is {' and '.join(ends)}."


def _without_null(field: dict[str, Any]) -> dict[str, Any]:
    return field.get("anyOf", [field])[0]


def _by_path(spec: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, part in spec.items():
        flat |= {f"{name}.{key}": value for key, value in part.items()} if isinstance(part, dict) else {name: part}
    return flat
