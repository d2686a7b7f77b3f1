"""Writing an ONNX model to disk."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass, RemoveUnusedNodesPass

from pruning.onnx.bfloat16 import store_in_bfloat16

MAX_INLINE_BYTES = 2 * 10**9
"""One protobuf message holds 2^31 bytes, the graph included."""
_LEAST_SHARED = 1024


def save(model: ir.Model, path: Path, in_bfloat16: bool = False) -> None:
    """Write a model to ship, with tied weights stored once. Changes the model."""
    DeduplicateHashedInitializersPass()(model)
    for copy, original in transposed_pairs(model):
        node = ir.node("Transpose", [original], {"perm": [1, 0]}, name=f"{copy.name}/Transpose")
        node.outputs[0].name = f"{copy.name}/transposed"
        model.graph.insert_before(model.graph[0], node)
        ir.convenience.replace_all_uses_with(copy, node.outputs[0])
    RemoveUnusedNodesPass()(model)
    if "imgsz" in model.metadata_props:
        # Ultralytics takes a named batch axis for a sign that images may have any size.
        _unname_axes(model)
    if in_bfloat16:
        store_in_bfloat16(model)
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


def _unname_axes(model: ir.Model) -> None:
    """They stay dynamic. ONNX Runtime would infer an output's names again from any value that has them."""
    for value in (*model.graph.inputs, *(output for node in model.graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
