"""What the search needs from a kind of sparsity."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pruning.costs import Costs
from pruning.graph.analysis import Analysis
from pruning.graph.shrink import Cut
from pruning.options import CutOptions
from pruning.ranking.grams import Gram
from pruning.repair.calibration import Calibration

Widths = Mapping[str, int]
Curve = Callable[[NDArray], NDArray]


@dataclass(frozen=True)
class Dimension:
    """One search dimension: a group's units, or one layer's non-zero weights."""

    name: str
    width: int
    least: int
    layers: tuple[str, ...]
    outputs_per_unit: int = 1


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

    @abstractmethod
    def rank(self, dimension: Dimension, grams: Mapping[str, Gram]) -> Curve:
        """Decide what goes first, and return the error at each width, on a scale of the dimension's own."""

    @abstractmethod
    def cut(self, widths: Widths, dropped: Collection[str] = ()) -> Cut: ...

    @abstractmethod
    def repair(self, cut: Cut, widths: Widths, calibration: Calibration) -> None: ...

    @abstractmethod
    def probe(
        self,
        dimension: Dimension,
        width: int,
        calibration: Calibration,
        grams: Mapping[str, Gram],
        inputs: Sequence[Sequence[Tensor]],
    ) -> list[list[Tensor]]:
        """The outputs for each batch with this dimension alone turned, and only the quickest repair."""

    def masked(self, widths: Widths) -> list[str]:
        """The tensors whose zeros must stay zero."""
        return []

    def uniform(self, ratio: float) -> dict[str, int]:
        widths = {}
        for dimension in self.dimensions:
            step = self.step(dimension, self.options.alignment or 1)
            least = -(-dimension.least // step) * step
            widths[dimension.name] = min(
                dimension.width, max(least, round(dimension.width * (1 - ratio) / step) * step)
            )
        return widths

    @staticmethod
    def step(dimension: Dimension, alignment: int) -> int:
        """The fewest units whose outputs are a multiple of the alignment."""
        return alignment // int(np.gcd(alignment, dimension.outputs_per_unit))
