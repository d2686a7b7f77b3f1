"""Shrinking images inside a model, whose inputs stay as they were (Howard and others 2017, resolution multiplier)."""

import math
from collections import Counter
from dataclasses import replace
from functools import cached_property

import torch

from prunery._export import first_lines
from prunery.errors import InputError
from pruning.costs import Factor, Kind
from pruning.graph.network import Network
from pruning.graph.stepping import sized_for
from pruning.modifiers.base import UNPROBED_HARM, Chosen, Modifier, Probe, Subject
from pruning.out_of_memory import raise_if_out_of_memory
from pruning.plan import Choice, choice_key
from pruning.probing import Prober
from pruning.repair.calibration import Calibration
from pruning.skips import note_skip
from pruning.structure.analysis import analyse
from pruning.structure.counting import Count, dense_counts
from pruning.structure.shrink import Candidate

IMAGES = "images"
"""The name of the one choice."""
_RECIPE_VERSION = 2
_REMEDY = "Leave out rescale."
_MOST_SCALES = 5


class Rescale(Modifier):
    name, order = "rescale", 80

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._harm: dict[float, float] = {1: 0}

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return subject.options.rescale

    def probes(self, prober: Prober) -> list[Probe]:
        """One probe for all scales, on twice the usual rows, since so much hangs on this one choice."""

        def probe() -> None:
            harm_of = prober.with_more_rows(2).divergence_of
            self._harm |= {scale: harm_of(self._rescaled(self.analysis.network, scale)) for scale in self._scales[:-1]}

        return [probe]

    def choices(self) -> list[Choice]:
        harm = [self._harm.get(scale, UNPROBED_HARM) for scale in self._scales]
        return [Choice(modifier=self.name, name=IMAGES, options=list(self._scales), harm=harm, is_global=True)]

    def price(self, counts: list[Count]) -> list[Count]:
        key, totals = choice_key(self.name, IMAGES), [self._totals(scale) for scale in self._scales]

        def scaled(count: Count) -> Count:
            place = count.kind, count.nodes
            if not (dense := totals[-1].get(place)):
                return count
            factor = Factor(choice=key, options=self._scales, factors=tuple(own[place] / dense for own in totals))
            return count if set(factor.factors) == {1} else replace(count, factors=(*count.factors, factor))

        return list(map(scaled, counts))

    def apply(self, candidate: Candidate, chosen: Chosen, calibration: Calibration | None) -> Candidate:
        if (scale := chosen.get(IMAGES, 1)) == 1:
            return candidate
        position = self.subject.images[0]
        entry = {"scale": scale, "input": list(candidate.network.signature.inputs)[position], "position": position}
        smaller = replace(candidate, network=self._rescaled(candidate.network, scale))
        return smaller.with_recipe(_RECIPE_VERSION, rescale=entry)

    def _rescaled(self, network: Network, scale: float) -> Network:
        """It has the same tensors. The inner shapes that it records go stale."""
        graph = network.copy_graph()
        inputs = graph.find_nodes(op="placeholder")
        image = inputs[self.subject.images[0]]
        with graph.inserting_after(inputs[-1]):
            small = graph.call_function(torch.ops.aten.upsample_bilinear2d.vec, (image, None, False, [scale, scale]))
        small.meta["info"] = image.meta["info"]
        image.replace_all_uses_with(small, lambda user: user is not small)
        return Network.build(graph, network.tensors, network.signature, network.extras)

    def _totals(self, scale: float) -> Counter[tuple[Kind, tuple[str, ...]]]:
        analysis = self.analysis
        if scale != 1:
            network = self._rescaled(analysis.network, scale)
            analysis = analyse(sized_for(network, [tensor.to(network.device) for tensor in self.subject.sample]))
        totals = Counter[tuple[Kind, tuple[str, ...]]]()
        for count in dense_counts(analysis):
            totals[count.kind, count.nodes] += round(count.total)
        return totals

    @cached_property
    @torch.no_grad()
    def _scales(self) -> tuple[float, ...]:
        """From a half up to 1, at sizes that strides divide well. Refuses a model that can take none below 1."""
        network, images, sample = self.analysis.network, self.subject.images, self.subject.sample
        if len(images) != 1 or not sample[images[0]].is_floating_point():
            detail = "Rescaling needs a model with one float input of images, channels first, and no pixel mask."
            raise InputError("cannot_rescale", detail, _REMEDY)

        def output_shapes(network: Network) -> list[torch.Size]:
            return [output.shape for output in network(*(tensor.to(network.device, copy=True) for tensor in sample))]

        side = min(sample[images[0]].shape[-2:])
        step = 2 ** max(0, math.floor(math.log2(side / 8)))
        sides = list(range(math.ceil(side / 2 / step) * step, side, step))
        sides = sides if len(sides) <= _MOST_SCALES else [size for size in sides if size % (2 * step) == 0]
        shapes, found, cause = output_shapes(network), [], f"its images are only {side} pixels wide"
        for size in sides:
            # A binary fraction, so that every runtime rounds the size alike.
            scale = math.ceil(size / side * 1024) / 1024
            try:
                if output_shapes(self._rescaled(network, scale)) == shapes:
                    found.append(scale)
                else:
                    cause = "the size of its outputs depends on the size of its images"
            except RuntimeError as error:
                raise_if_out_of_memory(error)
                cause = f"it fails on images of {size} pixels ({first_lines(error)})"
        if not found:
            raise InputError("cannot_rescale", f"The model cannot be rescaled, because {cause}.", _REMEDY)
        if lost := len(sides) - len(found):
            note_skip(f"The search went without {lost} of {len(sides)} image sizes, because {cause}.")
        return (*found, 1)
