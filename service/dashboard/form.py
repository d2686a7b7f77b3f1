"""What the new-job form starts with: the defaults, or an earlier job's request."""

from dataclasses import dataclass
from typing import Any

from pruning.runtimes import runtimes
from search.spec import Goal, JobSpec
from service.reporting.spec_flags import SPEC_FIELDS
from service.reporting.wording import runtime_label
from service.schemas import Job, Upload

_CUTS_ON_THE_FORM = {"sparsity", "keep", "depth", "keep_code", "rescale"}
_DATA_ON_THE_FORM = {"size", "mean", "std", "label_column"}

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
        return [name for name, runtime in runtimes().items() if runtime.int8_methods]


def job_form(earlier: Job | None, uploads: dict[str, Upload]) -> JobForm:
    defaults = _by_path(JobSpec().model_dump())
    if earlier is None:
        return JobForm(defaults, _FIRST_JOB, "speedup", {}, {})
    spec = earlier.spec
    name = None if earlier.name == earlier.model_name else earlier.name
    given = _by_path(spec.model_dump(exclude_none=True)) | {"name": name, "device": earlier.device}
    goal = next((kind for kind in Goal.model_fields if getattr(spec.goal, kind) is not None), "none")
    carried = {
        "cuts": spec.cuts.model_dump(mode="json", exclude_defaults=True, exclude=_CUTS_ON_THE_FORM),
        "data": spec.data.model_dump(mode="json", exclude_defaults=True, exclude=_DATA_ON_THE_FORM),
    }
    return JobForm(defaults, given, goal, uploads, {part: own for part, own in carried.items() if own})


def _by_path(spec: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, part in spec.items():
        flat |= {f"{name}.{key}": value for key, value in part.items()} if isinstance(part, dict) else {name: part}
    return flat
