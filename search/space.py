"""The search space of one job, as plain tables. Importing this does not import torch."""

from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from pruning.costs import Costs, Floats
from pruning.plan import FLOAT, Choice, Plan, Scheme, plan_of
from pruning.training.recipe import GENTLE, TrainingRecipe

CostName = Literal["macs", "params", "latency", "size"]


class Timed(BaseModel):
    """A plan's latency as a share of the dense model's."""

    plan: Plan
    share: float


class SchemeOption(BaseModel):
    """A scheme, as measured on the dense model. Shares are of the dense float model."""

    scheme: Scheme = FLOAT
    harm: float = 0
    latency_share: float = 1
    size_share: float = 1


class Effort(BaseModel):
    """How many rows each step uses."""

    calibration: int
    deep_calibration: int = 0
    """To repair a deep cut, if that is more."""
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


class Space(BaseModel):
    choices: list[Choice]
    """In the order of the costs' values."""
    costs: Costs
    cost: CostName
    """What the search trades accuracy for."""
    schemes: list[SchemeOption] = [SchemeOption()]
    """The cheapest first."""
    int8_alone: Scheme | None = None
    """The scheme of the dense int8 baseline."""
    graph_size_shares: tuple[float, float] = (0, 0)
    """What a file takes apart from parameters, for the smallest plan and the dense one. Shares of the dense file."""
    timings: list[Timed] = []
    call_overhead_ms: float = 0
    """What calling a loaded file adds to the graph's own time."""
    effort: Effort
    recipe: TrainingRecipe = GENTLE
    """How this model is fine-tuned."""
    verify_seconds: float = 0
    step_seconds: float = 0
    """A guess at one step of fine-tuning."""
    unproven: dict[str, str] = {}

    @cached_property
    def smallest(self) -> Plan:
        name = "params" if self.cost in ("params", "size") else "macs"
        return plan_of(self.choices, self.costs.least(name, self.choices))

    def is_present(self, values: Floats) -> NDArray[np.bool_]:
        """For each choice, whether no other has taken it away."""
        return (values == 0) @ self.contains == 0

    @cached_property
    def contains(self) -> Floats:
        """[outer, inner]: 1 where the inner choice goes if the outer is set to 0."""
        table = np.zeros((len(self.choices),) * 2)
        for inner, choice in enumerate(self.choices):
            table[[self.costs.columns[key] for key in choice.within], inner] = 1
        return table

    def option_for(self, scheme: Scheme) -> SchemeOption | None:
        return next((option for option in self.schemes if option.scheme == scheme), None)

    def kept_shares(self, plan: Plan) -> Floats:
        values = self.costs.encode(plan)
        return values / self.costs.encode(Plan()) * self.is_present(values)
