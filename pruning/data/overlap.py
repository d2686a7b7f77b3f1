"""Finding the rows that two splits share, by their content."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pruning.data.holdout import SplitRows
from pruning.data.store import Column, ColumnReader


def found_in(split: SplitRows, others: list[SplitRows], folder: Path) -> np.ndarray:
    """A mask of the rows whose inputs are also in one of the others. Labels do not count: a repair never reads them."""
    ours = list(_digests(split, folder))
    wanted = set(ours)
    found = {digest for other in others for digest in _digests(other, folder) if digest in wanted}
    return np.array([digest in found for digest in ours], bool)


def _digests(split: SplitRows, folder: Path) -> Iterator[bytes]:
    # A mask is made from the column of its tokens or pixels.
    columns = {feed.column.file: feed.column for feed in split.decoded.feeds}
    for parts in zip(*(_rows(column, split.rows, folder) for column in columns.values()), strict=True):
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part.tobytes())
        yield digest.digest()


def _rows(column: Column, rows: np.ndarray, folder: Path) -> Iterator[np.ndarray]:
    """Each without the padding that its chunk gave it."""
    reader = ColumnReader(folder, column)
    padded = (row for chunk in reader.chunks(rows) for row in chunk)
    if column.shape is not None:
        return padded
    return (row[tuple(map(slice, shape))] for row, shape in zip(padded, reader.shapes[rows].tolist(), strict=True))
