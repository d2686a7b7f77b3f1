"""An ONNX model in float16, by ONNX Runtime's own converter."""

import tempfile
import warnings
from pathlib import Path

import onnx_ir as ir

from pruning.onnx.files import write


def to_float16(model: ir.Model) -> ir.Model:
    """Its inputs and outputs stay float32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    # Only from a file can it infer the shapes of a model over 2 GB.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        write(model, Path(folder) / "model.onnx")
        converted = ir.from_proto(convert_float_to_float16(str(Path(folder) / "model.onnx"), keep_io_types=True))
    # The converter appends its casts to the end of the graph.
    converted.graph.sort()
    return converted
