"""What can be cut in a network: its groups, branches and locks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pruning.graph.ledger import Axis, Ids, Layer, Ledger
from pruning.graph.network import Network
from pruning.structure.applied_weights import applied_weights
from pruning.structure.branches import Branch, find_branches
from pruning.structure.coupling import Coupling, couple
from pruning.structure.ultralytics_code import is_from_ultralytics, keep_chunks_equal
from pruning.structure.units import FREE, Units, find_units

Kept = Mapping[str, Sequence[int] | Ids]
"""The units that stay in each group, numbered from 0. A group that is not named stays whole."""


@dataclass(frozen=True)
class Group:
    """Units that lie on exactly the same axes, and so can stand in for each other."""

    name: str
    units: Ids
    layers: tuple[str, ...]
    """The layers whose outputs it holds."""
    mixed: bool
    """Something normalises or reduces across it."""

    @property
    def width(self) -> int:
        return len(self.units)


@dataclass(frozen=True)
class Lock:
    layer: str
    width: int
    reason: str


@dataclass(frozen=True)
class Analysis:
    network: Network
    coupling: Coupling
    units: Units
    groups: list[Group]
    branches: list[Branch]

    @property
    def ledger(self) -> Ledger:
        return self.coupling.ledger

    @cached_property
    def layers(self) -> list[Layer]:
        """One entry per set of weights, however often the model applies it."""
        first: dict[str, Layer] = {}
        for layer in self.ledger.layers:
            first.setdefault(layer.name, layer)
        return list(first.values())

    @cached_property
    def applied_weights(self) -> dict[str, Tensor]:
        return applied_weights(self.network)

    def locate(self, axis: Axis) -> tuple[Ids, Ids]:
        """For each index of an axis: its group's position (-1 if locked), and its unit's number in that group."""
        units = self.units.of_id[axis.span]
        return self._places[0][units], self._places[1][units]

    def groups_on(self, axis: Axis) -> list[Group]:
        return [self.groups[position] for position in np.unique(self.locate(axis)[0]) if position >= 0]

    def alive(self, kept: Kept) -> NDArray[np.bool_]:
        """Which ids remain."""
        units = np.ones(len(self.units.lock), dtype=bool)
        for group in self.groups:
            if group.name in kept:
                units[group.units] = False
                units[group.units[np.asarray(kept[group.name], dtype=np.int64)]] = True
        return units[self.units.of_id]

    def locks(self) -> list[Lock]:
        """The outputs of layers that cannot be cut, and why."""
        found = []
        for layer in self.layers:
            reasons = Counter(self.units.lock[self.units.of_id[layer.outputs.span]].tolist())
            found += [Lock(layer.name, n, self.units.reasons[why]) for why, n in reasons.items() if why != FREE]
        return found

    def without(self, reasons: Mapping[str, str]) -> Analysis:
        """The same analysis with the named groups locked."""
        lock, texts = self.units.lock.copy(), list(self.units.reasons)
        for group in self.groups:
            if group.name in reasons:
                lock[group.units] = len(texts)
                texts.append(reasons[group.name])
        groups = [group for group in self.groups if group.name not in reasons]
        return replace(self, groups=groups, units=replace(self.units, lock=lock, reasons=texts))

    def with_branches(self, branches: list[Branch]) -> Analysis:
        return replace(self, branches=branches)

    @cached_property
    def _places(self) -> tuple[Ids, Ids]:
        owner, number = np.full((2, len(self.units.lock)), -1)
        for position, group in enumerate(self.groups):
            owner[group.units], number[group.units] = position, np.arange(group.width)
        return owner, number


def analyse(network: Network) -> Analysis:
    coupling = couple(network)
    if is_from_ultralytics(network):
        keep_chunks_equal(network, coupling)
    ledger = coupling.ledger
    units = find_units(ledger)
    every = Analysis(network, coupling, units, _find_groups(ledger, units), find_branches(network.graph, coupling))
    read = _on_any(units, [consumer.axis for consumer in ledger.consumers])
    reasons = {}
    for group in every.groups:
        if group.width == 1:
            reasons[group.name] = "it is a single unit"
        elif not read[group.units[0]]:
            reasons[group.name] = "no layer reads it through weights, so nothing could make up for a cut"
    return every.without(reasons)


def _find_groups(ledger: Ledger, units: Units) -> list[Group]:
    """Groups in the order of the layers that first produce them, and named after those."""
    marks = _axis_marks(ledger, units)
    mixed = _on_any(units, ledger.mixed)
    members: dict[int, Ids] = {}
    layers: dict[int, dict[str, None]] = {}
    for layer in ledger.layers:
        free = units.of_id[layer.outputs.span]
        free = free[units.lock[free] == FREE]
        for mark in _in_order(marks[free]).tolist():
            if mark not in members:
                members[mark] = _in_order(free[marks[free] == mark])
            layers.setdefault(mark, {})[layer.name] = None
    groups, names = [], Counter[str]()
    for mark, found in members.items():
        name = next(iter(layers[mark]))
        names[name] += 1
        name += f"#{names[name]}" if names[name] > 1 else ""
        groups.append(Group(name, found, tuple(layers[mark]), bool(mixed[found[0]])))
    return groups


def _axis_marks(ledger: Ledger, units: Units) -> NDArray[np.uint64]:
    """A 64-bit hash per unit, equal for units that have the same kinds of strand in the same order on the same axes."""
    ids = np.flatnonzero(units.lock[units.of_id] == FREE)
    unit, strand = units.of_id[ids], units.strand_of_id[ids]
    axis = np.repeat(np.arange(len(ledger.axes)), [axis.size for axis in ledger.axes])[ids]
    numbers = np.random.default_rng(0).integers(2**64, size=(2, len(ledger.axes)), dtype=np.uint64)
    kinds, marks = np.zeros((2, len(units.lock)), dtype=np.uint64)
    np.add.at(kinds, strand, numbers[0, axis])

    key = axis * len(units.lock) + unit
    order = np.argsort(key, kind="stable")
    nth = np.empty(len(ids), dtype=np.uint64)
    nth[order] = np.arange(len(ids)) - np.searchsorted(key[order], key[order])
    np.add.at(marks, unit, (kinds[strand] ^ numbers[1, axis]) * (2 * nth + 1))
    return marks


def _on_any(units: Units, axes: list[Axis]) -> NDArray[np.bool_]:
    found = np.zeros(len(units.lock), dtype=bool)
    for axis in axes:
        found[units.of_id[axis.span]] = True
    return found


def _in_order(values: NDArray) -> NDArray:
    """Without repeats, by first appearance."""
    return values[np.sort(np.unique(values, return_index=True)[1])]
