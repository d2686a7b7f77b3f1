"""Fewer passes over the activations, which on a CPU take a third of a narrow convolutional network's step."""

import math
import operator

import torch
from torch import Tensor, fx

from pruning.graph.arguments import argument, operator_name, set_argument

aten = torch.ops.aten
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
_USUAL_BATCH = 8


def fuse(graph: fx.Graph) -> None:
    """Changes the graph in place. Its outputs and gradients stay the same, and so do the tensors that it reads."""
    for node in graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        if _can_fold(node):
            _fold(node)
    for node in graph.find_nodes(op="call_function", target=aten.relu.default):
        # Neither a sum nor a convolution needs its own result to go backwards.
        if _only_feeds(node.all_input_nodes[0], (*_CONVOLUTIONS, "add")):
            node.target = aten.relu_.default


def folded_weights(
    weight: Tensor, bias: Tensor | None, gain: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Of the one convolution that does the work of a convolution and a frozen batch norm."""
    scale = gain * (variance + eps).rsqrt()
    offset = mean if bias is None else mean - bias
    return weight * scale.view(-1, *[1] * (weight.ndim - 1)), shift - offset * scale


def _only_feeds(node: fx.Node, operators: tuple[str, ...]) -> bool:
    return node.op == "call_function" and operator_name(node) in operators and len(node.users) == 1


def _can_fold(norm: fx.Node) -> bool:
    """Folding is done again at each step, so it only pays where the weight is smaller than the activations."""
    conv = norm.all_input_nodes[0]
    if argument(norm, "training") or not _only_feeds(conv, _CONVOLUTIONS):
        return False
    tensors = [argument(conv, "weight"), *(argument(norm, name) for name in _NORM_TENSORS)]
    if not all(tensor and tensor.op == "get_attr" and "info" in tensor.meta for tensor in tensors):
        return False
    weight, output = tensors[0].meta["info"], conv.meta.get("info")
    if not output or len(output.shape) != len(weight.shape):
        return False
    is_float = all(tensor.meta["info"].dtype == torch.float32 for tensor in tensors)
    return is_float and math.prod(weight.sizes[1:]) <= _USUAL_BATCH * math.prod(output.sizes[2:])


def _fold(norm: fx.Node) -> None:
    graph, conv = norm.graph, norm.all_input_nodes[0]
    with graph.inserting_before(conv):
        own = (graph.node_copy(argument(norm, name)) for name in _NORM_TENSORS)
        arguments = argument(conv, "weight"), argument(conv, "bias"), *own, argument(norm, "eps")
        folded = graph.call_function(folded_weights, arguments)
        for place, name in enumerate(("weight", "bias")):
            set_argument(conv, name, graph.call_function(operator.getitem, (folded, place)))
    norm.replace_all_uses_with(conv)
    graph.erase_node(norm)
