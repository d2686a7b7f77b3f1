"""Finding the layers in an ONNX graph, and giving them the names that they have in the model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher

import onnx_ir as ir

from pruning.graph.ledger import Layer
from pruning.graph.network import Network
from pruning.structure.pairs import first_half_names

_WEIGHT_INPUT = {"Conv": 1, "ConvTranspose": 1, "MatMul": 1, "Gemm": 1, "Gather": 0, "LSTM": 1, "GRU": 1, "RNN": 1}
_AGAIN = "@"


def weight_of(node: ir.Node) -> ir.TensorProtocol | None:
    """The stored weights of a layer. None for any other node."""
    value = node.inputs[_WEIGHT_INPUT[node.op_type]] if node.op_type in _WEIGHT_INPUT else None
    while value is not None and (source := value.producer()) and source.op_type in ("Transpose", "Identity"):
        value = source.inputs[0]
    tensor = value.const_value if value is not None and value.is_initializer() else None
    return tensor if tensor is not None and len(tensor.shape) > 1 and tensor.dtype.is_floating_point() else None


def layer_name(node: ir.Node) -> str:
    return (node.name or "").partition(_AGAIN)[0]


def name_layers(model: ir.Model, network: Network, layers: Sequence[Layer]) -> None:
    """Exporters fold and transpose weights and lose their names, but keep their order and their sizes."""
    present, tensors = {node.name for node in network.graph.nodes}, network.tensors
    ours = []
    for layer in (layer for layer in layers if layer.node in present):
        # Both halves of a factorised layer go by its name.
        ours += [*(replace(layer, weight=half) for half in first_half_names(layer.weight) if half in tensors), layer]
    theirs = [(node, weight) for node in model.graph if (weight := weight_of(node)) is not None]
    matcher = SequenceMatcher(
        a=[_sizes(tensors[layer.weight].shape) for layer in ours],
        b=[_sizes(weight.shape.numpy()) for _, weight in theirs],
        autojunk=False,
    )
    calls = Counter[str]()
    for first, second, count in matcher.get_matching_blocks():
        for layer, (node, _) in zip(ours[first : first + count], theirs[second:], strict=False):
            calls[layer.name] += 1
            node.name = layer.name if calls[layer.name] == 1 else f"{layer.name}{_AGAIN}{calls[layer.name]}"


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size > 1))
