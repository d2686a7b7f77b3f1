"""What narrowing and zeroing share: each layer keeps so many of its best units or weights."""

import math
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pruning.modifiers.base import Modifier, Probe, Subject
from pruning.modifiers.drop import Drop
from pruning.plan import Choice, Plan, choice_key
from pruning.probing import Prober
from pruning.ranking.grams import Gram
from pruning.resources import yield_resources

Curve = Callable[[NDArray], NDArray]
"""The error at each width, on a scale of the dimension's own."""
_PROBED_ERROR, _NO_ERROR = 0.25, 1e-7
_OPTIONS, _ROUND = 24, 16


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


class WidthModifier(Modifier):
    """Every job has exactly one. It gives the candidate tensors of its own, and repairs what came before too."""

    order = 20
    dimensions: list[Dimension]
    probed_share = 0.5
    """What a probe keeps of a dimension's width, at the least."""
    steepness = 0
    """Harm after repair is a probe's harm over the share kept to this power."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.alignment = subject.options.alignment
        """Widths are multiples of it. Unless the user gave it, timings may set it."""
        self._curves: dict[str, Curve] = {}
        self._scales: dict[str, float] = {}
        """Divergence from the dense model for each unit of a curve's error."""

    @abstractmethod
    def rank(self, dimension: Dimension, grams: Mapping[str, Gram]) -> Curve:
        """Decide what goes first."""

    @abstractmethod
    def probed_outputs(self, dimension: Dimension, width: int, prober: Prober) -> list[list[Tensor]]:
        """For each of the prober's batches, with only this dimension cut, and only the quickest repair."""

    def probes(self, prober: Prober) -> list[Probe]:
        """A curve says how a dimension's error grows; one probe says what that error does to the model's outputs."""
        for dimension in self.dimensions:
            yield_resources()
            self._curves[dimension.name] = self.rank(dimension, prober.grams)
        return [partial(self._probe, dimension, prober) for dimension in self.dimensions]

    def choices(self) -> list[Choice]:
        found, layers = [], {group.name: group.layers for group in self.analysis.groups}
        for dimension in self.dimensions:
            widths = self.options(dimension)
            harm = np.array(self.harm(dimension, widths)) * (dimension.width / np.array(widths)) ** self.steepness
            # A tie spans many blocks, but is a residual stream only if its own groups are.
            parts = [layers[name] for name in dimension.groups] or [dimension.layers]
            found.append(
                Choice(
                    modifier=self.name,
                    name=dimension.name,
                    options=list(widths),
                    harm=harm.tolist(),
                    is_width=True,
                    is_shared=all(len(part) > 1 and not self._branches_around(part) for part in parts),
                    within=self._branches_around(dimension.layers),
                )
            )
        return found

    def harm(self, dimension: Dimension, widths: Sequence[int]) -> list[float]:
        """One that was not probed is taken to be like the others."""
        if dimension.name not in self._curves:
            return [0.0] * len(widths)
        scale = self._scales.get(dimension.name) or float(np.median([*self._scales.values()] or [1]))
        return (scale * self._curves[dimension.name](np.array(widths))).tolist()

    def options(self, dimension: Dimension) -> list[int]:
        """A few dozen widths. A group too narrow for a vector unit's alignment may still be halved."""
        step, is_binding = self.step(dimension, self.alignment or 1), self.subject.options.alignment is not None
        if dimension.allowed:
            return [n for n in dimension.allowed if not is_binding or n % step == 0 or n == dimension.width]
        if not is_binding and dimension.width <= step <= _ROUND:
            step = max(1, step // 2)
        # Wide groups move in round numbers, which every kernel likes.
        coarse = step * 2 ** max(0, math.floor(math.log2(max(dimension.width / step, 1) / _OPTIONS)))
        if dimension.groups:
            # One step of a tie narrows every block, so a coarse one would go far past the goal.
            coarse = next((fine for fine in (coarse // 4, coarse // 2) if fine >= _ROUND and fine % step == 0), coarse)
        least = min(math.ceil(dimension.least / step) * step, dimension.width)
        narrow = [width for width in (coarse // 4, coarse // 2, 3 * coarse // 2) if width % step == 0]
        between = {n for n in (*narrow, *range(coarse, dimension.width, coarse)) if least < n < dimension.width}
        return sorted({least, dimension.width} | between)

    def uniform(self, ratio: float, alignment: int = 1) -> Plan:
        widths = {}
        for dimension in self.dimensions:
            step = self.step(dimension, self.subject.options.alignment or alignment)
            least = -(-dimension.least // step) * step
            width = min(dimension.width, max(least, round(dimension.width * (1 - ratio) / step) * step))
            widths[dimension.name] = next((allowed for allowed in dimension.allowed if allowed >= width), width)
        return Plan().with_choices(self.name, widths)

    @staticmethod
    def step(dimension: Dimension, alignment: int) -> int:
        """The fewest units whose outputs are a multiple of the alignment."""
        return alignment // math.gcd(alignment, dimension.outputs_per_unit)

    def _probe(self, dimension: Dimension, prober: Prober) -> None:
        """Probe a deep cut. One that wrecks the model, or takes only dead units, would tell nothing."""
        curve = self._curves[dimension.name]
        live = bisect_left(range(dimension.width), True, key=lambda n: float(curve(np.array(n))) < _NO_ERROR)
        deepest = math.ceil(live * self.probed_share)
        widths = np.unique(np.linspace(min(deepest, live - 1), live - 1, 32).astype(int).clip(1))
        width = int(widths[min(int(np.searchsorted(-curve(widths), -_PROBED_ERROR)), len(widths) - 1)])
        divergence = prober.divergence(self.probed_outputs(dimension, width, prober))
        self._scales[dimension.name] = divergence / max(float(curve(np.array(width))), 1e-12)

    def _branches_around(self, layers: Sequence[str]) -> list[str]:
        branches = self.analysis.branches
        return [choice_key(Drop.name, branch.name) for branch in branches if set(layers) <= set(branch.layers)]
