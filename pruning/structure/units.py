"""From ties, locks and products to units: the sets of indices that stay or go together."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pruning.graph.ledger import Axis, Ids, Ledger, Product

FREE = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Units:
    of_id: Ids
    """The unit of each id."""
    strand_of_id: Ids
    """What plain ties alone join. A unit is one strand, or several that a product bundles."""
    lock: Ids
    """Per unit, an index into `reasons`, or FREE."""
    reasons: list[str]


def find_units(ledger: Ledger) -> Units:
    forest = _Forest(ledger)
    undecided = forest.settle_forced(ledger.products)
    for product in undecided:
        forest.cut_along(product, forest.best_factor(product))
    return Units(forest.roots(forest.labels), forest.labels, forest.lock, list(forest.reasons))


def _components(size: int, left: Ids, right: Ids) -> tuple[int, Ids]:
    edges = coo_array((np.ones(len(left), dtype=bool), (left, right)), shape=(size, size))
    count, labels = connected_components(edges, directed=False)
    return count, labels.astype(np.int64)


class _Forest:
    """Union-find over the components of the plain ties, which each product then merges further."""

    def __init__(self, ledger: Ledger) -> None:
        left, right = (np.concatenate([np.arange(0), *(tie[side].ids for tie in ledger.ties)]) for side in (0, 1))
        count, self.labels = _components(ledger.size, left, right)
        self.parent = np.arange(count)
        self.lock = np.full(count, FREE)
        self.favoured = np.zeros(count, dtype=bool)
        self.reasons: dict[str, int] = {}
        for axis, reason in ledger.locks:
            self._lock(axis, reason)
        for axis in ledger.heads:
            self.favoured[self._units(axis)] = True
        # Grouped queries: the heads are key heads times repeats, and both of those are heads too.
        for product in [product for product in ledger.products if self.favoured[self._units(product.whole)].all()]:
            for factor in product.factors:
                self.favoured[self._units(factor)] = True

    def roots(self, labels: Ids) -> Ids:
        roots = self.parent[labels]
        while not np.array_equal(above := self.parent[roots], roots):
            roots = above
        self.parent[labels] = roots
        return roots

    def settle_forced(self, products: list[Product]) -> list[Product]:
        """Settle every product that has no real choice, since that spreads locks; return the rest, in order."""
        pending, forwards = products, True
        while True:
            left = []
            for product in pending if forwards else reversed(pending):
                options = [factor for factor, count in enumerate(self._free_counts(product)) if count > 1]
                if len(options) > 1:
                    left.append(product)
                else:
                    self.cut_along(product, options[0] if options else None)
            left = left if forwards else left[::-1]
            if len(left) == len(pending):
                return left
            pending, forwards = left, not forwards

    def best_factor(self, product: Product) -> int | None:
        """Heads, or a factor that another product already cuts along; else the one with the most units."""
        ranked = [
            (bool(self.favoured[self._units(factor)].any()), count, position)
            for position, (factor, count) in enumerate(zip(product.factors, self._free_counts(product), strict=True))
            if count > 1
        ]
        return max(ranked)[2] if ranked else None

    def cut_along(self, product: Product, chosen: int | None) -> None:
        inherited = int(min(self.lock[self._units(axis)].min() for axis in (product.whole, *product.factors)))
        own = self._reason(f"{product.operator} splits or merges this axis, which can be cut along one factor only")
        if chosen is None:
            for axis in (product.whole, *product.factors):
                self._lock(axis, min(inherited, own))
            return
        for position, factor in enumerate(product.factors):
            if position != chosen:
                self._lock(factor, own)
        factor, rows = product.factors[chosen], self._rows(product, chosen)
        self._merge(np.repeat(self._units(factor), rows.shape[1]), rows.ravel())
        self.favoured[self._units(factor)] = True

    def _free_counts(self, product: Product) -> list[int]:
        """Per factor, how many units would be free if the product were cut along it."""
        counts = []
        for position, factor in enumerate(product.factors):
            units = self._units(factor)
            free = self.lock[units] == FREE
            if free.any():
                rows = self._rows(product, position)
                free &= (self.lock[rows] == FREE).all(axis=1)
                counts.append(min(len(np.unique(units[free])), len(np.unique(rows[free].min(axis=1)))))
            else:
                counts.append(0)
        return counts

    def _rows(self, product: Product, position: int) -> Ids:
        """The units of the whole, one row per index of a factor."""
        grid = self._units(product.whole).reshape([factor.size for factor in product.factors])
        return np.moveaxis(grid, position, 0).reshape(grid.shape[position], -1)

    def _merge(self, left: Ids, right: Ids) -> None:
        members, local = np.unique(np.concatenate([left, right]), return_inverse=True)
        _, labels = _components(len(members), local[: len(left)], local[len(left) :])
        roots = members[np.unique(labels, return_index=True)[1]][labels]
        np.minimum.at(self.lock, roots, self.lock[members])
        np.logical_or.at(self.favoured, roots, self.favoured[members])
        self.parent[members] = roots

    def _units(self, axis: Axis) -> Ids:
        return self.roots(self.labels[axis.span])

    def _lock(self, axis: Axis, reason: str | int) -> None:
        units = self._units(axis)
        self.lock[units] = np.minimum(self.lock[units], self._reason(reason) if isinstance(reason, str) else reason)

    def _reason(self, text: str) -> int:
        return self.reasons.setdefault(text, len(self.reasons))
