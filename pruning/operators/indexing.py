"""Reading and writing parts of a tensor."""

import torch

from pruning.graph.edit import Edit
from pruning.graph.ledger import Axes
from pruning.operators.op import Op, UnsupportedError
from pruning.operators.registry import couples

_BY_POSITION = "picks by position along this axis"


@couples("slice narrow")
def slice_(op: Op) -> None:
    _couple_slice(op, op.output)


@couples("slice_scatter")
def slice_scatter(op: Op) -> None:
    op.tie_each(op.first, op.output)
    _couple_slice(op, op["src"])


def _couple_slice(op: Op, piece: Axes) -> None:
    (dim,) = op.dims()
    whole, part, start = op.first[dim], piece[dim], op.value("start") or 0
    last = "length" if op.has("length") else "end"
    op.tie_except([dim], op.first, piece)
    if whole.dynamic and whole.dynamic == part.dynamic:
        op.tie(whole, part)
    elif whole.dynamic or part.dynamic or not isinstance(start, int) or op.value("step") not in (None, 1):
        op.lock(whole, part, why=_BY_POSITION)
    else:
        begin = slice(start, None).indices(whole.size)[0]
        op.tie(whole.part(begin, begin + part.size), part)
        op.free(whole)

        def change(edit: Edit) -> None:
            skipped = edit.width(whole.part(0, begin))
            edit.set("start", skipped)
            edit.set(last, edit.width(part) + (skipped if last == "end" else 0))

        if part.size < whole.size or last == "length" or start:
            op.rewrite([whole], change)


@couples("select select_scatter")
def select(op: Op) -> None:
    x = list(op.first)
    op.lock(x.pop(op.value("dim")), why=_BY_POSITION)
    if op.has("src"):
        op.tie_each(op.first, op.output)
    op.tie_each(x, op["src"] if op.has("src") else op.output)


@couples("index_select")
def index_select(op: Op) -> None:
    (dim,) = op.dims()
    op.lock(op.first[dim], op.output[dim], *op["index"], why=_BY_POSITION)
    op.tie_except([dim], op.first, op.output)


@couples("gather take_along_dim scatter scatter_add scatter_reduce index_add index_copy index_fill")
def gather(op: Op) -> None:
    (dim,) = op.dims()
    shapes = [shape for shape in (*op.inputs, op.output) if len(shape) == len(op.first)]
    op.tie_except([dim], *shapes)
    op.lock(*(shape[dim] for shape in shapes), why=_BY_POSITION)


@couples("index _unsafe_index")
def index(op: Op) -> None:
    _couple_indexed(op, op.output)


@couples("index_put")
def index_put(op: Op) -> None:
    op.tie_each(op.first, op.output)
    _couple_indexed(op, op["values"])


def _couple_indexed(op: Op, picked: Axes) -> None:
    """Axes before the first index and after the last pass through; what the indices span is locked."""
    x, spanned, dim = op.first, list[int](), 0
    for node in op.value("indices"):
        is_mask = node is not None and node.meta["info"].dtype in (torch.bool, torch.uint8)
        count = len(op.of(node)) if is_mask else 1
        if node is not None:
            spanned.extend(range(dim, dim + count))
        dim += count
    if not spanned:
        raise UnsupportedError("has no index")
    op.lock(*(x[dim] for dim in spanned), why=_BY_POSITION)
    if spanned[-1] - spanned[0] >= len(spanned):
        # Indices that stand apart put their result first.
        op.broadcast(picked, [axis for dim, axis in enumerate(x) if dim not in spanned])
        return
    leading, trailing = x[: spanned[0]], x[spanned[-1] + 1 :]
    op.broadcast(picked, trailing)
    if picked is op.output:
        op.tie_each(leading, picked[: len(leading)])
    elif any(not axis.is_one for axis in picked[: max(len(picked) - len(trailing), 0)]):
        op.lock(*leading, why=_BY_POSITION)


@couples("unfold")
def unfold(op: Op) -> None:
    op.tie_except(op.dims("dimension"), op.first, op.output[:-1])
