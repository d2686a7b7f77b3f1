"""Structured cuts that the model's own config can state. The search sees one dimension for each tie."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np

from pruning.costs import Size
from pruning.cutters.base import Curve, Dimension
from pruning.cutters.structured import StructuredCutter
from pruning.graph.analysis import Analysis
from pruning.graph.shrink import Cut
from pruning.libraries.pretrained.stock import Stock
from pruning.libraries.pretrained.ties import Tie
from pruning.options import CutOptions
from pruning.plan import Plan
from pruning.ranking.grams import Gram

_NOT_STATED = "the config has no size for it alone, or one that a locked layer shares, and stock is set"


class StockCutter(StructuredCutter):
    def __init__(self, analysis: Analysis, options: CutOptions, stock: Stock) -> None:
        free = {group.name for group in analysis.groups}
        self._stock = replace(stock, ties=[tie for tie in stock.ties if tie.groups.keys() <= free])
        self._ties = {tie.name: tie for tie in self._stock.ties}
        tied = {name for tie in self._stock.ties for name in tie.groups}
        super().__init__(analysis.without(dict.fromkeys(free - tied, _NOT_STATED)), options)
        self._members = {dimension.name: dimension for dimension in self.dimensions}
        self.dimensions = [self._dimension(tie) for tie in self._stock.ties]
        sizes = [self._tied_size(size) for size in self.costs.sizes]
        self.costs = self.costs.model_copy(update={"widths": [tie.width for tie in self._stock.ties], "sizes": sizes})

    def narrowed(self, analysis: Analysis) -> Self:
        return type(self)(analysis, self.options, self._stock)

    def rank(self, dimension: Dimension, grams: Mapping[str, Gram]) -> Curve:
        """Each layer keeps its own best units."""
        tie, rank = self._ties[dimension.name], super().rank
        curves = [(rank(self._members[name], grams), size // tie.width) for name, size in tie.groups.items()]
        # The probe cuts to a set error. Their sum would make it too shallow to tell much, and their mean too deep.
        return lambda widths: np.sum([curve(widths * each) for curve, each in curves], 0) / math.sqrt(len(curves))

    def group_widths(self, widths: Mapping[str, int]) -> dict[str, int]:
        return {group: n for name, width in widths.items() for group, n in self._ties[name].group_widths(width).items()}

    def cut(self, plan: Plan) -> Cut:
        return replace(super().cut(plan), config=self._stock.config(plan.widths, plan.dropped))

    def _dimension(self, tie: Tie) -> Dimension:
        members = [self._members[name] for name in tie.groups]
        least = max(math.ceil(member.least * tie.width / member.width) for member in members)
        return Dimension(
            tie.name,
            tie.width,
            least,
            tuple(layer for member in members for layer in member.layers),
            min(member.outputs_per_unit * member.width // tie.width for member in members),
            allowed=tuple(width for width in tie.allowed if width >= least),
            groups=tuple(tie.groups),
        )

    def _tied_size(self, size: Size) -> Size:
        per_unit = Counter[int]()
        for position, count in size.per_unit:
            group = self.analysis.groups[position]
            place, tie = next(entry for entry in enumerate(self._stock.ties) if group.name in entry[1].groups)
            per_unit[place] += count * group.width // tie.width
        return Size(locked=size.locked, per_unit=tuple(per_unit.items()))
