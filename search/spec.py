"""The job spec: what to reach, with how much effort, measured where. Importing this does not import torch."""

from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from pruning.data.options import DataOptions
from pruning.options import CutOptions, LatencyOptions, Options

DEFAULT_MINUTES = 10.0
MAX_TRIALS = 10_000
MAX_MINUTES = 30 * 24 * 60


class Goal(Options):
    """One size or speed target, a limit on the loss, or both. With none, the job maps the whole trade-off."""

    speedup: float | None = Field(default=None, gt=1, le=1000)
    """Measured dense latency over pruned latency."""
    macs: float | None = Field(default=None, gt=0, lt=1)
    """The share of multiply-accumulates to keep."""
    params: float | None = Field(default=None, gt=0, lt=1)
    """The share of parameters to keep; under unstructured sparsity, the share that stays non-zero."""
    max_drop: float | None = Field(default=None, ge=0, le=1000)
    """Points of an accuracy-like metric, or percent of perplexity or regression error."""

    @field_validator("macs", "params", mode="before")
    @classmethod
    def _ask_about_percentages(cls, share: Any, info: ValidationInfo) -> Any:
        if isinstance(share, int | float) and 1 < share < 100:
            raise ValueError(f"{info.field_name} is the share to keep, between 0 and 1. Did you mean {share / 100:g}?")
        return share

    @model_validator(mode="after")
    def _allow_one_target(self) -> Self:
        given = [name for name in ("speedup", "macs", "params") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"The goal has {' and '.join(given)}. Give one of them, with max_drop if you like.")
        return self


class Budget(Options):
    """The first limit reached ends the search. With neither, a job takes ten minutes."""

    trials: int | None = Field(default=None, ge=1, le=MAX_TRIALS)
    minutes: float | None = Field(default=None, gt=0, le=MAX_MINUTES)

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
    latency: LatencyOptions = LatencyOptions()
    cuts: CutOptions = CutOptions()
    data: DataOptions = DataOptions()
    fine_tune: bool = True
    """False takes no gradient step: candidates are only cut and repaired."""

    @model_validator(mode="after")
    def _match_goal_to_sparsity(self) -> Self:
        if not self.cuts.saves_work and (self.goal.speedup or self.goal.macs):
            raise ValueError(
                "Unstructured sparsity leaves dense kernels with the same work, so it cannot reach a speedup or macs "
                "goal. Give a params goal (0.2 means 80% zeros), or use structured sparsity."
            )
        return self
