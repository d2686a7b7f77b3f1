"""Quantising an ONNX model with ONNX Runtime's own quantiser (Jacob and others 2018; Krishnamoorthi 2018)."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass, RemoveUnusedNodesPass
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static
from torch import Tensor

from prunery._export import first_lines
from prunery.errors import PruneryError
from pruning.onnx.files import is_large, save, transposed_pairs, write
from pruning.onnx.selection import Selection, select_nodes
from pruning.plan import Scheme

# Quantised dynamically, a convolution is slower than in float.
_LAYERS = {"static": ("Conv", "MatMul", "Gemm"), "dynamic": ("MatMul", "Gemm", "Gather", "LSTM")}


def quantise(model: ir.Model, scheme: Scheme, calibration: Sequence[Sequence[Tensor]], path: Path) -> list[str]:
    """Write the model with int8 layers and float inputs and outputs. Returns those layers. Changes the model."""
    _store_transposes(model)
    selection = select_nodes(model, scheme, _LAYERS[scheme.activations])
    if not selection.layers:
        save(model, path)
        return []
    names = selection.layer_names
    tied = _tied_tables(model, selection)
    nodes = [node for node in (*selection.layers, *selection.between) if node not in tied]
    with tempfile.TemporaryDirectory() as folder, _quietly():
        source, target = Path(folder) / "float.onnx", Path(folder) / "int8.onnx"
        # The dynamic quantiser transposes a Gemm's weights, and some releases then trip over their recorded shape.
        for weights in model.graph.initializers.values():
            weights.shape = weights.type = None
        write(model, source)
        settings = {
            # The dynamic quantiser first turns each Gemm into a MatMul of this name.
            "nodes_to_quantize": [name for node in nodes for name in (node.name, f"{node.name}_MatMul")],
            "op_types_to_quantize": sorted({"MatMul", *(node.op_type for node in nodes)}),
            "per_channel": True,
            # x86 without VNNI adds pairs of products in 16 bits. 2 * 255 * 64 fits them, and 2 * 255 * 127 does not.
            "reduce_range": True,
            "use_external_data_format": is_large(model),
        }
        try:
            if not scheme.needs_calibration:
                quantize_dynamic(source, target, **settings)
            else:
                # Only with unsigned activations does ONNX Runtime fuse every convolution on x86.
                quantize_static(
                    source,
                    target,
                    _Batches([value.name for value in model.graph.inputs], calibration),
                    activation_type=QuantType.QUInt8,
                    extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
                    **settings,
                )
        except Exception as error:  # The quantiser's errors share no base class.
            detail = f"ONNX Runtime cannot quantise the model: {first_lines(error)}"
            raise PruneryError("int8_unsupported", detail, "Choose precision float.") from error
        result = ir.external_data.load_to_model(ir.load(target))
        for node, matrix in tied.items():
            _look_up_in(result, matrix, next(other for other in result.graph if other.name == node.name))
        RemoveUnusedNodesPass()(result)
        save(result, path)
    return names


class _Batches(CalibrationDataReader):
    def __init__(self, names: Sequence[str | None], batches: Sequence[Sequence[Tensor]]) -> None:
        self._feeds = ({name: x.cpu().numpy() for name, x in zip(names, batch, strict=True)} for batch in batches)

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def _store_transposes(model: ir.Model) -> None:
    """The quantiser takes only a stored matrix for weights, and not the transpose of one."""
    IdentityEliminationPass()(model)
    for node in list(model.graph):
        if node.op_type == "Transpose" and (source := node.inputs[0]) and source.is_initializer():
            assert source.const_value is not None
            order = node.attributes.get_ints("perm")
            stored = _store(model, f"{node.outputs[0].name}/stored", source.const_value.numpy().transpose(order))
            ir.convenience.replace_all_uses_with(node.outputs[0], stored)
    RemoveUnusedNodesPass()(model)


def _tied_tables(model: ir.Model, selection: Selection) -> dict[ir.Node, str]:
    """Each look-up whose table is also the weights of an int8 MatMul, with the name of those weights."""
    return {
        node: str(matrix.name)
        for matrix, table in transposed_pairs(model)
        if all(user in selection.layers for user in matrix.consumers())
        for node in table.consumers()
        if node.op_type == "Gather" and not node.attributes.get_int("axis")
    }


def _look_up_in(model: ir.Model, matrix: str, gather: ir.Node) -> None:
    """Take an embedding's rows from the int8 matrix that it is tied to, so that the file holds them once."""
    weights, scales = (model.graph.initializers[f"{matrix}_{part}"] for part in ("quantized", "scale"))
    assert scales.const_value is not None
    column, ids = _store(model, f"{gather.name}/scales", scales.const_value.numpy()[:, None]), gather.inputs[1]
    tape = ir.tape.Tape()
    rows = tape.op("Gather", [tape.op("Transpose", [weights], {"perm": [1, 0]}), ids])
    values = tape.op("Mul", [tape.op("Cast", [rows], {"to": ir.DataType.FLOAT}), tape.op("Gather", [column, ids])])
    for position, node in enumerate(tape.nodes):
        node.name = node.outputs[0].name = f"{gather.name}/{position}"
    model.graph.insert_before(gather, tape.nodes)
    ir.convenience.replace_all_uses_with(gather.outputs[0], values)


def _store(model: ir.Model, name: str, array: np.ndarray) -> ir.Value:
    tensor = ir.tensor(np.ascontiguousarray(array), name=name)
    value = ir.Value(name=name, shape=ir.Shape(array.shape), type=ir.TensorType(tensor.dtype), const_value=tensor)
    model.graph.register_initializer(value)
    return value


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantiser gives advice through the root logger."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
