"""The search space of one job, as plain tables. Importing this does not import torch."""

from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from pruning.costs import Costs
from pruning.plan import FLOAT, Plan, Precision

CostName = Literal["macs", "params", "latency", "size"]


class DimensionOptions(BaseModel):
    name: str
    options: list[int]
    """The widths to choose from, ascending to the dense width."""
    damage: list[float]
    """The expected divergence from the dense model at each option."""
    shared: bool
    """Several layers produce it, as they do a residual stream."""
    branches: list[int]
    """The branches that it goes with."""


class Droppable(BaseModel):
    name: str
    damage: float


class Timed(BaseModel):
    """A plan's latency as a share of the dense model's."""

    widths: list[int]
    dropped: list[bool]
    precision: Precision = FLOAT
    scale: float = 1
    share: float


class PrecisionOption(BaseModel):
    """A precision, as measured on the dense model. Shares are of the dense float model."""

    precision: Precision = FLOAT
    damage: float = 0
    latency_share: float = 1
    size_share: float = 1


class ScaleOption(BaseModel):
    scale: float
    damage: float
    costs: Costs


class Effort(BaseModel):
    """How many rows each step uses."""

    calibration: int
    probe: int
    validation: int
    test: int
    """Only of test data that was split off. What the user gives is scored whole."""
    screening: int = 0
    """The most training rows to check, of a model that gives NaN on some."""
    scoring_batch: int
    training_batch: int
    cpu_training_batch: int | None = None
    """For a worker without a card, where the batch was planned for one."""
    steps: int
    """Of a finalist, when the clock does not decide."""


class TrainingChoices(BaseModel):
    """What the model and the data have for a training recipe to vary."""

    norms: bool = False
    images: bool = False
    labels: bool = False


class Space(BaseModel):
    dimensions: list[DimensionOptions]
    branches: list[Droppable]
    costs: Costs
    cost: CostName
    """What the search trades accuracy for."""
    precisions: list[PrecisionOption] = [PrecisionOption()]
    int8_alone: Precision | None = None
    """The precision of the dense int8 baseline."""
    scales: list[ScaleOption] = []
    """Those below 1, descending."""
    graph_size_shares: tuple[float, float] = (0, 0)
    """What a file takes apart from parameters, with all branches dropped and with none. Shares of the dense file."""
    timings: list[Timed] = []
    call_overhead_ms: float = 0
    """What calling a loaded file adds to the graph's own time."""
    effort: Effort
    training: TrainingChoices = TrainingChoices()
    verify_seconds: float = 0
    step_seconds: float = 0
    """A guess at one step of fine-tuning."""
    unproven: dict[str, str] = {}

    @cached_property
    def inside(self) -> NDArray[np.bool_]:
        """[branch, dimension]"""
        table = np.zeros((len(self.branches), len(self.dimensions)), dtype=bool)
        for column, dimension in enumerate(self.dimensions):
            table[dimension.branches, column] = True
        return table

    @property
    def smallest(self) -> Plan:
        widths = np.array([dimension.options[0] for dimension in self.dimensions], dtype=np.int64)
        return self.decode(widths, np.ones(len(self.branches), dtype=bool))

    def costs_at(self, scale: float) -> Costs:
        return next((option.costs for option in self.scales if option.scale == scale), self.costs)

    def option_for(self, precision: Precision) -> PrecisionOption | None:
        return next((option for option in self.precisions if option.precision == precision), None)

    def is_uncut(self, plan: Plan) -> bool:
        """Whether its network is the dense one, in whatever precision."""
        return plan.scale == 1 and not plan.dropped and self.encode(plan)[0].tolist() == self.costs.widths

    def encode(self, plan: Plan) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The arrays that the cost tables take."""
        return (
            np.array([plan.widths.get(entry.name, entry.options[-1]) for entry in self.dimensions], dtype=np.int64),
            np.array([branch.name in plan.dropped for branch in self.branches], dtype=bool),
        )

    def decode(self, widths: NDArray, dropped: NDArray) -> Plan:
        """A dimension inside a dropped branch gets its full width, so that equal networks have equal plans."""
        rows = zip(self.dimensions, widths.tolist(), dropped @ self.inside, strict=True)
        return Plan(
            widths={entry.name: entry.options[-1] if is_gone else width for entry, width, is_gone in rows},
            dropped=[branch.name for branch, drop in zip(self.branches, dropped, strict=True) if drop],
        )

    def ratios(self, plan: Plan) -> dict[str, float]:
        """The share removed from each dimension."""
        widths, dropped = self.encode(plan)
        rows = zip(self.dimensions, widths.tolist(), dropped @ self.inside, strict=True)
        return {
            entry.name: 1.0 if is_gone else round(1 - width / entry.options[-1], 6) for entry, width, is_gone in rows
        }
