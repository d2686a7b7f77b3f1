"""Finding the rows that two splits share, by their content."""

import hashlib
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pruning.data.holdout import SplitRows
from pruning.data.store import Column, ColumnReader

_LONGEST_PASSAGE, _SHORTEST_PASSAGE = 50, 12
"""Tokens in a row that mark a block of text as a copy. Fewer would also match by chance."""


def found_in(split: SplitRows, others: list[SplitRows], folder: Path) -> np.ndarray:
    """A mask of the rows whose inputs are also in one of the others. Labels do not count: a repair never reads them."""
    ours = list(_digests(split, folder))
    wanted = set(ours)
    found = {digest for other in others for digest in _digests(other, folder) if digest in wanted}
    return np.array([digest in found for digest in ours], bool) | _shares_a_passage(split, others, folder)


def _shares_a_passage(split: SplitRows, others: list[SplitRows], folder: Path) -> np.ndarray:
    """Running text is cut into blocks, and a copy of it at other places. Half of a copied block is still in one."""
    seen, ours = np.zeros(len(split.rows), bool), _blocks(split, folder)
    if ours is None:
        return seen
    longest = int(ours.shapes.max())
    # A block also has its opening and closing tokens.
    length = min(longest // 2 - 2, _LONGEST_PASSAGE)
    if length < _SHORTEST_PASSAGE:
        return seen
    # Each side has its own padding, which therefore matches nothing.
    passages = _hashes(ours.read(split.rows, -1, [length]), length)
    wanted = np.unique(passages)
    found = np.zeros(len(wanted), bool)
    for other in others:
        for chunk in theirs.chunks(other.rows, -2) if (theirs := _blocks(other, folder)) else ():
            if chunk.shape[1] < length:
                continue
            hashes = _hashes(chunk, length)
            places = np.searchsorted(wanted, hashes) % len(wanted)
            found[places[wanted[places] == hashes]] = True
    seen[:] = found[np.searchsorted(wanted, passages)].any(1)
    # The end of the text may be too short to tell, so it goes with the block before it.
    if len(seen) > 1 and ours.shapes[split.rows[-1], 0] < longest:
        seen[-1] |= seen[-2]
    return seen


def _blocks(split: SplitRows, folder: Path) -> ColumnReader | None:
    return next((ColumnReader(folder, feed.column) for feed in split.decoded.feeds if feed.is_packed), None)


def _hashes(rows: np.ndarray, length: int) -> np.ndarray:
    """[rows, starts]: a hash of the `length` tokens from each start."""
    weights = np.random.default_rng(0).integers(2**63, size=length)
    return sliding_window_view(rows.astype(np.int64), length, axis=1) @ weights


def _digests(split: SplitRows, folder: Path) -> Iterator[bytes]:
    """The rows of one sample share a digest: a pair of texts is new unless the same two were paired before."""
    digests = zip((split.rows // split.decoded.rows_per_sample).tolist(), _row_digests(split, folder), strict=True)
    for _, sample in groupby(digests, itemgetter(0)):
        parts = sorted(digest for _, digest in sample)
        yield from [b"".join(parts)] * len(parts)


def _row_digests(split: SplitRows, folder: Path) -> Iterator[bytes]:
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
