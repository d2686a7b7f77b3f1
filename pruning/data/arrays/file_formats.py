"""Arrays in .npy, .npz and safetensors files, read a chunk of rows at a time and never unpickled."""

import math
import tokenize
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO

import numpy as np
from safetensors import SafetensorError, safe_open

from prunery.errors import InputError
from pruning.data.files import Files, open_files, rejecting_corrupt
from pruning.data.store import rows_per_chunk

_MAX_ROW_BYTES = 2**30
_BAD_HEADER = (ValueError, SyntaxError, TypeError, OverflowError, tokenize.TokenError)


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: Callable[[], Iterator[np.ndarray]]


def arrays_in(files: Files, name: str, stack: ExitStack) -> dict[str, Array]:
    """The arrays of one member, by key."""
    if name.lower().endswith(".safetensors"):
        return _safetensors(files, name)
    if name.lower().endswith(".npz"):
        inner = open_files(files.on_disk(name), stack, files.title_of(name))
        return {PurePosixPath(member).stem: _npy(inner, member) for member in inner.with_suffix(".npy")}
    return {PurePosixPath(name).stem: _npy(files, name)}


def _npy(files: Files, name: str) -> Array:
    title = files.title_of(name)
    with rejecting_corrupt(title, *_BAD_HEADER), files.open(name) as stream:
        shape, fortran, dtype = _header(stream)
    if dtype.hasobject:
        detail = f"{title} holds Python objects, which only a pickle can store. Prunery never opens one."
        raise InputError("data_pickle", detail, "Save arrays of numbers or strings, with rows of equal length.")
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def chunks() -> Iterator[np.ndarray]:
        if dtype.kind not in "biufUS" or not 0 < row_bytes <= _MAX_ROW_BYTES:
            detail = f"{title} is a {dtype} array of shape {shape}, which cannot be samples."
            raise InputError("data_format", detail, "Save arrays of real numbers, with one sample in each row.")
        step, rows = rows_per_chunk(shape[1:], max(dtype.itemsize, 4)), shape[0] if shape else 1
        with rejecting_corrupt(title, *_BAD_HEADER), files.open(name) as stream:
            _header(stream)
            for start in range(0, rows, step):
                count = min(step, rows - start)
                if fortran:
                    yield np.array(np.load(files.on_disk(name), "r")[start : start + count])
                else:
                    yield np.frombuffer(stream.read(count * row_bytes), dtype).reshape(count, *shape[1:])

    return Array(shape, dtype, chunks)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    first = np.lib.format.read_magic(stream) == (1, 0)
    shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(
        stream
    )
    if any(not 0 <= size < 2**40 for size in shape):
        raise ValueError(f"its shape is {shape}")
    return shape, fortran, dtype


def _safetensors(files: Files, name: str) -> dict[str, Array]:
    title, path = files.title_of(name), files.on_disk(name)

    def read(key: str, rows: slice) -> np.ndarray:
        with rejecting_corrupt(title, SafetensorError, RuntimeError, TypeError), safe_open(path, "pt") as file:
            values = file.get_slice(key)[rows] if shapes[key] else file.get_tensor(key)[None]
            return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy().copy()

    def array(key: str, shape: tuple[int, ...]) -> Array:
        step, rows = rows_per_chunk(shape[1:], 8), shape[0] if shape else 1
        dtype = read(key, slice(0, 1)).dtype if 0 not in shape else np.dtype(np.float32)
        return Array(shape, dtype, lambda: (read(key, slice(at, at + step)) for at in range(0, rows, step)))

    with rejecting_corrupt(title, SafetensorError), safe_open(path, "pt") as file:
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118 (not a dict)
    return {key: array(key, shape) for key, shape in shapes.items()}
