"""The job spec: what to reach, with how much effort, measured where. Importing this does not import torch."""

import re
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from prunery.errors import InputError
from pruning.data_options import DataOptions
from pruning.options import CutOptions, Options
from pruning.runtimes import runtimes
from pruning.runtimes.options import LatencyOptions

DEFAULT_MINUTES = 10.0
MAX_TRIALS = 10_000
MAX_MINUTES = 30 * 24 * 60


class Goal(Options):
    """At most one of `speedup`, `latency_ms`, `macs` and `params`, and any of `size_mb` and `max_drop`.

    With none, the job maps the whole trade-off.
    """

    speedup: float | None = Field(default=None, gt=1, le=1000)
    """The latency of the dense float model over that of the result, both measured in the job's runtime."""
    latency_ms: float | None = Field(default=None, gt=0, le=1e7)
    """The most that one call may take."""
    macs: float | None = Field(default=None, gt=0, lt=1)
    """The share of multiply-accumulates to keep."""
    params: float | None = Field(default=None, gt=0, lt=1)
    """The share of parameters to keep; under unstructured sparsity, the share that stays non-zero."""
    size_mb: float | None = Field(default=None, gt=0, le=1e7)
    """The most that the shipped file may take, in 10^6 bytes."""
    max_drop: float | None = Field(default=None, ge=0, le=1000)
    """Points of an accuracy-like metric, or percent of perplexity or regression error."""

    @field_validator("macs", "params", mode="before")
    @classmethod
    def _ask_about_percentages(cls, share: Any, info: ValidationInfo) -> Any:
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?%?", str(share)) and 1 < (percent := float(str(share).rstrip("%"))) < 100:
            meant = f"Did you mean {percent / 100:g}?"
            raise ValueError(f"{info.field_name} is the share to keep, between 0 and 1. {meant}")
        return share

    @model_validator(mode="after")
    def _allow_one_target(self) -> Self:
        given = [name for name in ("speedup", "latency_ms", "macs", "params") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"The goal has {' and '.join(given)}. Give one of them, with max_drop if you like.")
        return self

    @property
    def is_timed(self) -> bool:
        """Whether only a timing can tell that it is met."""
        return self.speedup is not None or self.latency_ms is not None


class Budget(Options):
    """The first limit reached ends the search. With neither, a job takes ten minutes."""

    trials: int | None = Field(default=None, ge=1, le=MAX_TRIALS)
    """The most candidates to cut."""
    minutes: float | None = Field(default=None, gt=0, le=MAX_MINUTES)
    """How long the job may take."""

    @property
    def seconds(self) -> float | None:
        """None when the job has no clock."""
        if self.minutes is None:
            return DEFAULT_MINUTES * 60 if self.trials is None else None
        return self.minutes * 60


class JobSpec(Options):
    """Everything about a job but its files."""

    goal: Goal = Goal()
    budget: Budget = Budget()
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Fixes the splits and the plans."""
    latency: LatencyOptions = LatencyOptions()
    precision: Literal["float", "int8", "auto"] = "float"
    """With auto the search decides, layer by layer, and may keep float. int8 and auto make onnxruntime the default."""
    cuts: CutOptions = CutOptions()
    data: DataOptions = DataOptions()
    fine_tune: bool = True
    """False takes no gradient step: candidates are only cut and repaired."""

    @classmethod
    def checked(cls, **fields: Any) -> Self:
        """For a spec that is put together from others."""
        try:
            return cls(**fields)
        except ValidationError as error:
            cause, _, remedy = error.errors()[0]["msg"].removeprefix("Value error, ").partition(". ")
            raise InputError("invalid_spec", f"{cause}.", remedy) from None

    @model_validator(mode="after")
    def _match_runtime(self) -> Self:
        if self.precision != "float" and "runtime" not in self.latency.model_fields_set:
            self.latency = self.latency.model_copy(update={"runtime": "onnxruntime"})
        runtime, device = runtimes()[self.latency.runtime], self.latency.device
        if device not in runtime.devices:
            raise ValueError(f"The runtime {runtime.name} does not run on {device}. Measure latency on the cpu.")
        if (dtype := self.latency.dtype) not in runtime.dtypes:
            raise ValueError(f"The runtime {runtime.name} has no {dtype}. Choose {' or '.join(runtime.dtypes)}.")
        if self.precision != "float" and dtype != "float32":
            raise ValueError(f"int8 is built from float32, not {dtype}. Leave out dtype, or choose precision float.")
        if self.precision != "float" and not runtime.schemes:
            able = " or ".join(name for name, other in runtimes().items() if other.schemes)
            raise ValueError(
                f"The runtime {runtime.name} has no int8, which precision {self.precision} needs. "
                f"Choose the runtime {able}, or precision float."
            )
        if self.precision != "float" and device != "cpu":
            raise ValueError("int8 is built for the CPU only. Measure latency on the cpu, or choose precision float.")
        return self

    @model_validator(mode="after")
    def _match_goal_to_sparsity(self) -> Self:
        if not self.cuts.saves_work and (self.goal.is_timed or self.goal.macs or self.goal.size_mb):
            raise ValueError(
                "Unstructured sparsity leaves dense kernels with the same work, so it cannot reach a speedup or macs "
                "goal, nor latency_ms or size_mb. Give a params goal (0.2 means 80% zeros), or use structured sparsity."
            )
        return self
