"""Data that cannot fit a model, told from the two uploads' summaries before any job is started.

Only the job reads the data itself, so this objects only where no option and no layout could make it fit.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

from search.model_summary import ModelSummary, TensorSummary

_IMAGE_AXES = 4


def misfit(model: ModelSummary, name: str, data: dict[str, Any]) -> str | None:
    """The cause and the remedy; None if the data may fit."""
    inputs, kind, fields = model.inputs, data.get("format"), data.get("fields", {})
    takes = "the model takes " + " and ".join(f"{_sizes(tensor.shape[1:])} ({tensor.dtype})" for tensor in inputs)
    takes_tokens = not all("float" in tensor.dtype for tensor in inputs)
    if kind == "arrays":
        return _misfit_of_arrays(inputs, name, fields)
    if kind == "images" and all(len(tensor.shape) != _IMAGE_AXES for tensor in inputs):
        return f"{name} holds images, but {takes}. Give an .npz with one array for each input."
    if kind == "text" and not takes_tokens:
        return f"{name} is plain text, but {takes}. Give an .npz, a table or images that suit the model."
    if kind == "table" and not takes_tokens:
        row = inputs[0].shape[1:]
        if len(inputs) > 1 or len(row) != 1:
            return f"{name} is a table, but {takes}. Give an .npz or images that suit the model."
        # A summary lists only the first hundred columns.
        if isinstance(row[0], int) and len(fields) < min(row[0], 100):
            return f"{name} has {len(fields)} columns, but {takes}. Give a column for each feature."
    return None


def _misfit_of_arrays(inputs: list[TensorSummary], name: str, fields: dict[str, str]) -> str | None:
    """A field reads `float32 [600, 8]`."""
    rows = {key: json.loads(text.partition(" ")[2])[1:] for key, text in fields.items()}
    has_pixels = any(text.startswith("uint8") and len(rows[key]) > 1 for key, text in fields.items())
    for tensor in inputs if rows else ():
        may_be_resized = has_pixels and len(tensor.shape) == _IMAGE_AXES
        if not may_be_resized and not any(_fits(row, tensor.shape[1:]) for row in rows.values()):
            key = tensor.name if tensor.name in rows else max(rows, key=lambda key: math.prod(rows[key]))
            needed = _sizes(tensor.shape[1:])
            return (
                f"Each sample of {key} in {name} is {_sizes(rows[key])}, but the model was exported for {needed}. "
                f"Give samples of {needed}, or export the model again for this data."
            )
    return None


def _fits(row: list[int], wanted: list[int | str]) -> bool:
    """As it is, with the channels at the other end, or with an axis of one added."""
    layouts = (row, row[-1:] + row[:-1], row[1:] + row[:1], [1, *row], [*row, 1])
    return any(
        len(layout) == len(wanted) and all(size in (given, "any") for given, size in zip(layout, wanted, strict=True))
        for layout in layouts
    )


def _sizes(shape: Sequence[int | str]) -> str:
    return "x".join(map(str, shape)) or "a single value"
