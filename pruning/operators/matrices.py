"""Linear layers, matrix products, einsum and embeddings."""

from collections import defaultdict
from typing import Any

from torch import fx

from pruning.graph.ledger import Axes, Axis
from pruning.operators.op import Op, UnsupportedError
from pruning.operators.registry import couples

_MOST_COORDINATES = 4
"""A point in space, in homogeneous form."""


@couples("linear")
def linear(op: Op) -> None:
    x, weight, out = op["input"], op["weight"], op.output
    if len(weight) != 2:
        raise UnsupportedError("has a weight that is not a matrix")
    op.tie(weight[1], x[-1])
    op.tie(weight[0], out[-1])
    op.tie_each(x[:-1], out[:-1])
    if op.value("bias") is not None:
        op.broadcast(op["bias"], out)
    op.macs("matmul", *out, x[-1])
    op.produces(op.value("weight"), out[-1])
    op.consumes(x[-1], op.value("weight"), 1, "linear", op.value("input"), op.value("bias"))


@couples("matmul linalg_matmul mm bmm mv dot vdot")
def matmul(op: Op) -> None:
    _multiply(op, op.node.args[0], op.node.args[1])


@couples("addmm baddbmm addmv")
def add_matmul(op: Op) -> None:
    bias, left, right = op.node.args[:3]
    op.broadcast(op.first, op.output)
    _multiply(op, left, right, bias, plain=op.value("alpha") == op.value("beta") == 1)


def _multiply(op: Op, left: Any, right: Any, bias: Any = None, plain: bool = True) -> None:
    a, b, out = op.of(left), op.of(right), op.output
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else []
    batch = out[: len(out) - len(rows) - len(columns)]
    op.tie(a[-1], b[-2] if columns else b[0])
    op.tie_each([*rows, *columns], out[len(batch) :])
    op.broadcast(a[:-2], batch)
    op.broadcast(b[:-2], batch)
    op.macs("matmul", *out, a[-1])
    if op.is_weight(right) and not op.is_weight(left):
        op.consumes(a[-1], right, max(len(b) - 2, 0), "linear" if plain and len(b) == 2 else None, left, bias)
        for axis in columns:
            op.produces(right, axis, "linear")
    elif op.is_weight(left) and not op.is_weight(right):
        op.consumes(a[-1], left, len(a) - 1)
        for axis in rows:
            op.produces(left, axis, "linear")
    else:
        op.mixes(a[-1])
        op.heads(*batch)
        _keep_coordinates(op, a, b)


def _keep_coordinates(op: Op, *operands: Axes) -> None:
    """A small square matrix that the model predicts is a transform of points, whose axes are not features."""
    for matrix in (shape[-2:] for shape in operands if len(shape) > 1):
        if not any(axis.dynamic for axis in matrix) and 1 < matrix[0].size == matrix[1].size <= _MOST_COORDINATES:
            op.lock(*matrix, why="transforms coordinates")


@couples("einsum")
def einsum(op: Op) -> None:
    operands: list[fx.Node] = op.value("tensors")
    left, arrow, right = op.value("equation").replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        right = "..." * ("..." in left) + "".join(once)
    terms = [_letters(term, len(op.of(node))) for term, node in zip(left.split(","), operands, strict=True)]
    result = _letters(right, len(op.output))

    axes: dict[str, list[Axis]] = defaultdict(list)
    for term, shape in zip([*terms, result], [*map(op.of, operands), op.output], strict=True):
        for letter, axis in zip(term, shape, strict=True):
            if not axis.is_one:
                axes[letter].append(axis)
    for same in axes.values():
        op.tie(*same)
    if len(operands) == 2 and set(axes) - set(result):
        op.macs("matmul", *(same[0] for same in axes.values()))

    weighted = [(node, term) for node, term in zip(operands, terms, strict=True) if op.is_weight(node)]
    if len(operands) == 2 and not weighted and set(axes) - set(result):
        _keep_coordinates(op, *map(op.of, operands))
    for letter, same in axes.items():
        holders = sum(letter in term for term in terms)
        weight = next(((node, term.index(letter)) for node, term in weighted if letter in term), None)
        if letter not in result and weight and holders > 1 and not op.of(weight[0])[weight[1]].is_one:
            op.consumes(same[0], *weight)
        elif letter not in result:
            op.mixes(same[0])
        elif weight and holders == 1:
            op.produces(weight[0], same[0])
        elif holders > 1:
            op.heads(same[0])


def _letters(term: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, which is how they broadcast."""
    before, _, after = term.partition("...")
    return [*before, *map(str, range(rank - len(before) - len(after), 0, -1)), *after]


@couples("bilinear")
def bilinear(op: Op) -> None:
    a, b, weight, out = op["input1"], op["input2"], op["weight"], op.output
    op.tie_each(a[:-1], b[:-1], out[:-1])
    op.tie_each(weight, [out[-1], a[-1], b[-1]])
    op.tie(out[-1], op.optional("bias", 0))
    op.macs("matmul", *out, a[-1], b[-1])
    op.produces(op.value("weight"), out[-1])
    op.consumes(a[-1], op.value("weight"), 1)
    op.consumes(b[-1], op.value("weight"), 2)


@couples("outer")
def outer(op: Op) -> None:
    op.tie_each([*op.first, *op["vec2"]], op.output)


@couples("embedding")
def embedding(op: Op) -> None:
    table, out = op["weight"], op.output
    op.lock(table[0], why="looks rows up by number")
    op.tie_each([*op["indices"], table[1]], out)
    op.produces(op.value("weight"), out[-1])


@couples("embedding_bag _embedding_bag")
def embedding_bag(op: Op) -> None:
    op.tie(op["weight"][1], op.output[1])
    op.produces(op.value("weight"), op.output[1])
