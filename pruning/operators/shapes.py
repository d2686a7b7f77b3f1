"""Operators that move elements without changing them: reshapes, transposes, broadcasts, joins and splits."""

import math
from collections.abc import Iterator, Sequence

import torch

from pruning.graph.edit import Edit
from pruning.graph.ledger import Axes, Axis
from pruning.operators.op import Op, UnsupportedError
from pruning.operators.registry import couples

_LARGEST_REGROUPING = 1 << 20


@couples("view reshape _unsafe_view flatten unflatten ravel view_as reshape_as")
def reshape(op: Op) -> None:
    x, out = op.first, op.output
    if op.has("dtype"):
        raise UnsupportedError("reinterprets the bytes")
    for before, after in _blocks(x, out):
        _regroup(op, before, after)
    if op.has("other"):
        op.tie_each(op["other"], out)
    elif op.has("sizes"):
        (dim,) = op.dims()
        op.sized_by("sizes", out[dim : dim + len(op.value("sizes"))])
    elif op.has("size") or op.has("shape"):
        op.sized_by("size" if op.has("size") else "shape", out)


def _blocks(before: Axes, after: Axes) -> Iterator[tuple[Axes, Axes]]:
    """The shortest runs of axes that hold the same elements on both sides."""
    before, after = ([axis for axis in shape if axis.size != 1] for shape in (before, after))
    if _count(before) != _count(after):
        # A dynamic size hides a factor. Only the axes at either end that plainly stay can be matched.
        for end in (0, -1):
            while before and after and before[end].size == after[end].size:
                yield [before.pop(end)], [after.pop(end)]
        return
    while before and after:
        left, right = [before.pop(0)], [after.pop(0)]
        while _count(left) != _count(right):
            taken, rest = (left, before) if _count(left) < _count(right) else (right, after)
            taken.append(rest.pop(0))
        yield left, right


def _regroup(op: Op, before: Axes, after: Axes) -> None:
    if len(before) == 1:
        op.product(before[0], *after)
    elif len(after) == 1:
        op.product(after[0], *before)
    elif _count(before) <= _LARGEST_REGROUPING:
        merged = op.new_axis(_count(before))
        op.product(merged, *before)
        op.product(merged, *after)


def _count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


@couples("squeeze unsqueeze")
def squeeze(op: Op) -> None:
    x = op.first
    op.tie_each(*([axis for axis in shape if not axis.is_one] for shape in (x, op.output)))
    if op.name.startswith("squeeze") and x:
        # An axis cut down to one unit must not be squeezed away with the others.
        ones = [dim for dim in op.dims() if x[dim].is_one]

        def change(edit: Edit) -> None:
            if any(edit.width(x[dim]) == 1 and x[dim].size > 1 for dim in op.dims()):
                edit.call(torch.ops.aten.squeeze.dims, ones)

        op.rewrite([x[dim] for dim in op.dims()], change)


@couples("permute transpose swapaxes swapdims t numpy_T mT movedim moveaxis")
def permute(op: Op) -> None:
    # Let the operator itself say where each axis goes, on a tensor whose sizes are all different.
    x = op.first
    probe = torch.empty(tuple(range(2, len(x) + 2)), device="meta")
    moved = op.node.target(probe, *op.node.args[1:], **op.node.kwargs)  # type: ignore[operator]
    op.tie_each([x[size - 2] for size in moved.shape], op.output)


@couples("expand broadcast_to expand_as")
def expand(op: Op) -> None:
    op.broadcast(op.first, op.output)
    if op.has("other"):
        op.tie_each(op["other"], op.output)
    else:
        op.sized_by("size", op.output)


@couples("broadcast_tensors")
def broadcast_tensors(op: Op) -> None:
    for shape in (*op.inputs, *op.outputs):
        op.broadcast(shape, op.output)


@couples("repeat tile")
def repeat(op: Op) -> None:
    for axis, repeated in zip(reversed(op.first), reversed(op.output), strict=False):
        if repeated.size % axis.size == 0:
            op.product(repeated, op.fixed(repeated.size // axis.size), axis)


@couples("repeat_interleave")
def repeat_interleave(op: Op) -> None:
    if not isinstance(op.value("repeats"), int) or op.value("dim") is None or op.value("output_size") is not None:
        raise UnsupportedError("repeats by position")
    (dim,) = op.dims()
    op.product(op.output[dim], op.first[dim], op.fixed(op.value("repeats")))
    op.tie_except([dim], op.first, op.output)


@couples("cat concat concatenate")
def cat(op: Op) -> None:
    out = op.output
    dim = op.value("dim") % len(out)
    # An empty vector may be joined to anything.
    parts = [shape for shape in map(op.of, op.value("tensors")) if len(shape) == len(out)]
    op.join(out[dim], [part[dim] for part in parts])
    op.tie_except([dim], out, *parts)


@couples("stack")
def stack(op: Op) -> None:
    out = list(op.output)
    op.lock(out.pop(op.value("dim")), why="has one index per tensor")
    op.tie_each(out, *op.inputs)


@couples("unbind")
def unbind(op: Op) -> None:
    x = list(op.first)
    op.lock(x.pop(op.value("dim")), why="has one index per tensor")
    op.tie_each(x, *op.outputs)


@couples("split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk unsafe_split_with_sizes")
def split(op: Op) -> None:
    (dim,) = op.dims()
    parts = [out[dim] for out in op.outputs]
    op.join(op.first[dim], parts)
    op.tie_except([dim], op.first, *op.outputs)
    op.rewrite(
        parts, lambda edit: edit.call(torch.ops.aten.split_with_sizes.default, list(map(edit.width, parts)), dim)
    )
