"""The shapes of requests and responses."""

import re
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, StringConstraints, field_validator, model_validator

from prunery._verdicts import Verdict
from pruning.options import Options
from pruning.runtimes.options import RuntimeName
from search.model_summary import ModelSummary
from search.record import Record
from search.records import Baseline, Failure, Figures, Status
from search.report import Part, Report
from search.spec import MAX_MINUTES, MAX_TRIALS, JobSpec
from search.trials import Trial
from service.records import File, Stage, UploadStatus

_HUB_NAME = r"^(timm(:hf[-_]hub)?|hf|torchvision):[A-Za-z0-9][\w./@-]*$"
HubName = Annotated[str, StringConstraints(max_length=200, pattern=_HUB_NAME)]
Id = Annotated[str, StringConstraints(pattern=r"^[0-9a-z]{1,32}$")]


def _text(most: int, pattern: str, sentence: str) -> tuple[Any, ...]:
    """Constraints whose refusal is a sentence, where pydantic would quote the pattern."""

    def check(text: Any) -> Any:
        if isinstance(text, str) and not re.fullmatch(pattern, text):
            raise ValueError(sentence)
        return text

    return StringConstraints(min_length=1, max_length=most, pattern=pattern), BeforeValidator(check)


_NAME = _text(200, r"^[^\x00-\x1f\x7f]*$", "Write it on one line, with no tab or other control character.")
_KIND = _text(100, r"^[ -~]*$", "Write it in ASCII letters, digits and punctuation.")
_DEVICE = _text(60, r"^[A-Za-z0-9][A-Za-z0-9._-]*$", "Name a device with letters, digits, dots and hyphens, like pi-5.")
Name = Annotated[str, _NAME[0], _NAME[1]]
DeviceKind = Annotated[str, _KIND[0], _KIND[1]]
DeviceName = Annotated[str, _DEVICE[0], _DEVICE[1]]
Item = TypeVar("Item")
_EXAMPLE: dict[str, Any] = {
    "model": "idfrompostmodels",
    "dataset": "idfrompostdatasets",
    "goal": {"speedup": 2, "max_drop": 1},
    "budget": {"minutes": 10},
    "precision": "auto",
}


class HubModelRequest(Options):
    name: HubName
    """`timm:NAME`, `timm:hf-hub:NAME`, `hf:NAME`, `hf:NAME@REVISION` or `torchvision:NAME`."""

    @field_validator("name", mode="before")
    @classmethod
    def _explain_the_pattern(cls, name: Any) -> Any:
        if isinstance(name, str) and not re.fullmatch(_HUB_NAME, name):
            raise ValueError("Write it like timm:resnet18.a1_in1k, hf:distilbert/distilgpt2 or torchvision:resnet18.")
        return name


class JobRequest(JobSpec):
    """Only `model` and `dataset` are required."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    model: Id
    dataset: Id
    validation: Id | None = None
    test: Id | None = None
    name: Name | None = None
    """The default is the model's name."""
    device: DeviceKind | None = None
    """The workers that may serve it: `cpu`, `cuda`, or part of their hardware's name, such as `H100`."""
    timed_on: DeviceKind | None = None
    """Where latency is measured: a connected device by its name, or a kind of worker other than `device`."""

    def spec(self) -> JobSpec:
        return JobSpec(**{name: getattr(self, name) for name in JobSpec.model_fields})


class ExtendRequest(Options):
    """What to add to the budget."""

    trials: int | None = Field(default=None, ge=1, le=MAX_TRIALS)
    minutes: float | None = Field(default=None, gt=0, le=MAX_MINUTES)

    @model_validator(mode="after")
    def _ask_for_something(self) -> Self:
        if self.trials is None and self.minutes is None:
            raise ValueError("Give trials, minutes or both.")
        return self


class ConvertRequest(Options):
    """What to build an ended job's weights for."""

    runtime: RuntimeName
    precision: Literal["float", "int8", "auto"] = "auto"
    """With auto, int8 if the trial is int8 and the runtime has it."""
    trial: int | None = Field(default=None, ge=0, le=MAX_TRIALS)
    """The default is the best."""
    timed_on: DeviceKind | None = None
    """The default is the job's."""


class CleanRequest(Options):
    older_than_days: float = Field(ge=0, le=1e6)
    dry_run: bool = False


class Cleaned(Record):
    """What was deleted, or with `dry_run` would be."""

    jobs: dict[str, str]
    """Their names, by id."""
    uploads: list[str]
    freed_bytes: int
    """The size of the files that nothing else uses."""
    dry_run: bool


class FieldProblem(Record):
    field: str
    """A dotted path such as `goal.macs`; empty when the request as a whole is at fault."""
    detail: str


