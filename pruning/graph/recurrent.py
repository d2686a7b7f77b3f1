"""cuDNN wants a recurrent layer's weights in one block of memory, and otherwise copies them there in every call."""

from typing import Any, cast

import torch
from torch import fx, nn

from pruning.graph.arguments import argument

_MODES = {torch.ops.aten.lstm.input: "LSTM", torch.ops.aten.gru.input: "GRU", torch.ops.aten.rnn_tanh.input: "RNN_TANH"}
_MODES[torch.ops.aten.rnn_relu.input] = "RNN_RELU"


def flatten_recurrent_weights(module: fx.GraphModule) -> None:
    """In place. It does nothing to weights that are not on a card."""
    for node in (node for node in module.graph.nodes if node.target in _MODES):
        if (layer := as_layer(module, node)) and len({w.untyped_storage().data_ptr() for w in layer.parameters()}) > 1:
            layer.flatten_parameters()


def as_layer(module: fx.GraphModule, node: fx.Node) -> nn.RNNBase | None:
    """torch's own layer around this call's very weights. None if the graph computes them."""
    parameters, reads = dict(module.named_parameters(remove_duplicate=False)), argument(node, "params")
    if not all(read.op == "get_attr" and read.target in parameters for read in reads):
        return None
    weights, mode = [parameters[read.target] for read in reads], _MODES[cast(Any, node.target)]
    hidden = len(weights[0]) // {"LSTM": 4, "GRU": 3}.get(mode, 1)
    settings = {name: argument(node, name) for name in ("num_layers", "bidirectional", "batch_first")}
    settings |= {"bias": argument(node, "has_biases"), "proj_size": weights[1].shape[1] % hidden}
    layer = nn.RNNBase(mode, weights[0].shape[1], hidden, **settings, device="meta")
    for (name, _), weight in zip(list(layer.named_parameters()), weights, strict=True):
        setattr(layer, name, weight)
    return layer
