"""Reductions, and scans whose result depends on position."""

from pruning.operators.op import Op
from pruning.operators.registry import couples


@couples("""
    sum nansum mean nanmean prod amax amin aminmax any all var std var_mean std_mean logsumexp special_logsumexp
    norm frobenius_norm linalg_norm linalg_vector_norm count_nonzero
""")
def reduction(op: Op) -> None:
    x, dims = op.first, op.dims()
    op.mixes(*(x[dim] for dim in dims))
    for out in op.outputs:
        if len(out) == len(x):
            op.tie_except(dims, x, out)
        else:
            op.tie_each([axis for dim, axis in enumerate(x) if dim not in dims], out)


@couples("max min median nanmedian mode kthvalue argmax argmin")
def extreme(op: Op) -> None:
    if len(op.inputs) > 1:
        for shape in op.inputs:
            op.broadcast(shape, op.output)
        return
    reduction(op)
    results = {user.args[1] for user in op.node.users if user.users} if len(op.outputs) > 1 else {0}
    if op.name.startswith("arg") or op.name == "kthvalue" or results != {0}:
        op.lock(*(op.first[dim] for dim in op.dims()), why="returns positions along this axis")


@couples("cosine_similarity")
def cosine_similarity(op: Op) -> None:
    a, b = op["x1"], op["x2"]
    if [axis.size for axis in a] == [axis.size for axis in b]:
        op.tie_each(a, b)
        reduction(op)


@couples("cumsum cumprod cummax cummin logcumsumexp sort argsort topk diff")
def scan(op: Op) -> None:
    _positional(op, op.dims())


@couples("roll flip")
def roll(op: Op) -> None:
    _positional(op, op.dims("dims"))


@couples("tril triu")
def triangle(op: Op) -> None:
    _positional(op, [len(op.first) - 2, len(op.first) - 1])


def _positional(op: Op, dims: list[int]) -> None:
    shapes = [*op.inputs, *op.outputs]
    op.tie_except(dims, *shapes)
    op.lock(*(shape[dim] for shape in shapes for dim in dims), why="depends on position along this axis")
