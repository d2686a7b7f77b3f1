"""Work and size as exact functions of a plan. Importing this does not import torch."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from pruning.plan import Choice, Plan, Value, choice_key

Kind = Literal["conv", "depthwise", "matmul", "attention", "params", "elements", "calls"]
KINDS: tuple[Kind, ...] = get_args(Kind)
MAC_KINDS: tuple[Kind, ...] = ("conv", "depthwise", "matmul", "attention")
Floats = NDArray[np.float64]


class Size(BaseModel, frozen=True):
    """The size of an axis: what is locked, plus so many indices for each unit of some choices, by their keys."""

    locked: int
    per_unit: tuple[tuple[str, int], ...]


class Factor(BaseModel, frozen=True):
    """What a choice multiplies a term by, at each of its options."""

    choice: str
    options: tuple[Value, ...]
    factors: tuple[float, ...]


class Term(BaseModel):
    """A constant times some of the sizes and some of the factors, by their positions."""

    kind: Kind
    constant: float
    sizes: tuple[int, ...]
    factors: tuple[int, ...] = ()


class Costs(BaseModel):
    """MACs by kind, parameters, activation elements and operator calls, per sample.

    They are functions of `values`, whose last axis has one for each choice, and whose others are a batch of plans.
    """

    dense: dict[str, Value]
    """By key, the value of each choice in the dense model."""
    sizes: list[Size]
    factors: list[Factor] = []
    terms: list[Term]

    def encode(self, plan: Plan) -> Floats:
        chosen = {choice_key(kind, name): value for kind, own in plan.choices.items() for name, value in own.items()}
        return np.array([chosen.get(key, value) for key, value in self.dense.items()], dtype=float)

    def by_kind(self, values: Floats, block: int = 1) -> dict[Kind, Floats]:
        """`block` pads sizes, as blocked kernels do."""
        (locked, per_unit), (columns, options, table) = self._size_arrays, self._factor_arrays
        sizes = np.ceil((locked + values @ per_unit) / block) * block
        factors = table[np.arange(len(table)), (options < values[..., columns, None]).sum(axis=-1)]
        multipliers = np.concatenate([sizes, factors, np.ones((*values.shape[:-1], 1))], axis=-1)
        positions, weights = self._term_arrays
        totals = multipliers[..., positions].prod(axis=-1) @ weights
        return {kind: totals[..., position] for position, kind in enumerate(KINDS)}

    def macs(self, values: Floats) -> Floats:
        totals = self.by_kind(values)
        return np.sum([totals[kind] for kind in MAC_KINDS], axis=0)

    def params(self, values: Floats) -> Floats:
        return self.by_kind(values)["params"]

    def count(self, name: str, plan: Plan) -> int:
        """`macs` or `params`."""
        return round(float(getattr(self, name)(self.encode(plan))))

    def share(self, name: str) -> Callable[[Floats], Floats]:
        """`macs` or `params`, as a share of the dense model's."""
        count, dense = getattr(self, name), max(self.count(name, Plan()), 1)
        return lambda values: count(values) / dense

    def least(self, name: str, choices: Sequence[Choice]) -> Floats:
        """The values with the fewest `macs` or `params`. A choice is left alone where its lowest option saves none."""
        count, lowest = getattr(self, name), np.array([choice.options[0] for choice in choices], dtype=float)
        dense = self.encode(Plan())
        one_left_alone = np.where(np.eye(len(choices), dtype=bool), dense, lowest)
        return np.where(count(one_left_alone) < count(lowest), dense, lowest)

    @cached_property
    def columns(self) -> dict[str, int]:
        return {key: column for column, key in enumerate(self.dense)}

    @cached_property
    def _size_arrays(self) -> tuple[NDArray, NDArray]:
        per_unit = np.zeros((len(self.dense), len(self.sizes)))
        for position, size in enumerate(self.sizes):
            for key, count in size.per_unit:
                per_unit[self.columns[key], position] = count
        return np.array([size.locked for size in self.sizes]), per_unit

    @cached_property
    def _factor_arrays(self) -> tuple[NDArray, NDArray, NDArray]:
        columns = np.array([self.columns[factor.choice] for factor in self.factors], dtype=np.int64)
        return columns, padded([f.options for f in self.factors]), padded([f.factors for f in self.factors])

    @cached_property
    def _term_arrays(self) -> tuple[NDArray, NDArray]:
        """A term with fewer multipliers than others is filled up with the last, which is 1."""
        own = [[*term.sizes, *(len(self.sizes) + at for at in term.factors), -1] for term in self.terms]
        weights = np.zeros((len(self.terms), len(KINDS)))
        for row, term in enumerate(self.terms):
            weights[row, KINDS.index(term.kind)] = term.constant
        return padded(own).astype(np.int64), weights


def padded(rows: list) -> Floats:
    """As one table, in which a short row repeats its last entry."""
    width = max(map(len, rows), default=1)
    return np.array([[*row, *row[-1:] * (width - len(row))] for row in rows], dtype=float).reshape(len(rows), width)
