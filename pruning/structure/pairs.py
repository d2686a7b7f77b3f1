"""Replacing a layer by a pair of thinner ones. The second keeps the layer's node and tensors, and the first is new."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from pruning.graph.arguments import argument, set_argument
from pruning.graph.ledger import Layer
from pruning.graph.network import Network, TensorInfo, like
from pruning.structure.analysis import Analysis

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv2d.default, aten.conv2d.padding)


@dataclass(frozen=True)
class Splittable:
    """A linear layer counts as a 1 x 1 convolution. The first half takes the kernel's rows, the second its columns."""

    layer: Layer
    module: str | None
    """Torch's own layer that makes the call. None where other code applies the weights, as an attention's does."""
    outputs: int
    inputs: int
    rows: int = 1
    columns: int = 1
    stride: int = 1
    """How many of the first half's outputs there are for each of the second's."""

    @property
    def full_rank(self) -> int:
        return min(self.inputs * self.rows, self.outputs * self.columns)

    @property
    def shares(self) -> tuple[float, float]:
        """What one rank costs in each half, as shares of the layer's weights."""
        return 1 / (self.outputs * self.columns), 1 / (self.inputs * self.rows)

    @property
    def first_weight(self) -> str:
        return f"{self.module}.first.weight" if self.module else f"{self.layer.weight}_first"

    @property
    def first_node(self) -> str:
        return f"{self.layer.node}_first"


def splittable_layers(analysis: Analysis) -> list[Splittable]:
    """Linear layers whose weights nothing else reads, and torch's own ungrouped `Conv2d`."""
    nodes, tensors, found = {node.name: node for node in analysis.network.graph.nodes}, analysis.network.tensors, []
    for layer in analysis.layers:
        node, module = nodes[layer.node], layer.weight.removesuffix(".weight")
        is_called = node.meta.get("torch_layer") and node.meta.get("module") == module
        is_convolution = node.target in _CONVOLUTIONS and argument(node, "groups") == 1
        if not (node.target is aten.linear.default or (is_convolution and is_called)):
            continue
        weight = argument(node, "weight")
        if weight.op == "get_attr" and sum(tensor is tensors[layer.weight] for tensor in tensors.values()) == 1:
            shape = tensors[layer.weight].shape
            stride = _pair(argument(node, "stride"))[1] if math.prod(shape[3:]) > 1 else 1
            outputs, inputs, rows, columns = (*shape, 1, 1)[:4]
            found.append(Splittable(layer, module if is_called else None, outputs, inputs, rows, columns, stride))
    return found


def first_half_names(weight: str) -> tuple[str, str]:
    """One of these is that of the first half's weights, if the layer with this `weight` has been split."""
    return f"{weight.removesuffix('weight')}first.weight", f"{weight}_first"


def with_pairs(network: Network, ranks: Mapping[Splittable, int]) -> Network:
    """The pairs' weights are slices of the layers', and still have to be fitted. Other tensors are shared."""
    graph, tensors = network.copy_graph(), network.tensors
    nodes = {node.name: node for node in graph.nodes}
    for split, rank in ranks.items():
        node, weight = nodes[split.layer.node], tensors[split.layer.weight]
        first = weight.detach()[torch.arange(rank) % len(weight)]
        second = weight.detach()[:, torch.arange(rank) % weight.shape[1]]
        if weight.ndim == 4:
            first, second = first[..., :1], second[:, :, :1]
        tensors[split.first_weight] = like(weight, first.clone(memory_format=torch.contiguous_format))
        tensors[split.layer.weight] = like(weight, second.clone(memory_format=torch.contiguous_format))
        with graph.inserting_before(node):
            read = graph.create_node("get_attr", split.first_weight, name=f"{split.first_node}_weight")
            arguments = (node.args[0], read, None, *node.args[3:])
            before = graph.create_node("call_function", node.target, arguments, node.kwargs, split.first_node)
        before.meta, read.meta["info"] = dict(node.meta), TensorInfo(tuple(first.shape), first.dtype)
        node.update_arg(0, before)
        if weight.ndim == 4:
            _share_geometry(before, node, split.columns > 1)
    return Network.build(graph, tensors, network.signature, network.extras)


def as_matrix(weight: Tensor) -> Tensor:
    """[outputs, the kernel's columns, inputs times the kernel's rows]"""
    return weight[:, None] if weight.ndim == 2 else weight.permute(0, 3, 1, 2).flatten(2)


def _share_geometry(first: fx.Node, second: fx.Node, has_columns: bool) -> None:
    """Where the kernel has one column, the first half does all of the striding and padding."""
    for name, neutral in (("stride", 1), ("padding", 0), ("dilation", 1)):
        if not isinstance(value := argument(second, name), str):
            down, across = _pair(value, neutral)
            set_argument(first, name, [down, neutral if has_columns else across])
            set_argument(second, name, [neutral, across if has_columns else neutral])


def _pair(value: int | list[int] | None, default: int = 1) -> list[int]:
    values = list(value) if isinstance(value, list | tuple) else [value or default]
    return values * 2 if len(values) == 1 else values
