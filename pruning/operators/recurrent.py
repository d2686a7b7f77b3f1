"""LSTMs, GRUs and plain recurrent layers, whole or as cells."""

from torch import fx

from pruning.graph.ledger import Axes, Axis
from pruning.operators.op import Op, UnsupportedError
from pruning.operators.registry import couples


@couples("lstm gru rnn_tanh rnn_relu")
def recurrent(op: Op) -> None:
    if op.has("batch_sizes"):
        raise UnsupportedError("takes a packed sequence")
    x, out = op["input"], op.output
    states = [*_states(op), *op.outputs[1:]]
    directions, layers = 1 + op.value("bidirectional"), op.value("num_layers")
    weights: list[fx.Node] = op.value("params")
    each = len(weights) // (layers * directions)
    projected = each % 2 == 1
    # With a projection, the first state (h) is narrower than the second (c); otherwise all have one width.
    emitted, inner = states[0][-1], states[-1][-1]
    op.tie(*(state[-1] for state in (states[::2] if projected else states)))
    op.tie(*(state[-1] for state in states[1::2]))
    op.join(out[-1], [emitted] * directions)
    op.lock(*x[:-1], *out[:-1], why="works along the sequence")
    for cell in range(layers * directions):
        own = weights[cell * each : (cell + 1) * each]
        if projected:
            projection = own.pop()
            op.tie_each(op.of(projection), [emitted, inner])
            op.consumes(inner, projection, 1)
            op.macs("matmul", *x[:-1], emitted, inner)
        _cell(op, own, x[:-1], x[-1] if cell < directions else out[-1], emitted, inner)


@couples("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def recurrent_cell(op: Op) -> None:
    x, hidden = op["input"], op.output[-1]
    op.tie_each(*_states(op), *op.outputs)
    op.tie_each(x[:-1], op.output[:-1])
    weights = [op.value(name) for name in ("w_ih", "w_hh", "b_ih", "b_hh")]
    _cell(op, [node for node in weights if node is not None], x[:-1], x[-1], hidden, hidden)


def _states(op: Op) -> list[Axes]:
    given = op.value("hx")
    return [op.of(node) for node in (given if isinstance(given, list | tuple) else [given])]


def _cell(op: Op, weights: list[fx.Node], steps: Axes, features: Axis, emitted: Axis, inner: Axis) -> None:
    gates = op.of(weights[0])[0]
    op.tie(*(op.of(node)[0] for node in weights))
    op.product(gates, op.fixed(gates.size // inner.size), inner)
    op.produces(weights[0], inner)
    for weight, read in zip(weights, (features, emitted), strict=False):
        op.tie(op.of(weight)[1], read)
        op.consumes(read, weight, 1)
        op.macs("matmul", *steps, gates, read)
