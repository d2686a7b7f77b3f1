"""Zeroing single weights. Shapes stay, so dense kernels get no faster; the file compresses better."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pruning.costs import Costs, Size, Term
from pruning.cutters.base import Curve, Cutter, Dimension
from pruning.graph.analysis import Analysis
from pruning.graph.controls import least_width, ratio_caps
from pruning.graph.counting import node_macs
from pruning.graph.network import Network
from pruning.graph.shrink import Cut, shrink
from pruning.options import CutOptions
from pruning.plan import Plan
from pruning.ranking.grams import Gram
from pruning.repair.batch_norm import recalibrate
from pruning.repair.calibration import Calibration
from pruning.repair.refit import largest, refit
from pruning.repair.sites import find_sites

_NO_FASTER = "Unstructured zeros make the file compress better. Dense kernels do not get faster."
_LEAST_DENSITY = 0.01


class UnstructuredCutter(Cutter):
    probed_share = 0.2
    # Repair works through the weights that remain, so it recovers less of the error the fewer they are.
    steepness = 2

    def __init__(self, analysis: Analysis, options: CutOptions) -> None:
        super().__init__(analysis.with_branches([]), options)
        self.warnings = [_NO_FASTER]
        caps, tensors = ratio_caps(analysis, options), analysis.network.tensors
        names = {analysis.coupling.weights[entry.weight]: None for entry in analysis.ledger.consumers}
        names = {**dict.fromkeys(layer.weight for layer in analysis.layers), **names}
        layers = {layer.weight: layer.name for layer in analysis.layers}
        self._tensors = {
            layer: name
            for name in names
            if caps.get(layer := layers.get(name, name)) != 0
            and isinstance(tensors[name], nn.Parameter)
            and tensors[name].ndim > 1
        }
        self._sites = {site.tensor: node for node, site in find_sites(analysis).items()}
        sizes = {layer: tensors[name].numel() for layer, name in self._tensors.items()}
        self.dimensions = [
            Dimension(layer, size, max(least_width(size, [layer], caps), round(size * _LEAST_DENSITY)), (layer,))
            for layer, size in sizes.items()
        ]
        fixed = analysis.network.count_parameters() - sum(sizes.values())
        self.costs = Costs(
            widths=list(sizes.values()),
            branch_count=0,
            sizes=[Size(locked=fixed, per_unit=tuple((position, 1) for position in range(len(sizes))))],
            terms=[
                Term(kind="params", constant=1, sizes=(0,)),
                Term(kind="matmul", constant=node_macs(analysis).total(), sizes=()),
            ],
        )

    @torch.no_grad()
    def rank(self, dimension: Dimension, grams: Mapping[str, Gram]) -> Curve:
        weights = self.analysis.network.tensors[self._tensors[dimension.name]].detach().float()
        gram = grams.get(self._sites.get(self._tensors[dimension.name], ""))
        if gram is not None and gram.matrix.numel() == weights.numel():
            saliency = (gram.matrix * gram.importance[:, None]).square() * gram.variance
        else:
            saliency = weights.square() / weights.square().sum().clamp_min(1e-20)
        errors = np.concatenate([[0], saliency.flatten().sort().values.double().cumsum(0).cpu().numpy() + 1e-12])
        return lambda widths: errors[dimension.width - widths]

    def cut(self, plan: Plan) -> Cut:
        """Only a copy: repair chooses the zeros, while it still has the weights that they replace."""
        return shrink(self.analysis, {})

    def repair(self, cut: Cut, plan: Plan, calibration: Calibration) -> None:
        widths = plan.widths
        densities = {
            self._tensors[dimension.name]: widths[dimension.name] / dimension.width for dimension in self.dimensions
        }
        by_magnitude = self.options.criterion not in (None, "reconstruction")
        self._zero(
            cut, {name: n for name, n in widths.items() if by_magnitude or self._tensors[name] not in self._sites}
        )
        refit(cut, calibration, densities)
        self._zero(cut, widths)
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
        cut = self.cut(Plan())
        self._zero(cut, {dimension.name: width})
        return [cut.network(*batch) for batch in inputs]

    def finish_without_data(self, cut: Cut, plan: Plan) -> None:
        self._zero(cut, plan.widths)

    def count_zeros(self, network: Network) -> int:
        return sum(weight.numel() - int(weight.count_nonzero()) for weight in network.module.parameters())

    def masked(self, plan: Plan) -> list[str]:
        return [
            self._tensors[dimension.name]
            for dimension in self.dimensions
            if plan.widths[dimension.name] < dimension.width
        ]

    @torch.no_grad()
    def _zero(self, cut: Cut, widths: Mapping[str, int]) -> None:
        """Keep the largest weights of each layer."""
        tensors = cut.network.tensors
        for name, width in widths.items():
            weights = tensors[self._tensors[name]]
            if weights.count_nonzero() > width:
                weights.masked_fill_(~largest(weights, width), 0)

    @staticmethod
    def step(dimension: Dimension, alignment: int) -> int:
        return 1
