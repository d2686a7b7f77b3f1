"""What the names and shapes of a model's outputs say about it, before it has run."""

import math
from collections.abc import Mapping, Sequence

from pruning.data.shapes import IMAGE_CHANNELS

Shapes = Mapping[str, Sequence[int]]
"""By output, with the batch axis."""


def row_width(shape: Sequence[int]) -> int | None:
    """The width of an output that has one row of numbers for each sample."""
    return math.prod(shape[1:]) if sum(size > 1 for size in shape[1:]) <= 1 else None


def is_embedding_width(width: int) -> bool:
    """People choose widths such as 32, 384 and 512. A count of classes is rarely so round."""
    return width in (16, 32) or width % 64 == 0


def named_embedding(shapes: Shapes) -> str | None:
    rows = [name for name, shape in shapes.items() if "embed" in name and row_width(shape)]
    return "sentence_embedding" if "sentence_embedding" in rows else next(iter(rows), None)


def span_outputs(shapes: Shapes) -> tuple[int, int] | None:
    """The outputs that score each token as an answer's start and end."""
    names = list(shapes)
    start, end = (next((name for name in names if side in name), at) for side, at in (("start", "0"), ("end", "1")))
    if start in shapes and end in shapes and len(shapes[start]) == 2 and shapes[start] == shapes[end]:
        return names.index(start), names.index(end)
    return None


def image_axis(shape: Sequence[int]) -> int | None:
    """The axis of colours, 1 or 3, of an output that is shaped like a batch of images."""
    if len(shape) != 4 or shape[2] == 1:
        return None
    return next((axis for axis in (1, 3) if shape[axis] in IMAGE_CHANNELS), None)
