"""Arrays for an input that has no batch axis, such as one graph for all rows, or the texts that every image meets."""

import numpy as np

from prunery.errors import InputError
from pruning.data.arrays.file_formats import Array
from pruning.data.source import DecodeContext
from pruning.graph.network import Dynamic, TensorInfo


def is_row_of_a_set(array: Array, info: TensorInfo, rows: int) -> bool:
    """Whether the input takes any number of items, and the array has one for each row, like each image's caption."""
    is_like_input = len(array.shape) == len(info.shape) - 1
    return array.shape[:1] == (rows,) and is_like_input and isinstance(info.shape[1], Dynamic)


def as_one_row(array: Array, info: TensorInfo) -> Array:
    """An array that is the input itself gains an axis for the rows."""
    if len(array.shape) >= len(info.shape):
        return array
    shape = (1, *array.shape)
    return Array(shape, array.dtype, lambda: iter([np.concatenate(list(array.chunks())).reshape(shape)]))


def check_rows_are_equal(array: Array, where: str, context: DecodeContext) -> None:
    """The model takes one value for a whole batch, so rows that differ need a call each."""
    if context.network.signature.fixed_batch == 1:
        return
    first = next(array.chunks())[0]
    if not all(np.equal(chunk, first).all() for chunk in array.chunks()):
        detail = f"{where} differs from row to row, but the model takes one value of it for a whole batch."
        remedy = "Save it once, without an axis for the rows, or export the model with a batch axis on that input."
        raise InputError("data_shape", detail, remedy)
