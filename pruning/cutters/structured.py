"""Removing whole units and branches."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pruning.cutters.base import Curve, Cutter, Dimension
from pruning.graph.analysis import Analysis
from pruning.graph.controls import least_width, ratio_caps
from pruning.graph.counting import count_costs
from pruning.graph.proof import prove
from pruning.graph.shrink import Cut, shrink
from pruning.graph.stepping import Stepper
from pruning.options import CutOptions
from pruning.plan import Plan
from pruning.ranking.criteria import CRITERIA
from pruning.ranking.dead_units import DeadUnits, find_dead_units
from pruning.ranking.grams import Gram
from pruning.repair.batch_norm import recalibrate
from pruning.repair.calibration import Calibration, visit
from pruning.repair.refit import refit

_EMPTY_PROOF = "The proofs showed nothing: on this input the model's layers ignore the order of their units."


class StructuredCutter(Cutter):
    def __init__(self, analysis: Analysis, options: CutOptions) -> None:
        super().__init__(analysis, options)
        caps, outputs = ratio_caps(analysis, options), {layer.name: layer.outputs for layer in analysis.layers}
        self._groups = {group.name: group for group in analysis.groups}
        self.costs = count_costs(analysis)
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

    def proven(self, inputs: Sequence[Tensor], seed: int = 0) -> Self:
        proof = prove(self.analysis, inputs, seed)
        cutter = self.narrowed(proof.analysis)
        cutter.unproven = proof.failed
        cutter.warnings = [f"{name} stays whole, because {reason}." for name, reason in proof.failed.items()]
        if not proof.could_fail:
            cutter.warnings.append(_EMPTY_PROOF)
        return cutter

    def narrowed(self, analysis: Analysis) -> Self:
        return type(self)(analysis, self.options)

    @torch.no_grad()
    def rank(self, dimension: Dimension, grams: Mapping[str, Gram]) -> Curve:
        group, criterion = self._groups[dimension.name], CRITERIA[self.options.criterion or "reconstruction"]
        ranking = self._dead_units.first_in(group, criterion(self.analysis, group, grams))
        self.state[dimension.name] = ranking.order
        return lambda widths: ranking.errors[dimension.width - widths]

    @cached_property
    def _dead_units(self) -> DeadUnits:
        return find_dead_units(self.analysis)

    def cut(self, plan: Plan) -> Cut:
        kept = {name: np.sort(self.state[name][-width:]) for name, width in self.group_widths(plan.widths).items()}
        return shrink(self.analysis, kept, plan.dropped)

    def repair(self, cut: Cut, plan: Plan, calibration: Calibration) -> None:
        refit(cut, calibration)
        # A refit leaves the best statistics in place. Only where there was none is recalibrating a gain.
        consumers = self.analysis.ledger.consumers
        if any(entry.node not in calibration.sites and not cut.alive[entry.axis.span].all() for entry in consumers):
            recalibrate(cut.network, calibration.batches, skip={site.norm for site in calibration.sites.values()})

    @torch.no_grad()
    def probe(
        self,
        dimension: Dimension,
        width: int,
        calibration: Calibration,
        grams: Mapping[str, Gram],
        inputs: Sequence[Sequence[Tensor]],
    ) -> list[list[Tensor]]:
        cut = self.cut(Plan(widths={dimension.name: width}))
        stepper = Stepper(cut.network, inputs)
        for view in visit(cut.network, calibration.sites, stepper, to_end=True):
            alive = cut.alive[view.site.consumer.axis.span]
            if view.node.name in grams and not alive.all():
                matrix, shift = grams[view.node.name].without(alive)
                rows = torch.as_tensor(cut.alive[view.site.outputs.span], device=matrix.device)
                view.write(matrix[rows], shift[rows])
        return stepper[cut.network.graph.output_node().name]
