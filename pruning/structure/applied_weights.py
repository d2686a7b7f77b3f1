"""Parameters as the layers apply them, after a pruning mask or a weight norm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from pruning.graph.arguments import operator_name
from pruning.graph.network import Network, like

_RESCALING = ("to", "_to_copy", "mul", "div", "where", "masked_fill", "_weight_norm")


@torch.no_grad()
def applied_weights(network: Network) -> dict[str, Tensor]:
    """The network's tensors by name, each parameter with the values that it has where it meets the data."""
    tensors = network.tensors
    values: dict[fx.Node, Tensor] = {}
    origins: dict[fx.Node, str] = {}
    for node in network.graph.nodes:
        if node.op == "get_attr":
            values[node] = tensors[node.target]
            if isinstance(values[node], nn.Parameter) and values[node].ndim > 1:
                origins[node] = node.target
        elif operator_name(node) in _RESCALING and all(source in values for source in node.all_input_nodes):
            function: Callable[..., Tensor] = node.target
            call: Any = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = function(*call[0], **call[1])
            for source in node.all_input_nodes:
                if source in origins and len(source.users) == 1 and values[source].shape == values[node].shape:
                    name = origins[node] = origins[source]
                    tensors[name] = like(tensors[name], values[node])
    return tensors
