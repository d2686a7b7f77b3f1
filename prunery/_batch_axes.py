"""Finding the batch axis of each input of a model, by running it on some of the example's rows."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product

import torch
from torch import Tensor

from prunery._other_sizes import resized

BATCH_AXES_FILE = "batch_axes.json"
"""Inside the archive: a list with the batch axis, or null, of each tensor input."""
_MOST_GUESSES = 32

Axes = list[int | None]
Run = Callable[[Sequence[Tensor]], list[Tensor] | None]
"""From a model's tensor inputs to its tensor outputs, or None if it fails."""
Agree = Callable[[Tensor, Tensor], bool]


def find_batch_axes(tensors: Sequence[Tensor], run: Run, agree: Agree) -> Axes:
    """The first choice along which the rows do not affect each other. Failing that, the batch leads the first input.

    That the model runs is not enough: a sequence-first one takes any number of steps too.
    """
    guesses = list(islice(_guesses(tensors), _MOST_GUESSES))
    working: list[Axes] = []
    for axes in guesses:
        at, axis = _leader(axes)
        # A model that takes one row only is not sequence-first, even if it treats each of that row's steps alone.
        if axis and len(tensors[at]) == 1 and not working:
            continue
        if (three := run(with_rows(tensors, axes, [0, 1, 2]))) is None:
            continue
        if (two := run(with_rows(tensors, axes, [1, 2]))) is not None and _are_last_rows(two, three, axis, agree):
            return axes
        working.append(axes)
    usual = (axes for axes in (*working, *guesses) if _leader(axes) == _leader(guesses[0]))
    return next(usual, [None] * len(tensors))


def with_rows(tensors: Sequence[Tensor], axes: Axes, rows: Sequence[int]) -> list[Tensor]:
    """Rows beyond the example's start again at its first."""
    return [
        tensor.clone() if axis is None else tensor.index_select(axis, torch.tensor(rows) % tensor.shape[axis])
        for tensor, axis in zip(tensors, axes, strict=True)
    ]


def second_batches(tensors: Sequence[Tensor], axes: Axes, run: Run) -> list[int]:
    """The inputs that all rows share and whose own first axis sizes an output, like the texts that images meet."""
    counts = {at: len(tensor) for at, tensor in enumerate(tensors) if axes[at] is None and tensor.ndim}
    if not counts or (before := run(tensors)) is None:
        return []
    found = []
    for count in set(counts.values()) - {0}:
        alike = [at for at in counts if counts[at] == count]
        after = run([resized(tensor, 0, count + 1) if at in alike else tensor for at, tensor in enumerate(tensors)])
        if after is not None and [output.shape for output in after] != [output.shape for output in before]:
            found += alike
    return found


def _guesses(tensors: Sequence[Tensor]) -> Iterator[Axes]:
    """The first input that has the batch has it on axis 0 or 1. Inputs of one shape have it on the same axis."""
    shapes = list(dict.fromkeys(tensor.shape for tensor in tensors))
    for at, leading in enumerate(shapes):
        for axis, rows in enumerate(leading[:2] if leading.numel() else ()):
            for later in product(*(_choices(shape, rows) for shape in shapes[at + 1 :])):
                chosen = dict(zip(shapes[at:], (axis, *later), strict=True))
                yield [chosen.get(tensor.shape) for tensor in tensors]


def _leader(axes: Axes) -> tuple[int, int]:
    """The position of the first input that has the batch, and its axis."""
    return next((at, axis) for at, axis in enumerate(axes) if axis is not None)


def _choices(shape: torch.Size, rows: int) -> Axes:
    return [*(axis for axis, size in enumerate(shape) if size == rows), None]


def _are_last_rows(two: list[Tensor], three: list[Tensor], batch_axis: int, agree: Agree) -> bool:
    """Only the outputs that have one axis of rows can tell. One must have it first, or where the inputs do."""
    axes = set()
    for short, long in zip(two, three, strict=False):
        grown = [axis for axis, (few, many) in enumerate(zip(short.shape, long.shape, strict=False)) if few != many]
        if len(grown) == 1 and long.shape[grown[0]] == 3:
            if not agree(long.narrow(grown[0], 1, 2), short):
                return False
            axes.update(grown)
    return bool(axes & {0, batch_axis})
