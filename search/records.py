"""What the steps of a job measure, all of it JSON. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal

from pruning.plan import Plan
from search.model_summary import ModelSummary
from search.record import Record
from search.space import Space

STATE_FILE = "training.safetensors"
"""What one slice of a fine-tune leaves for the next. Users never get it."""
WEIGHTS_FOLDER = "weights"
"""Among the prepared files of a job that converts another's."""
FILE_VERSION = 2
"""Raised when a runtime's files must be built differently. A stored job's older file is built again to be shipped."""

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Origin = Literal["uniform", "allocated", "optuna", "int8", "converted"]
"""Who chose a trial's plan. `int8` is the dense model, only quantised."""
Interval = tuple[float, float]


class Failure(Record):
    code: str
    detail: str
    remedy: str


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

    @classmethod
    def predicted_at(cls, share: float, dense_ms: float, hardware: str) -> "Timing":
        return cls(
            latency_ms=dense_ms * share,
            latency_interval=(dense_ms * share,) * 2,
            dense_latency_ms=dense_ms,
            speedup=1 / share,
            speedup_interval=(1 / share,) * 2,
            hardware=hardware,
            predicted=True,
        )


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
    method: Literal["float", "static", "dynamic"]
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
    """`FILE_VERSION` when the job began."""
    conversion: Plan | None = None
    """The one plan of a job that converts another's weights."""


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
    """None for a fine-tune: latency depends on the plan alone."""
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
