"""Zeroing single weights (Han and others 2015). Shapes stay, so dense kernels get no faster; the file zips better."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from pruning.costs import Size
from pruning.graph.ledger import Axis
from pruning.modifiers.base import Chosen, Subject
from pruning.modifiers.widths import Curve, Dimension, WidthModifier
from pruning.plan import choice_key
from pruning.probing import Prober
from pruning.ranking.grams import Gram
from pruning.repair.batch_norm import recalibrate
from pruning.repair.calibration import Calibration
from pruning.repair.refit import largest, refit
from pruning.repair.sites import find_sites
from pruning.structure.controls import least_width, ratio_caps
from pruning.structure.counting import Count
from pruning.structure.shrink import Candidate, narrowed, unchanged

_LEAST_DENSITY = 0.01


class Zero(WidthModifier):
    name = "zero"
    probed_share = 0.2
    # Repair works through the weights that remain, so it recovers less of the error the fewer they are.
    steepness = 2

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        analysis = subject.analysis
        caps, tensors = ratio_caps(analysis, subject.options), analysis.network.tensors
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
        self._sizes = {layer: tensors[name].numel() for layer, name in self._tensors.items()}
        self.dimensions = [
            Dimension(layer, size, max(least_width(size, [layer], caps), round(size * _LEAST_DENSITY)), (layer,))
            for layer, size in self._sizes.items()
        ]

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return subject.options.sparsity == "unstructured"

    @torch.no_grad()
    def rank(self, dimension: Dimension, grams: Mapping[str, Gram]) -> Curve:
        """By each weight's size times that of its input (Sun and others 2023, "Wanda")."""
        weights = self.analysis.network.tensors[self._tensors[dimension.name]].detach().float()
        gram = grams.get(self._sites.get(self._tensors[dimension.name], ""))
        if gram is not None and gram.matrix.numel() == weights.numel():
            saliency = (gram.matrix * gram.importance[:, None]).square() * gram.variance
        else:
            saliency = weights.square() / weights.square().sum().clamp_min(1e-20)
        errors = np.concatenate([[0], saliency.flatten().sort().values.double().cumsum(0).cpu().numpy() + 1e-12])
        return lambda widths: errors[dimension.width - widths]

    @torch.no_grad()
    def probed_outputs(self, dimension: Dimension, width: int, prober: Prober) -> list[list[Tensor]]:
        return prober.outputs_of(self.apply(unchanged(self.analysis), {dimension.name: width}, None).network)

    def price(self, counts: list[Count]) -> list[Count]:
        every = Axis(0, self.analysis.network.count_parameters())
        per_unit = tuple((choice_key(self.name, layer), 1) for layer in self._sizes)
        size = Size(locked=every.size - sum(self._sizes.values()), per_unit=per_unit)
        return [*(count for count in counts if count.kind != "params"), Count("params", (), 1, [every], {every: size})]

    def apply(self, candidate: Candidate, chosen: Chosen, calibration: Calibration | None) -> Candidate:
        cut = narrowed(self.analysis, candidate, {})
        widths = {layer: int(width) for layer, width in chosen.items() if width < self._sizes[layer]}
        kept = {self._tensors[layer]: width for layer, width in widths.items()}
        if calibration and kept:
            # A refit chooses the zeros itself, while it still has the weights that they replace.
            by_magnitude = self.subject.options.criterion not in (None, "reconstruction")
            _keep_largest(cut, {name: n for name, n in kept.items() if by_magnitude or name not in self._sites})
            refit(cut, calibration, {self._tensors[layer]: n / self._sizes[layer] for layer, n in widths.items()})
        _keep_largest(cut, kept)
        if calibration and kept:
            recalibrate(cut.network, calibration.batches, skip={site.norm for site in calibration.sites.values()})
        return replace(cut, masked=tuple(kept)).with_recipe(sparsity="unstructured")

    @staticmethod
    def step(dimension: Dimension, alignment: int) -> int:
        return 1


@torch.no_grad()
def _keep_largest(cut: Candidate, counts: Mapping[str, int]) -> None:
    tensors = cut.network.tensors
    for name, count in counts.items():
        if tensors[name].count_nonzero() > count:
            tensors[name].masked_fill_(~largest(tensors[name], count), 0)
