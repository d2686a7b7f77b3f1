"""What the search needs from a kind of sparsity."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pruning.costs import Costs
from pruning.graph.analysis import Analysis
from pruning.graph.network import Network
from pruning.graph.shrink import Cut
from pruning.options import CutOptions
from pruning.plan import Plan
from pruning.ranking.grams import Gram
from pruning.repair.calibration import Calibration

Curve = Callable[[NDArray], NDArray]


@dataclass(frozen=True)
class Dimension:
    """One width that the search sets: a group's units, or one layer's non-zero weights."""

    name: str
    width: int
    least: int
    layers: tuple[str, ...]
    outputs_per_unit: int = 1
    allowed: tuple[int, ...] = ()
    """The only widths that it may take, ascending. Empty if it may take any."""
    groups: tuple[str, ...] = ()
    """The groups that it stands for, if it ties several."""


class Cutter(ABC):
    dimensions: list[Dimension]
    costs: Costs
    probed_share = 0.5
    """What a probe keeps of a dimension's width, at the least."""
    steepness = 0
    """Damage after repair is a probe's damage over the share kept to this power."""

    def __init__(self, analysis: Analysis, options: CutOptions) -> None:
        self.analysis, self.options = analysis, options
        self.state: dict[str, NDArray] = {}
        """What `rank` learnt. Another process can be given it instead of ranking again."""
        self.unproven: dict[str, str] = {}
        """What failed a proof, and why."""
        self.warnings: list[str] = []

    def proven(self, inputs: Sequence[Tensor], seed: int = 0) -> Self:
        """A cutter for only those cuts that pass the proofs."""
        return self

    @abstractmethod
    def rank(self, dimension: Dimension, grams: Mapping[str, Gram]) -> Curve:
        """Decide what goes first, and return the error at each width, on a scale of the dimension's own."""

    @abstractmethod
    def cut(self, plan: Plan) -> Cut:
        """The first half of applying a plan. `repair` or `finish_without_data` is the second."""

    @abstractmethod
    def repair(self, cut: Cut, plan: Plan, calibration: Calibration) -> None: ...

    def finish_without_data(self, cut: Cut, plan: Plan) -> None:  # noqa: B027 (most cuts are whole without repair)
        """Do what `repair` does apart from repairing."""

    @abstractmethod
    def probe(
        self,
        dimension: Dimension,
        width: int,
        calibration: Calibration,
        grams: Mapping[str, Gram],
        inputs: Sequence[Sequence[Tensor]],
    ) -> list[list[Tensor]]:
        """The outputs for each batch with only this dimension cut, and only the quickest repair."""

    def group_widths(self, widths: Mapping[str, int]) -> dict[str, int]:
        """From the widths of dimensions to those of the analysis's groups."""
        return dict(widths)

    def masked(self, plan: Plan) -> list[str]:
        """The tensors whose zeros must stay zero."""
        return []

    def count_zeros(self, network: Network) -> int | None:
        """The parameters that were removed by zeroing them. None if this kind zeroes nothing."""
        return None

    def uniform(self, ratio: float, alignment: int = 1) -> Plan:
        widths = {}
        for dimension in self.dimensions:
            step = self.step(dimension, self.options.alignment or alignment)
            least = -(-dimension.least // step) * step
            width = min(dimension.width, max(least, round(dimension.width * (1 - ratio) / step) * step))
            widths[dimension.name] = next((allowed for allowed in dimension.allowed if allowed >= width), width)
        return Plan(widths=widths)

    @staticmethod
    def step(dimension: Dimension, alignment: int) -> int:
        """The fewest units whose outputs are a multiple of the alignment."""
        return alignment // int(np.gcd(alignment, dimension.outputs_per_unit))
