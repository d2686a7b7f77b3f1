"""Removing whole channels, neurons and heads (He, Zhang and Sun 2017, "Channel pruning")."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from pruning.costs import Size
from pruning.graph.ledger import Axis
from pruning.modifiers.base import Chosen, Subject
from pruning.modifiers.widths import Curve, Dimension, WidthModifier
from pruning.plan import choice_key
from pruning.probing import Prober
from pruning.ranking.criteria import CRITERIA
from pruning.ranking.dead_units import DeadUnits, find_dead_units
from pruning.ranking.grams import Gram
from pruning.repair.calibration import Calibration, visit
from pruning.repair.refit import repair
from pruning.structure.analysis import Group, Kept
from pruning.structure.controls import least_width, ratio_caps
from pruning.structure.counting import Count
from pruning.structure.shrink import Candidate, narrowed, unchanged


class Narrow(WidthModifier):
    name = "narrow"

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        analysis = subject.analysis
        caps, outputs = ratio_caps(analysis, subject.options), {layer.name: layer.outputs for layer in analysis.layers}
        self._groups = {group.name: group for group in analysis.groups}
        self.dimensions = [
            Dimension(
                group.name,
                group.width,
                least_width(group.width, group.layers, caps),
                group.layers,
                max(1, int((analysis.locate(outputs[group.layers[0]])[0] == position).sum()) // group.width),
            )
            for position, group in enumerate(analysis.groups)
        ]

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return subject.options.sparsity == "structured" and subject.stock is None

    @torch.no_grad()
    def rank(self, dimension: Dimension, grams: Mapping[str, Gram]) -> Curve:
        group, criterion = self._groups[dimension.name], CRITERIA[self.subject.options.criterion or "reconstruction"]
        ranking = self._dead_units.first_in(group, criterion(self.analysis, group, grams))
        self.subject.state[dimension.name] = ranking.order
        return lambda widths: ranking.errors[dimension.width - widths]

    @torch.no_grad()
    def probed_outputs(self, dimension: Dimension, width: int, prober: Prober) -> list[list[Tensor]]:
        kept = self._kept({dimension.name: width})
        cut = narrowed(self.analysis, unchanged(self.analysis), kept, shares_matrices=True)
        stepper = prober.stepper(cut.network)
        for view in visit(cut.network, prober.calibration.sites, stepper, to_end=True):
            alive = cut.alive[view.site.consumer.axis.span]
            if view.node.name in prober.grams and not alive.all():
                matrix, shift = prober.grams[view.node.name].without(alive)
                rows = torch.as_tensor(cut.alive[view.site.outputs.span], device=matrix.device)
                view.write(matrix[rows], shift[rows])
        return stepper[cut.network.graph.output_node().name]

    def price(self, counts: list[Count]) -> list[Count]:
        size = cache(self._size)
        return [
            replace(count, sizes={axis: size(axis) for axis in count.axes if size(axis).per_unit}) for count in counts
        ]

    def apply(self, candidate: Candidate, chosen: Chosen, calibration: Calibration | None) -> Candidate:
        cut = narrowed(self.analysis, candidate, self._kept(chosen))
        if calibration and (cut.indices or cut.dropped):
            repair(cut, calibration)
        return cut.with_recipe(sparsity="structured")

    def group_widths(self, chosen: Chosen) -> dict[str, int]:
        """From the widths of dimensions to those of the analysis's groups."""
        return {name: int(width) for name, width in chosen.items()}

    def dimension_of(self, group: Group) -> tuple[str, int]:
        """The name and the dense width of the dimension that sets this group."""
        return group.name, group.width

    @cached_property
    def _dead_units(self) -> DeadUnits:
        return find_dead_units(self.analysis)

    def _kept(self, chosen: Chosen) -> Kept:
        """Before any ranking, as for the size of the smallest file, it does not matter which units stay."""
        ranks, widths = self.subject.state, self.group_widths(chosen)
        return {name: np.sort(ranks[name][-n:]) if name in ranks else np.arange(n) for name, n in widths.items()}

    def _size(self, axis: Axis) -> Size:
        held, per_unit = Counter(self.analysis.locate(axis)[0].tolist()), Counter[str]()
        locked = held.pop(-1, 0)
        for position, count in held.items():
            name, width = self.dimension_of(self.analysis.groups[position])
            per_unit[choice_key(self.name, name)] += count // width
        return Size(locked=locked, per_unit=tuple(sorted(per_unit.items())))
