"""What a rule sees of one operator call, and the words in which it states its facts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from torch import fx

from pruning.graph.arguments import argument, has_argument, operator_name
from pruning.graph.edit import Edit
from pruning.graph.ledger import Axes, Axis, Consumer, Layer, Ledger, Product, Work


class UnsupportedError(Exception):
    """A rule met a form of its operator that it cannot couple. The message is the reason for the lock."""


@dataclass
class Op:
    """Any axis that a rule does not mention is locked afterwards, so silence is never a guess."""

    node: fx.Node
    outputs: list[Axes]
    ledger: Ledger
    axes: dict[str, Axes]
    weights: dict[str, str]
    """For each node that does not depend on the model's inputs, the stored tensor that it comes from."""
    mentioned: set[Axis] = field(default_factory=set)

    @property
    def name(self) -> str:
        return operator_name(self.node)

    @property
    def output(self) -> Axes:
        return self.outputs[0]

    @property
    def first(self) -> Axes:
        """The first argument, which schemas call `self` or `input`."""
        return self.of(self.node.args[0])

    @property
    def inputs(self) -> list[Axes]:
        return [self.axes[node.name] for node in self.node.all_input_nodes if node.name in self.axes]

    def __getitem__(self, name: str) -> Axes:
        return self.of(self.value(name))

    def of(self, node: Any) -> Axes:
        return self.axes[node.name]

    def has(self, name: str) -> bool:
        return has_argument(self.node, name)

    def value(self, name: str) -> Any:
        return argument(self.node, name)

    def optional(self, name: str, dim: int) -> Axis | None:
        node = self.value(name)
        return self.of(node)[dim] if isinstance(node, fx.Node) and self.axes.get(node.name) else None

    def dims(self, name: str = "dim") -> list[int]:
        """An argument that names axes of the first tensor; none means all."""
        given, rank = self.value(name), len(self.first)
        if given is None or given in ([], ()) or rank == 0:
            return list(range(rank))
        return sorted(dim % rank for dim in ([given] if isinstance(given, int) else given))

    def is_weight(self, node: Any) -> bool:
        return isinstance(node, fx.Node) and node.name in self.weights

    def new_axis(self, size: int) -> Axis:
        return self.ledger.new_axis(size)

    def fixed(self, size: int) -> Axis:
        """A factor that the operator's meaning depends on, such as the four gates of an LSTM."""
        axis = self.new_axis(size)
        self.lock(axis, why="has a fixed layout")
        return axis

    def tie(self, *axes: Axis | None) -> None:
        """These axes hold the same units in the same order."""
        given = [axis for axis in axes if axis is not None]
        if len({axis.size for axis in given}) > 1:
            self.lock(*given, why="joins axes of unlike sizes")
            return
        self.mentioned.update(given)
        self.ledger.ties.extend(pairwise(given))

    def tie_each(self, *shapes: Sequence[Axis]) -> None:
        for axes in zip(*shapes, strict=True):
            self.tie(*axes)

    def tie_except(self, dims: Iterable[int], *shapes: Sequence[Axis]) -> None:
        skipped = set(dims)
        self.tie_each(*([axis for dim, axis in enumerate(shape) if dim not in skipped] for shape in shapes))

    def broadcast(self, shape: Sequence[Axis], to: Sequence[Axis]) -> None:
        for axis, target in zip(reversed(shape), reversed(to), strict=False):
            if not axis.is_one:
                self.tie(axis, target)

    def join(self, whole: Axis, parts: Sequence[Axis]) -> None:
        """`whole` is the parts end to end."""
        if any(axis.dynamic for axis in (whole, *parts)):
            self.lock(whole, *parts, why="works along an axis of dynamic size")
            return
        begin = 0
        for part in parts:
            self.tie(whole.part(begin, begin + part.size), part)
            begin += part.size
        self.free(whole)

    def product(self, whole: Axis, *factors: Axis) -> None:
        """`whole` is the factors merged, outermost first."""
        real = tuple(factor for factor in factors if factor.size > 1)
        if len(real) == 1:
            self.tie(whole, *real)
        elif real:
            self.free(whole, *real)
            self.ledger.products.append(Product(whole, real, self.name))

    def lock(self, *axes: Axis, why: str) -> None:
        self.mentioned.update(axes)
        self.ledger.locks.extend((axis, f"{self.name} {why}") for axis in axes)

    def free(self, *axes: Axis) -> None:
        """The operator does not care which of these indices exist."""
        self.mentioned.update(axes)

    def mixes(self, *axes: Axis) -> None:
        """Order does not matter along these axes, but each unit affects the result without a weight of its own."""
        self.free(*axes)
        self.ledger.mixed.extend(axes)

    def heads(self, *axes: Axis) -> None:
        self.ledger.heads.extend(axes)

    def macs(self, work: Work, *axes: Axis) -> None:
        """The operator does the product of these sizes in multiply-accumulates."""
        self.ledger.macs.append((self.node.name, work, list(axes)))

    def produces(self, weight: fx.Node, outputs: Axis, operator: str | None = None) -> None:
        if tensor := self.weights.get(weight.name):
            name = re.sub(r"\.(weight|parametrizations\.weight\.\w+|weight_[gv]|weight_orig)$", "", tensor)
            self.ledger.layers.append(Layer(name, self.node.name, operator or self.name, tensor, outputs))

    def consumes(
        self,
        axis: Axis,
        weight: fx.Node,
        weight_dim: int,
        layout: Literal["conv", "linear"] | None = None,
        input: fx.Node | None = None,
        bias: fx.Node | None = None,
    ) -> None:
        if not self.is_weight(weight):
            self.mixes(axis)
            return
        names = (node.name if node is not None else None for node in (input, bias))
        self.ledger.consumers.append(Consumer(self.node.name, axis, weight.name, weight_dim, layout, *names))

    def rewrite(self, axes: Sequence[Axis], change: Callable[[Edit], None]) -> None:
        """Run `change` when a cut touches any of `axes`."""
        self.ledger.rewrites[self.node.name].append((list(axes), change))

    def sized_by(self, name: str, axes: Sequence[Axis]) -> None:
        """The list argument `name` spells out the sizes of `axes`."""
        self.free(*axes)
        given = [axis for axis, size in zip(axes, self.value(name), strict=True) if size != -1]
        self.rewrite(given, lambda edit: edit.set_sizes(name, axes))
