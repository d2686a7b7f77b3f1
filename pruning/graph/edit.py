"""Changing one node's size arguments after a cut."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import fx

from pruning.graph.arguments import argument, operator_name, set_argument, written_name
from pruning.graph.ledger import Axes, Axis


@dataclass(frozen=True)
class Rewrite:
    """A size that the model's code may hold as a literal, and that the cut changed."""

    module: str | None
    source: str | None
    operator: str
    argument: str
    before: str
    after: str


@dataclass
class Edit:
    node: fx.Node
    width: Callable[[Axis], int]
    """How many indices of an axis remain."""
    axes: Mapping[str, Axes]
    log: list[Rewrite]

    def value(self, name: str) -> Any:
        return argument(self.node, name)

    def set(self, name: str, value: Any) -> None:
        before = argument(self.node, name)
        set_argument(self.node, name, value)
        self._note(name, before, argument(self.node, name))

    def set_sizes(self, name: str, axes: Sequence[Axis]) -> None:
        """Update a list argument that gives the size of each of `axes`."""
        self.set(name, [self._resize(size, axis) for size, axis in zip(argument(self.node, name), axes, strict=True)])

    def call(self, target: Callable[..., Any], *arguments: Any) -> None:
        """Call another operator on the same tensor."""
        self._note("sizes", self.node.args[1:], arguments)
        self.node.target, self.node.args, self.node.kwargs = target, (self.node.args[0], *arguments), {}

    def _note(self, name: str, before: Any, after: Any) -> None:
        if before != after:
            meta, operator = self.node.meta, written_name(self.node)
            name = "size" if operator.endswith("view") else name
            self.log.append(Rewrite(meta.get("module"), meta.get("source"), operator, name, str(before), str(after)))

    def _resize(self, size: int | fx.Node, axis: Axis) -> int | fx.Node:
        if size == -1 or axis.size == 0:
            return size
        if isinstance(size, int):
            return self.width(axis) if size == axis.size else size
        scale = Fraction(self.width(axis), axis.size) / self._shrinkage(size)
        if scale == 1:
            return size
        graph = self.node.graph
        with graph.inserting_before(self.node):
            scaled = graph.call_function(operator.mul, (size, scale.numerator))
            return graph.call_function(operator.floordiv, (scaled, scale.denominator))

    def _shrinkage(self, size: Any) -> Fraction:
        """How much a computed size shrinks by itself, because it is read off a tensor that was cut."""
        if not isinstance(size, fx.Node):
            return Fraction(1)
        if operator_name(size) == "sym_size":
            axis = self.axes[size.all_input_nodes[0].name][argument(size, "dim")]
            return Fraction(self.width(axis), axis.size)
        if size.target is operator.mul:
            return Fraction(math.prod(map(self._shrinkage, size.args)))
        if size.target is operator.floordiv:
            return self._shrinkage(size.args[0]) / self._shrinkage(size.args[1])
        return Fraction(1)
