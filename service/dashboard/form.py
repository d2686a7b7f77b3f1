"""What the new-job form starts with: the defaults, or an earlier job's request."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel

from pruning.runtimes import runtimes
from search.spec import Goal, JobSpec
from service.reporting.spec_flags import SPEC_FIELDS
from service.reporting.wording import runtime_label
from service.schemas import Job, Upload

_CUTS_ON_THE_FORM = {"sparsity", "keep", "depth", "keep_code", "rescale", "factorise"}
_DATA_ON_THE_FORM = {"size", "mean", "std", "label_column"}

_LIMITS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}
_FIRST_JOB = {"budget.minutes": 10, "latency.runtime": "onnxruntime", "precision": "auto"}


@dataclass(frozen=True)
class JobForm:
    defaults: dict[str, Any]
    """By dotted path, as is `given`."""
    given: dict[str, Any]
    goal: str
    uploads: dict[str, Upload]
    carried: dict[str, Any]
    """The parts of an earlier request that the form has no control for. They are sent again as they were."""

    @property
    def flags(self) -> list[tuple[str, str]]:
        """Each field of the request, by its dotted path, with its option of `prunery run`."""
        return [(path, name.replace("_", "-")) for name, path in SPEC_FIELDS.items()]

    @property
    def runtimes(self) -> dict[str, str]:
        """Those with int8 first."""
        return {name: runtime_label(name) for name in (*self.int8_runtimes, *runtimes())}

    @property
    def int8_runtimes(self) -> list[str]:
        return [name for name, runtime in runtimes().items() if runtime.schemes]


def job_form(earlier: Job | None, uploads: dict[str, Upload]) -> JobForm:
    defaults = _by_path(JobSpec().model_dump())
    if earlier is None:
        return JobForm(defaults, _FIRST_JOB, "speedup", {}, {})
    spec = earlier.spec
    name = None if earlier.name == earlier.model_name else earlier.name
    given = _by_path(spec.model_dump(exclude_none=True)) | {"name": name, "device": earlier.device}
    if minutes := spec.budget.minutes:
        # Extending an ended job adds to the time that it happened to take.
        given["budget.minutes"] = round(minutes, 2) or minutes
    goal = next((kind for kind in Goal.model_fields if getattr(spec.goal, kind) is not None), "none")
    carried = {
        "cuts": spec.cuts.model_dump(mode="json", exclude_defaults=True, exclude=_CUTS_ON_THE_FORM),
        "data": spec.data.model_dump(mode="json", exclude_defaults=True, exclude=_DATA_ON_THE_FORM),
    }
    return JobForm(defaults, given, goal, uploads, {part: own for part, own in carried.items() if own})


def number_wanted(path: str, request: type[BaseModel] = JobSpec) -> str:
    """What a numeric field of the request takes, with the limits that the server holds it to."""
    part, _, name = path.rpartition(".")
    owner: Any = request.model_fields[part].annotation if part else request
    field = _properties(owner)[name]
    limits = field.get("anyOf", [field])[0]
    ends = [f"{words} {limits[key]:,.10g}" for key, words in _LIMITS.items() if key in limits]
    return f"Enter a {'whole ' * (limits['type'] == 'integer')}number that is {' and '.join(ends)}."


@cache
def _properties(options: type[BaseModel]) -> dict[str, Any]:
    return options.model_json_schema()["properties"]


def _by_path(spec: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, part in spec.items():
        flat |= {f"{name}.{key}": value for key, value in part.items()} if isinstance(part, dict) else {name: part}
    return flat
