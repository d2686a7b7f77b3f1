"""Writing an ONNX model to disk."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass, RemoveUnusedNodesPass

MAX_INLINE_BYTES = 2 * 10**9
"""One protobuf message holds 2^31 bytes, the graph included."""
_LEAST_SHARED = 1024


def save(model: ir.Model, path: Path) -> None:
    """Write a model to ship, with tied weights stored once. Changes the model."""
    DeduplicateHashedInitializersPass()(model)
    for copy, original in transposed_pairs(model):
        node = ir.node("Transpose", [original], {"perm": [1, 0]}, name=f"{copy.name}/Transpose")
        node.outputs[0].name = f"{copy.name}/transposed"
        model.graph.insert_before(model.graph[0], node)
        ir.convenience.replace_all_uses_with(copy, node.outputs[0])
    RemoveUnusedNodesPass()(model)
    write(model, path)


def write(model: ir.Model, path: Path) -> None:
    """The weights of a large model go into a second file, whose name ends in `.data`."""
    ir.save(model, path, external_data=f"{path.name}.data" if is_large(model) else None)


def is_large(model: ir.Model) -> bool:
    return (
        sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
        > MAX_INLINE_BYTES
    )


def transposed_pairs(model: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    """Each matrix that is the transpose of an embedding table, with that table. Exporters copy tied weights so."""
    stored = [(value, tensor) for value in model.graph.initializers.values() if (tensor := value.const_value)]
    matrices = [(value, tensor) for value, tensor in stored if len(tensor.shape) == 2 and tensor.size >= _LEAST_SHARED]
    tables = [(value, tensor) for value, tensor in matrices if any(n.op_type == "Gather" for n in value.consumers())]
    return [
        (copy, table)
        for table, rows in tables
        for copy, columns in matrices
        if copy is not table
        and list(columns.shape) == list(rows.shape)[::-1]
        and np.array_equal(columns.numpy(), rows.numpy().T)
    ]
