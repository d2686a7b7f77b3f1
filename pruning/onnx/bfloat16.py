"""A model in bfloat16. ONNX Runtime has few kernels for that type, so the file computes in float32."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, fx

from pruning.graph.network import Network, TensorInfo
from pruning.onnx.layers import weight_of


def has_bfloat16(network: Network) -> bool:
    return any(tensor.dtype == torch.bfloat16 for tensor in network.tensors.values())


def widened(value: Any) -> Any:
    """A tensor, its description or a type, with float32 for bfloat16. Anything else stays as it is."""
    if isinstance(value, Tensor | TensorInfo) and value.dtype == torch.bfloat16:
        return value.float() if isinstance(value, Tensor) else replace(value, dtype=torch.float32)
    return torch.float32 if value is torch.bfloat16 else value


def in_float32(network: Network) -> Network:
    graph, signature = network.copy_graph(), network.signature
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), widened)
        if "info" in node.meta:
            node.meta["info"] = fx.node.map_aggregate(node.meta["info"], widened)
    inputs, outputs = ({name: widened(x) for name, x in side.items()} for side in (signature.inputs, signature.outputs))
    return replace(network.map_tensors(widened, graph), signature=replace(signature, inputs=inputs, outputs=outputs))


def store_in_bfloat16(model: ir.Model) -> None:
    """Keep the layers' weights as small as they came. ONNX Runtime casts them once, as it loads the file."""
    weights = {id(weight) for node in model.graph if (weight := weight_of(node)) is not None}
    for value in list(model.graph.initializers.values()):
        if (tensor := value.const_value) is None or id(tensor) not in weights or tensor.dtype != ir.DataType.FLOAT:
            continue
        cast = ir.node("Cast", [None], {"to": ir.DataType.FLOAT}, name=f"{value.name}/Cast")
        cast.outputs[0].name = f"{value.name}/float32"
        ir.convenience.replace_all_uses_with(value, cast.outputs[0])
        cast.replace_input_with(0, value)
        model.graph.insert_before(model.graph[0], cast)
        narrow = np.asarray(tensor.numpy(), ir.DataType.BFLOAT16.numpy())
        value.const_value, value.dtype = ir.tensor(narrow, name=value.name), ir.DataType.BFLOAT16
