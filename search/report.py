"""The content of report.json. Importing this does not import torch."""

from typing import Any, Literal

from pydantic import BaseModel, model_validator

from prunery._verdicts import Verdict, verdict_in
from search.record import Record
from search.records import Baseline, Figures, Interval, Quantisation

FORMAT_VERSION = 1
CHANGED_FILE = "changed.csv"


class Sparsity(Record):
    zeros: int
    zero_share: float
    dense_compressed_bytes: int
    compressed_bytes: int


class OnnxCheck(Record):
    written: bool
    max_difference: float | None = None
    reason: str | None = None


class GenerationSample(Record):
    """What the two models wrote for one prompt from the validation data."""

    prompt: str
    dense: str
    pruned: str


class Generation(Record):
    """The dense model and pretrained/, generating in transformers with the cache on."""

    tokens_per_second: float
    dense_tokens_per_second: float
    speedup: float
    speedup_interval: Interval
    method: str
    samples: list[GenerationSample]


class Part(Record):
    """An output, a column, a class or some rows, scored alone."""

    name: str
    kind: Literal["output", "column", "class", "rows"]
    metric_name: str
    """What `dense` and `pruned` are."""
    dense: float
    pruned: float
    drop: float
    """In the unit of `max_drop`: points, or percent of an error."""
    drop_interval: Interval
    """Each end holds with 95% confidence for all parts together."""
    harmed: bool
    """Whether that whole interval is above five times `max_drop`."""
    samples: int


class ChangedRow(Record):
    row: int
    """Its place among the samples of its file, from 0."""
    output: str | None = None
    """Which one changed, in a model with several."""
    input: str | None = None
    """A text, or the first few numbers."""
    picture: str | None = None
    """A small PNG, as a `data:` URL."""
    label: str | None = None
    dense: str
    pruned: str


class Changes(Record):
    """The test rows whose answers changed. changed.csv lists them all."""

    count: int
    examples: list[ChangedRow]


class DeviceCheck(Record):
    """The shipped file's outputs on the device that it was timed on, against those on the worker that scored it."""

    rows: int
    difference: float
    """From 0 to 1, in the output that differs most: as a share of how much that varies between rows."""
    agrees: bool


class Report(BaseModel):
    """The content of report.json."""

    model_config = Record.model_config

    format_version: int = FORMAT_VERSION
    trial: int | None
    verdict: Verdict | None = None
    """None without a goal. `unsettled` means that the drop is within `max_drop`, but its bound is not."""
    goal_met: bool
    """Whether the verdict is `met`."""
    verified: bool
    """True when the figures come from the files, in a fresh process, on data that the search never saw."""
    conclusive: bool | None = None
    """False when the test data is too small or noisy to settle `max_drop`. None when the result is not verified."""
    samples_to_settle: int | None = None
    """When not conclusive: about how many test samples would settle it. None if no practical number would."""
    metric_name: str | None
    higher_is_better: bool = True
    dense: Figures
    pruned: Figures
    drop: float | None = None
    drop_interval: Interval | None = None
    drop_bound: float | None = None
    """The drop's one-sided 95% upper bound."""
    parts: list[Part] = []
    """The worst first."""
    changed: Changes | None = None
    """None unless the result is verified."""
    speedup: float
    speedup_interval: Interval
    timed_shapes: list[list[int]] = []
    """The shapes of the inputs that latency was measured on."""
    timed_with: str | None = None
    """Python that runs the shipped file as it was timed, where loading it plainly does not."""
    samples: int | None = None
    uniform: dict[str, float] | None = None
    """The uniform cut against the winner's plan, both repaired but not fine-tuned, on the validation data."""
    shipped: str | None = None
    """The file that `pruned.metric`, `pruned.size_mb` and `speedup` are measured on."""
    quantisation: Quantisation | None = None
    """None when the shipped file is float."""
    scale: float = 1
    """The factor by which the model shrinks its images."""
    factorised: dict[str, int] = {}
    """The rank of each layer that became two."""
    vocabulary: int | None = None
    """The tokens that remain, if the vocabulary was trimmed."""
    baselines: dict[str, Baseline] = {}
    """`int8` is the dense model quantised, where the job allows int8."""
    with_int8: Baseline | None = None
    """For a float job in a runtime that has int8: this result, quantised."""
    generation: Generation | None = None
    """For a model from transformers that writes text."""
    sparsity: Sparsity | None = None
    onnx: OnnxCheck | None = None
    pretrained: Literal["stock", "loader"] | None = None
    """Whether pretrained/ loads with plain `from_pretrained`, or with `trust_remote_code`. None if there is none."""
    spec: dict[str, Any]
    hardware: str
    device_check: DeviceCheck | None = None
    """For a job that was timed on a connected device."""
    dense_layer_ms: dict[str, float] = {}
    """Each layer's time in the dense model, where the runtime has a profiler."""
    dtype: str | None = None
    """What the float layers computed in when they were timed. None where latency was only predicted."""
    tf32: list[str] = []
    """The kinds of float32 layer that ran in TF32, as is the runtime's default on that card."""
    versions: dict[str, str]
    warnings: list[str]

    @model_validator(mode="before")
    @classmethod
    def _with_verdict(cls, stored: Any) -> Any:
        return stored | {"verdict": verdict_in(stored)} if isinstance(stored, dict) else stored