class Problem(Failure):
    """The body of every refusal, sent as `application/problem+json`."""

    title: str
    status: int
    errors: list[FieldProblem]


class Page(Record, Generic[Item]):
    items: list[Item]
    next: str | None
    """The `cursor` of the following page; null on the last."""


class Upload(Record):
    id: str
    name: str
    status: UploadStatus
    size: int | None
    """In bytes; null until a hub model is downloaded."""
    sha256: str | None
    created_at: datetime
    error: Failure | None


class Model(Upload):
    summary: ModelSummary | None
    """Null until the model is ready."""


class Dataset(Upload):
    summary: dict[str, Any] | None
    """Null until the dataset is ready."""


class Progress(Record):
    trials_finished: int
    trials_started: int
    fraction: float
    """Of the budget, from 0 to 1."""
    seconds_left: float | None
    """An estimate of the job's own time, without queueing. Null with nothing to go by, no worker, or once overdue."""


class JobPreparation(Record):
    """What was measured before the first trial."""

    model: ModelSummary
    task: str
    metric_name: str
    higher_is_better: bool
    dense: Figures
    """On the validation data."""
    baselines: dict[str, Baseline] = Field(default_factory=dict)
    """`int8` is the dense model quantised, where the job allows int8. On the validation data."""
    hardware: str
    samples: dict[str, int]
    sensitivity: dict[str, float]
    branch_sensitivity: dict[str, float] = Field(default_factory=dict)
    warnings: list[str]
    seconds: float


class JobFailure(Failure):
    kind: Literal["input", "server"]
    """`input` means that the same request would fail again."""


class JobSummary(Record):
    id: str
    name: str
    status: Status
    stage: Stage
    waiting_for: str | None
    """A sentence, while no worker that could serve the job is there or free."""
    model: str
    model_name: str
    dataset: str
    dataset_name: str
    validation: str | None
    test: str | None
    device: str | None
    timed_on: str | None
    spec: JobSpec
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    elapsed_seconds: float
    """What counts against the budget: no queueing and no downtime."""
    progress: Progress
    verdict: Verdict | None
    """Null until the job has ended with a verified result, and without a goal."""
    goal_met: bool | None
    """Whether the verdict is `met`. Null until the job has ended with a verified result."""
    parts: list[Part]
    """Those of the verified result, the worst first. A list or an event has ten at most, also in `best`."""
    best: Report | None
    """The best so far, as in report.json. `verified` is true once the job has succeeded.

    A list or an event leaves out `changed`."""
    files: list[File]
    """What `/best/{file}` serves."""
    error: JobFailure | None


class Source(Record):
    job: str
    """It may have been deleted since."""
    trial: int


class Job(JobSummary):
    converted_from: Source | None = None
    preparation: JobPreparation | None


class JobEvent(JobSummary):
    front: list[int]
    """The numbers of the trials on the front."""


class TrialResult(Record):
    fine_tuned: bool
    metric: float | None
    drop: float | None
    speedup: float | None
    goal_met: bool | None
    elapsed_seconds: float


class JobTrial(Trial):
    """With `detail=false`, `choices`, `ratios`, `widths` and `curve` are empty."""

    results: list[TrialResult]
    """Each result that it has had, in order."""
    on_front: bool
    finished_at: datetime | None
    elapsed_seconds: float | None
    """The job's clock when these figures arrived."""
    lock_wait_seconds: float
    files: list[File]
    """What `/trials/{number}/{file}` serves. When the job ends, only the front and the fine-tuned keep theirs."""


class LogLine(Record):
    time: datetime
    text: str


class Worker(Record):
    id: str
    host: str
    pid: int
    device: str
    hardware: str
    runtimes: list[str]
    """It serves only jobs for one of these."""
    started_at: datetime
    seen_at: datetime
    job: str | None
    """The job it is working on."""
    activity: str | None
    """Null while it is idle."""


class Device(Record):
    """A user's own device, whose timer is connected."""

    name: str
    hardware: str
    runtimes: list[str]
    seen_at: datetime
    job: str | None
    """The job that it is timing for."""


class DeviceGreeting(Record):
    session: Id
    hardware: Name
    runtimes: list[RuntimeName] = Field(min_length=1, max_length=10)
    is_new: bool = False
    """True when the timer has just started."""


class DeviceWelcome(Record):
    heartbeat_seconds: float


class Measurement(Record):
    """Files go by their SHA-256."""

    id: str
    runtime: str
    threads: int
    dtype: str
    models: list[dict[str, str]]
    """The files of each, by name."""
    inputs: str
    """An .npz."""
    names: list[str]
    seconds: float
    turns: int
    """The models take turns for at least so many, and so many `seconds`. 0 asks for the one model's outputs."""


class DeviceFailure(Record):
    detail: str = Field(min_length=1, max_length=2000)
