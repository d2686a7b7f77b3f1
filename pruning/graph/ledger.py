"""The facts that operator rules state about a graph, before anything is concluded from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from pruning.graph.network import Dynamic, TensorInfo

if TYPE_CHECKING:
    from pruning.graph.edit import Edit

Ids = NDArray[np.int64]
Work = Literal["conv", "depthwise", "matmul"]


@dataclass(frozen=True)
class Axis:
    """One axis of one tensor: a run of ids, one per index. A dynamic axis has ids for its constant factor only."""

    start: int
    size: int
    dynamic: Dynamic | None = None

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    @property
    def ids(self) -> Ids:
        return np.arange(self.start, self.start + self.size)

    @property
    def is_one(self) -> bool:
        return self.size == 1 and self.dynamic is None

    def part(self, begin: int, end: int) -> Axis:
        return Axis(self.start + begin, end - begin)


Axes = list[Axis]


@dataclass(frozen=True)
class Product:
    """`whole` is its factors merged, outermost first. It can be cut along one of them only."""

    whole: Axis
    factors: tuple[Axis, ...]
    operator: str


@dataclass(frozen=True)
class Layer:
    """An operator that makes new features from weights."""

    name: str
    node: str
    operator: str
    weight: str
    """The name of the tensor that its weights come from."""
    outputs: Axis


@dataclass(frozen=True)
class Consumer:
    """An operator that sums over `axis` with weights, so that units end there."""

    node: str
    axis: Axis
    weight: str
    """The node that yields the weights."""
    weight_dim: int
    layout: Literal["conv", "linear"] | None = None
    """Set where the operator is a plain least-squares problem in its weights."""
    input: str | None = None
    bias: str | None = None


@dataclass
class Ledger:
    size: int = 0
    axes: list[Axis] = field(default_factory=list)
    ties: list[tuple[Axis, Axis]] = field(default_factory=list)
    locks: list[tuple[Axis, str]] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)
    heads: list[Axis] = field(default_factory=list)
    """Factors to cut along where a product leaves the choice."""
    mixed: list[Axis] = field(default_factory=list)
    """Axes whose units affect each other without weights, as under a norm."""
    layers: list[Layer] = field(default_factory=list)
    consumers: list[Consumer] = field(default_factory=list)
    macs: list[tuple[str, Work, Axes]] = field(default_factory=list)
    rewrites: dict[str, list[tuple[Axes, Callable[[Edit], None]]]] = field(default_factory=lambda: defaultdict(list))
    """Per node: how to bring its size arguments up to date, and the axes that they depend on."""

    def new_axis(self, size: int | Dynamic) -> Axis:
        axis = Axis(self.size, size.factor, size) if isinstance(size, Dynamic) else Axis(self.size, size)
        self.size += axis.size
        self.axes.append(axis)
        return axis

    def new_axes(self, info: TensorInfo) -> Axes:
        return [self.new_axis(size) for size in info.shape]
