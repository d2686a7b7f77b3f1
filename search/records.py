"""What the steps of a job hand to each other, all of it JSON. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict

from pruning.plan import FLOAT, Method, Plan, Precision
from pruning.training.recipe import TrainingRecipe
from search.space import Space

STATE_FILE = "training.safetensors"
"""What one slice of a fine-tune leaves for the next. Users never get it."""

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Origin = Literal["uniform", "allocated", "optuna", "int8"]
"""Who chose a trial's plan. `int8` is the dense model, only quantised."""
Interval = tuple[float, float]


class Record(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Failure(Record):
    code: str
    detail: str
    remedy: str


class TensorSummary(Record):
    name: str
    dtype: str
    shape: list[int | str]
    """A dynamic size is `any`."""


class GroupSummary(Record):
    name: str
    width: int
    layers: list[str]
    macs: int
    """Of the layers whose size depends on this group."""
    params: int
    time_ms: float | None


class BranchSummary(Record):
    """A residual branch that can be dropped whole."""

    name: str
    layers: list[str]
    groups: list[str]
    """The groups that go with it."""
    macs: int


class LockSummary(Record):
    layer: str
    axis: str
    """`inputs` or `outputs`."""
    width: int
    reason: str


class LayerSummary(Record):
    name: str
    operator: str
    width: int
    macs: int
    params: int
    time_ms: float | None
    groups: dict[str, int]
    """How many of its outputs each group holds."""


class ModelSummary(Record):
    """Lists are in model order. MACs are per sample."""

    inputs: list[TensorSummary]
    outputs: list[TensorSummary]
    macs: int
    params: int
    least_macs: int
    """What is left when everything that can be cut is."""
    least_params: int
    groups: list[GroupSummary]
    branches: list[BranchSummary]
    locks: list[LockSummary]
    layers: list[LayerSummary]
    unknown_operators: list[str]
    warnings: list[str]


class Timing(Record):
    """A candidate timed in alternation with the dense model."""

    latency_ms: float
    latency_interval: Interval
    dense_latency_ms: float
    speedup: float
    speedup_interval: Interval
    hardware: str
    dtype: str | None = None
    tf32: list[str] = []
    predicted: bool = False
    """True when the figures come from the cost model, because the runtime takes long to build a model."""


class Figures(Record):
    metric: float | None
    """None when there was no data."""
    metric_interval: Interval | None = None
    macs: int
    params: int
    latency_ms: float
    latency_interval: Interval | None = None
    size_mb: float | None = None
    """Of the file to ship, in 10^6 bytes. None where it was not built."""
    other_metrics: dict[str, float] = {}
    """By name, such as the neighbour recall beside Spearman. Only a verified report has them."""


class Baseline(Record):
    """Another file that could be shipped, measured as the result is."""

    metric: float
    drop: float
    speedup: float
    """Over the dense float model."""
    latency_ms: float
    size_mb: float


class Quantisation(Record):
    method: Method
    reduce_range: bool
    """Weights use 7 bits."""
    int8_layers: list[str]
    float_layers: list[str]


class Preparation(Record):
    """What is measured once per job."""

    model: ModelSummary
    task: str
    metric_name: str
    higher_is_better: bool
    dense: Figures
    """On the validation data."""
    baselines: dict[str, Baseline] = {}
    """`int8` is the dense model quantised, where the job allows int8. On the validation data."""
    hardware: str
    """What latency is measured on. Every timed step of the job must run on the same kind."""
    samples: dict[str, int]
    """Of `train`, `validation` and `test`."""
    sensitivity: dict[str, float]
    """Divergence from the dense model with half of one group removed, scaled from a probe."""
    branch_sensitivity: dict[str, float] = {}
    """The same with one branch dropped. A branch may have the name of a group."""
    warnings: list[str]
    seconds: float
    space: Space
    """The search's own tables. Not for users."""
    file_version: int = 1
    """The runtimes' `FILE_VERSION` when the job began."""


@dataclass(frozen=True)
class TrialScore:
    """One result, in the terms that the search compares."""

    cost: float
    """As a share of the dense model's."""
    divergence: float
    """With what fine-tuning has gained on the labels counted in."""
    drop: float
    drop_bound: float
    """What must be within `max_drop` for it to be chosen."""
    size_mb: float | None = None
    is_harmful: bool = False
    """Whether it harms a part."""


class CurvePoint(Record):
    step: int
    seconds: float
    loss: float


class Trained(Record):
    """How far a fine-tune has come."""

    steps: int = 0
    seconds: float = 0


class SliceResult(Record):
    trained: Trained
    is_last: bool
    """Any other slice leaves a training state for the next."""
    is_scored: bool
    loss: float | None = None
    """What it scored, as `RunResult.loss`, even if that was no gain."""


class Noise(Record):
    """How far a result's drop can be trusted."""

    drop_error: float
    """Its standard error."""
    test_margin: float
    """How far above the true drop the bound on the test data may come to lie."""
    part_drop: float
    """That of the part most at risk."""
    part_error: float


class RunResult(Record):
    """A slice that was not scored, or gained nothing, repeats the figures that it had to beat and has no files."""

    metric: float
    drop: float
    drop_bound: float
    """The drop's one-sided 95% upper bound."""
    noise: Noise | None = None
    """None without `max_drop`."""
    divergence: float
    macs: int
    params: int
    timing: Timing | None
    """None on an untimed run: latency depends on the plan alone."""
    size_mb: float | None = None
    quantisation: Quantisation | None = None
    curve: list[CurvePoint] = []
    has_files: bool
    seconds: float
    lock_wait_seconds: float = 0
    scoring_seconds: float = 0
    """The part of `seconds` that went to building, scoring and writing the model."""
    slice: SliceResult | None = None
    warnings: list[str] = []
    """What this run had to skip."""
    label_loss: float | None = None
    """On the validation data, where the task has one."""
    label_factor: float = 1
    """Below 1 if fine-tuning has lowered the loss on the labels, which may be worth some divergence."""
    harmed: list[str] = []
    """The parts that it harms on the validation data."""

    @property
    def loss(self) -> float:
        """What the search ranks results by."""
        return self.divergence * self.label_factor


class Slice(Record):
    """A run's place in a fine-tune, which is cut into slices so that a crash costs only one of them."""

    first: int
    """The run that began the fine-tune."""
    resumes: int | None = None
    """The run whose training state it carries on from."""
    trained: Trained = Trained()
    seconds: float | None = None
    """When to stop and save. None trains to the end."""
    is_scored: bool = False
    """Whether to score the model if the fine-tune goes on. The last slice always does."""
    deadline: float | None = None
    """The job's clock at which training must end."""


class RunNotes(Record):
    """What the policy tells a run, or remembers with it."""

    budget: tuple[int | None, float | None] = (None, None)
    """The job's trials and minutes at the time. Extending a job changes them, which starts a new round."""
    start: float = 0
    """The job's clock when that round began."""
    clock: float = 0
    """The job's clock when this run was decided."""
    params: dict[str, float] = {}
    """What Optuna chose."""
    rivals: list[TrialScore] = []
    """What a new trial must beat for its files to be worth writing."""
    divergence: float | None = None
    """What a fine-tune must beat, or be undone."""
    earlier: RunResult | None = None
    """The result that has this divergence."""
    timing: Timing | None = None
    """The plan's timing, for a run that does not measure one. For a new trial, a prediction."""
    size_mb: float | None = None
    """The plan's size, for a run that builds no file."""


class RunRequest(Plan):
    """A trial's first rung, or one slice of a later rung, to be run by any worker."""

    index: int
    """Its place among the job's runs, from 0."""
    trial: int
    rung: int
    """0 is cut and repaired, 1 briefly fine-tuned, 2 a finalist."""
    origin: Origin
    ratios: dict[str, float]
    """The share removed from each group; 1 for a group inside a dropped branch."""
    timed: bool
    """Whether it measures latency, and so must run on the preparation's hardware."""
    previous: int | None = None
    """The run whose files it carries on from."""
    seconds: float | None = None
    """What is left of the fine-tune's time, for this slice and the later ones."""
    steps: int | None = None
    """The step at which the fine-tune ends."""
    training: TrainingRecipe | None = None
    """None on rung 0. A fine-tune that an earlier release queued takes the default."""
    slice: Slice | None = None
    """None on rung 0. A fine-tune that an earlier release queued has none either, and runs whole."""
    notes: RunNotes = RunNotes()

    @property
    def plan(self) -> Plan:
        return Plan(**{name: getattr(self, name) for name in Plan.model_fields})

    def started_at(self, clock: float) -> "RunRequest":
        """A slice that starts again after a crash does not get the lost time back."""
        if self.slice is None or self.slice.deadline is None:
            return self
        return self.model_copy(update={"seconds": max(self.slice.deadline - clock, 0)})


class Run(Record):
    order: RunRequest
    status: Status
    outcome: RunResult | None = None
    error: Failure | None = None


class Wait(Record):
    """Nothing to start until a run ends."""


class Finish(Record):
    winner: int | None
    """The run to verify; None when no run succeeded."""


class Trial(Record):
    """A plan and its furthest result, on the validation data."""

    number: int
    status: Status
    rung: int
    origin: Origin
    ratios: dict[str, float]
    widths: dict[str, int]
    dropped: list[str]
    precision: Precision = FLOAT
    scale: float = 1
    """The factor by which the model shrinks its images."""
    quantisation: Quantisation | None = None
    """Each layer's precision, once an int8 file has been built."""
    size_mb: float | None = None
    run: int | None = None
    """The run that these figures, and any files, come from."""
    training: TrainingRecipe | None = None
    """How that run was fine-tuned."""
    label_factor: float = 1
    """The search ranks it by `divergence` times this, which is below 1 if fine-tuning has gained on the labels."""
    metric: float | None = None
    drop: float | None = None
    divergence: float | None = None
    macs: int | None = None
    params: int | None = None
    latency_ms: float | None = None
    speedup: float | None = None
    timing: Timing | None = None
    goal_met: bool | None = None
    harmed: list[str] = []
    """The parts that it harms."""
    curve: list[CurvePoint] = []
    seconds: float = 0
    error: Failure | None = None
