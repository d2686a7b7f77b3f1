"""Which nodes of an ONNX graph a precision quantises."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from pruning.onnx.layers import layer_name, weight_of
from pruning.plan import Scheme

# These run in int8 between int8 convolutions, which saves converting there and back.
_JOINS = ("Add", "Mul", "Concat")
_PASSES = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize", "Pad")
_VIEWS = ("Split", "Slice", "Reshape", "Flatten", "Transpose")


@dataclass(frozen=True)
class Selection:
    layers: list[ir.Node]
    between: list[ir.Node]
    """The nodes without weights that run in int8 too."""
    protected: list[ir.Node]
    """What no quantiser may touch: the float layers, and all that follows the last layer."""

    @property
    def layer_names(self) -> list[str]:
        return list(dict.fromkeys(map(layer_name, self.layers)))


def select_nodes(model: ir.Model, scheme: Scheme, operators: Collection[str]) -> Selection:
    """`operators` are the kinds of layer that the quantiser takes.

    What follows the last layer stays float: it may join values of unlike ranges, as box decoding does.
    """
    weights = {node: weight for node in model.graph if (weight := weight_of(node)) is not None}
    inner: set[ir.Node] = set()
    for node in reversed(model.graph):
        if any(user in weights or user in inner for user in node.successors()):
            inner.add(node)

    selection, int8_values = Selection([], [], []), set[ir.Value | None]()
    for node in model.graph:
        if node in weights and layer_name(node) in scheme.float_layers:
            selection.protected.append(node)
        elif node in weights:
            if node.op_type in operators and weights[node].dtype == ir.DataType.FLOAT:
                selection.layers.append(node)
                int8_values.update(node.outputs if node.op_type == "Conv" else ())
        elif node not in inner:
            selection.protected.append(node)
        elif node.op_type in (*_JOINS, *_PASSES, *_VIEWS) and int8_values.issuperset(
            node.inputs if node.op_type in _JOINS else node.inputs[:1]
        ):
            selection.between.append(node)
            int8_values.update(node.outputs)
    return selection
