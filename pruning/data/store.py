"""Decoded data on disk: one file of raw values per column, mapped into memory only while a batch is read."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from pydantic import BaseModel

CHUNK_BYTES = 16 * 2**20


class Column(BaseModel):
    file: str
    dtype: str
    rows: int
    shape: tuple[int, ...] | None
    """The shape of one row. None when rows differ; a second file then holds their shapes."""
    read_as: str | None = None
    """The type that readers get, if the values are stored in a narrower one."""
    is_shared: bool = False
    """Whether one stored row stands for all of them."""


class ColumnWriter:
    """Appends rows to a file, so that decoding holds one chunk in memory at a time."""

    def __init__(self, path: Path, dtype: np.dtype | type) -> None:
        self._path, self._dtype = path, np.dtype(dtype)
        self._runs: list[tuple[tuple[int, ...], int]] = []

    def __enter__(self) -> Self:
        self._file = self._path.open("wb")
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._file.close()

    def append(self, row: np.ndarray) -> None:
        self.extend(row[None])

    def extend(self, rows: np.ndarray) -> None:
        self._file.write(np.ascontiguousarray(rows, self._dtype).tobytes())
        earlier = self._runs.pop()[1] if self._runs and self._runs[-1][0] == rows.shape[1:] else 0
        self._runs.append((rows.shape[1:], earlier + len(rows)))

    def finish(self) -> Column:
        shapes, counts = [shape for shape, _ in self._runs], [count for _, count in self._runs]
        if len(shapes) > 1:
            np.save(self._path.with_suffix(".shapes.npy"), np.repeat(np.array(shapes, np.int64), counts, axis=0))
        shape = shapes[0] if len(shapes) == 1 else None
        return Column(file=self._path.name, dtype=self._dtype.str, rows=sum(counts), shape=shape)


class ColumnReader:
    def __init__(self, folder: Path, column: Column) -> None:
        self._path, self._column = folder / column.file, column
        if column.shape is None:
            self.shapes = np.load(self._path.with_suffix(".shapes.npy"))
            self._starts = np.concatenate([[0], np.cumsum(self.shapes.prod(1))])
        else:
            self.shapes = np.broadcast_to(np.array(column.shape, np.int64), (column.rows, len(column.shape)))

    def read(self, rows: np.ndarray, fill: int = 0, least: Sequence[int] = ()) -> np.ndarray:
        """The rows as one array, each padded with `fill` to the largest of them and to the sizes in `least`."""
        # A mapping that stayed open would keep every page ever read in the process's resident memory.
        dtype, shapes = np.dtype(self._column.dtype), self.shapes[rows]
        values = np.memmap(self._path, dtype, "r") if self._path.stat().st_size else np.empty(0, dtype)
        largest = shapes.max(0, initial=0)
        largest[: len(least)] = np.maximum(largest[: len(least)], least)
        if self._column.shape is not None:
            count, stored = (1, np.zeros_like(rows)) if self._column.is_shared else (self._column.rows, rows)
            block = np.asarray(values).reshape(count, *self._column.shape)[stored]
            block = block.astype(self._column.read_as or dtype, copy=False)
            margins = [(0, wanted - size) for wanted, size in zip(largest, self._column.shape, strict=True)]
            wider = any(margin > 0 for _, margin in margins) and len(rows) > 0
            return np.pad(block, [(0, 0), *margins], constant_values=fill) if wider else block
        padded = np.full((len(rows), *largest), fill, dtype)
        for place, (row, shape) in enumerate(zip(rows, shapes, strict=True)):
            corner = tuple(slice(size) for size in shape)
            padded[place][corner] = values[self._starts[row] : self._starts[row + 1]].reshape(shape)
        return padded

    def chunks(self, rows: np.ndarray, fill: int = 0) -> Iterator[np.ndarray]:
        step = rows_per_chunk(self.shapes.max(0, initial=0).tolist(), 8)
        for start in range(0, len(rows), step):
            yield self.read(rows[start : start + step], fill)


def rows_per_chunk(row_shape: Sequence[int], item_bytes: int) -> int:
    return max(1, CHUNK_BYTES // max(1, int(np.prod(row_shape, dtype=np.float64)) * item_bytes))
