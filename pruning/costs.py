"""Work and size as exact functions of a plan. Importing this does not import torch."""

from collections.abc import Callable
from functools import cached_property
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

Kind = Literal["conv", "depthwise", "matmul", "params", "elements", "calls"]
KINDS: tuple[Kind, ...] = get_args(Kind)
MAC_KINDS: tuple[Kind, ...] = ("conv", "depthwise", "matmul")
Floats = NDArray[np.float64]


class Size(BaseModel, frozen=True):
    """The size of an axis: what is locked, plus so many indices per unit of some groups."""

    locked: int
    per_unit: tuple[tuple[int, int], ...]


class Term(BaseModel):
    """A constant times the product of some sizes, unless one of its branches is dropped."""

    kind: Kind
    constant: float
    sizes: tuple[int, ...]
    branches: tuple[int, ...] = ()


class Costs(BaseModel):
    """MACs by kind, parameters, activation elements and operator calls, per sample."""

    widths: list[int]
    branch_count: int
    sizes: list[Size]
    terms: list[Term]

    def by_kind(self, widths: NDArray, dropped: NDArray, block: int = 1) -> dict[Kind, Floats]:
        """Leading axes of `widths` and `dropped` are a batch of plans. `block` pads sizes, as blocked kernels do."""
        locked, per_unit, factors, branches, weights = self._arrays
        sizes = np.ceil((locked + widths @ per_unit) / block) * block
        sizes = np.concatenate([sizes, np.ones((*sizes.shape[:-1], 1))], axis=-1)
        totals = (sizes[..., factors].prod(axis=-1) * (dropped @ branches == 0)) @ weights
        return {kind: totals[..., position] for position, kind in enumerate(KINDS)}

    def macs(self, widths: NDArray, dropped: NDArray) -> Floats:
        totals = self.by_kind(widths, dropped)
        return np.sum([totals[kind] for kind in MAC_KINDS], axis=0)

    def params(self, widths: NDArray, dropped: NDArray) -> Floats:
        return self.by_kind(widths, dropped)["params"]

    def share(self, name: str) -> Callable[[NDArray, NDArray], Floats]:
        """`macs` or `params`, as a share of the dense model's."""
        count = self.params if name == "params" else self.macs
        dense = max(float(count(*self.dense)), 1)
        return lambda widths, dropped: count(widths, dropped) / dense

    @property
    def dense(self) -> tuple[NDArray, NDArray]:
        return np.array(self.widths, dtype=np.int64), np.zeros(self.branch_count, dtype=bool)

    @cached_property
    def _arrays(self) -> tuple[NDArray, ...]:
        per_unit = np.zeros((len(self.widths), len(self.sizes)))
        for column, size in enumerate(self.sizes):
            for group, count in size.per_unit:
                per_unit[group, column] = count
        degree = max((len(term.sizes) for term in self.terms), default=0)
        factors = np.full((len(self.terms), degree), len(self.sizes))
        branches, weights = np.zeros((self.branch_count, len(self.terms))), np.zeros((len(self.terms), len(KINDS)))
        for row, term in enumerate(self.terms):
            factors[row, : len(term.sizes)] = term.sizes
            branches[list(term.branches), row] = 1
            weights[row, KINDS.index(term.kind)] = term.constant
        return np.array([size.locked for size in self.sizes]), per_unit, factors, branches, weights
