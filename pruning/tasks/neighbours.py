"""Nearest neighbours among vectors of unit length."""

import math
from collections.abc import Iterator

import numpy as np

NEIGHBOURS = 10
_POOL = 3000
"""The most vectors that are searched at once. Time and memory grow with its square."""
_TIE = 1e-5


def neighbour_recall(vectors: np.ndarray, index: np.ndarray, dense_vectors: np.ndarray) -> np.ndarray:
    """Of each row, as a query to `index`. In a small pool the nearest tenth stands in for the ten nearest."""
    recall = np.empty(len(vectors))
    for pool in _pools(len(vectors)):
        ours, dense = _cosines(vectors[pool], index[pool]), _cosines(dense_vectors[pool], dense_vectors[pool])
        count = min(NEIGHBOURS, len(ours) // 10) or 1
        found = np.take_along_axis(dense, np.argpartition(ours, -count)[:, -count:], 1)
        # Of repeated samples that tie for the last place, any will do.
        recall[pool] = (found >= np.partition(dense, -count)[:, -count, None] - _TIE).mean(1)
    return recall


def precision_at_one(vectors: np.ndarray, labels: np.ndarray) -> float:
    """The share of rows whose nearest neighbour has their label."""
    same = [
        labels[pool][_cosines(vectors[pool], vectors[pool]).argmax(1)] == labels[pool] for pool in _pools(len(vectors))
    ]
    return float(np.concatenate(same).mean())


def _pools(rows: int) -> Iterator[slice]:
    count = math.ceil(rows / _POOL)
    return (slice(start, None, count) for start in range(count))


def _cosines(vectors: np.ndarray, index: np.ndarray) -> np.ndarray:
    """No row is its own neighbour."""
    cosines = vectors @ index.T
    np.fill_diagonal(cosines, -2)
    return cosines
