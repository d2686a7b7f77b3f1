"""The widths that a config states for several layers at once, found by building the model with a field lowered."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from dataclasses import fields as dataclass_fields
from itertools import combinations

import numpy as np

from pruning.graph.ledger import Axes
from pruning.origin.blueprint import Blueprint, Field, shapes_of
from pruning.structure.analysis import Analysis, Group

_FEW = 64
"""Up to this many units, as of heads, each width is built to see whether it is allowed. Beyond, an odd one is."""


@dataclass(frozen=True)
class Tie:
    """Fields of the config and groups of the graph that all shrink in one proportion."""

    fields: dict[Field, int]
    groups: dict[str, int]
    """Both with their dense sizes."""
    allowed: tuple[int, ...] = ()
    """The widths that the architecture accepts, ascending. Empty if it accepts any."""

    @property
    def name(self) -> str:
        return "+".join(".".join(map(str, field)) for field in self.fields)

    @property
    def width(self) -> int:
        return math.gcd(*self.fields.values(), *self.groups.values())

    def values(self, width: int) -> dict[Field, int]:
        return {field: size // self.width * width for field, size in self.fields.items()}

    def group_widths(self, width: int) -> dict[str, int]:
        return {name: size // self.width * width for name, size in self.groups.items()}


def possible_ties(blueprint: Blueprint, analysis: Analysis) -> Iterator[Tie]:
    """Those that give the shapes of a cut, the likeliest first. Fewer heads and smaller heads can both do that."""
    search = _Search(blueprint, analysis)
    reach = {entry: groups for entry in search.sizes() if (groups := search.groups_set_by(*entry))}
    # Heads with keys of their own have two counts.
    pairs = [pair for pair in combinations(reach, 2) if pair[0][0] != pair[1][0] and reach[pair[0]] == reach[pair[1]]]
    ties = [Tie(dict(entries), reach[entries[0]]) for entries in (*((entry,) for entry in reach), *pairs)]
    for tie in sorted(ties, key=lambda tie: not set(tie.fields.values()) & set(tie.groups.values())):
        if tie.width > _FEW and search.gives_the_cut(tie, tie.width - 1):
            yield tie
        elif tie.width <= _FEW and (allowed := [n for n in range(1, tie.width) if search.gives_the_cut(tie, n)]):
            yield replace(tie, allowed=(*allowed, tie.width)) if len(allowed) < tie.width - 1 else tie


class _Search:
    def __init__(self, blueprint: Blueprint, analysis: Analysis) -> None:
        self._blueprint, self._analysis, self._dense = blueprint, analysis, shapes_of(blueprint.build())
        tensors = analysis.network.tensors
        read = {id(tensors[name]): axes for name, axes in analysis.coupling.tensors.items()}
        self._axes: dict[str, Axes] = {name: read[id(tensor)] for name, tensor in tensors.items() if id(tensor) in read}

    def sizes(self) -> Iterator[tuple[Field, int]]:
        """The fields that may set a group's width, with their dense values."""
        widths = sorted({group.width for group in self._analysis.groups})
        for field, value in self._blueprint.fields().items():
            if type(value) is int and value > 1 and any(value % n == 0 or n % value == 0 for n in widths):
                yield field, value
        # Such a field, left empty, stands for a multiple of another.
        for entry in dataclass_fields(self._blueprint.kind.config_class):
            if entry.type == int | None and self._blueprint.fields().get((entry.name,), 0) is None:
                yield from (((entry.name,), width) for width in widths)

    def groups_set_by(self, field: Field, value: int) -> dict[str, int]:
        """Empty if it also sets an axis that cannot be cut, or one under a norm, on which all other sizes depend."""
        smaller = range(value - 1, 0, -1) if value <= _FEW else [value // 2]
        shapes = next(filter(None, (self._shapes({field: size}) for size in smaller)), {})
        if shapes.keys() != self._dense.keys():
            return {}
        found: list[Group] = []
        for name, dense in self._dense.items():
            for dim in (dim for dim, size in enumerate(dense) if shapes[name][dim : dim + 1] != (size,)):
                groups = self._analysis.groups_on(self._axes[name][dim]) if name in self._axes else []
                if not groups or any(group.mixed for group in groups):
                    return {}
                found += groups
        return {group.name: group.width for group in found}

    def gives_the_cut(self, tie: Tie, width: int) -> bool:
        alive = self._analysis.alive({name: np.arange(n) for name, n in tie.group_widths(width).items()})
        cut = {name: tuple(int(alive[axis.span].sum()) for axis in axes) for name, axes in self._axes.items()}
        return self._shapes(tie.values(width)) == {name: cut.get(name, dense) for name, dense in self._dense.items()}

    def _shapes(self, values: dict[Field, int]) -> dict[str, tuple[int, ...]] | None:
        model = self._blueprint.try_build(self._blueprint.changes(values))
        return None if model is None else shapes_of(model)
