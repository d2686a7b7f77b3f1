"""OpenVINO, with NNCF for int8. Both are an extra."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prunery.errors import InputError, PruneryError
from pruning.plan import DYNAMIC_INT8, STATIC_INT8
from pruning.runtimes.base import Artifact, Runtime, Source

if TYPE_CHECKING:
    from torch import Tensor

    from pruning.graph.network import Signature
    from pruning.onnx.selection import Selection

_WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Gather")
_CONVOLUTIONS = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData")
_OTHER_PRODUCTS = ("Einsum", "ScaledDotProductAttention", "LSTMSequence", "GRUSequence", "RNNSequence")
_PRECISION = "INFERENCE_PRECISION_HINT"
_PROFILED_RUNS = 10
_TYPES = {"float32": "f32", "bfloat16": "bf16"}


def import_without_telemetry(name: str) -> Any:
    """OpenVINO and NNCF report their use when imported, unless their telemetry package cannot be imported."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_module(name)


class OpenVino(Runtime):
    name = "openvino"
    shipped = "model.xml"
    companions = ("model.bin",)
    devices = ("cpu",)
    dtypes = ("float32", "bfloat16")
    schemes = (STATIC_INT8, DYNAMIC_INT8)
    full_range_schemes = (DYNAMIC_INT8,)

    @classmethod
    def missing(cls) -> str | None:
        is_installed = find_spec("openvino") and find_spec("nncf")
        return None if is_installed else 'Install Prunery with its openvino extra: pip install ".[openvino]".'

    def build(self, source: Source, folder: Path) -> list[str]:
        from prunery._export import first_lines
        from pruning.onnx.export import to_onnx
        from pruning.onnx.files import save
        from pruning.onnx.selection import select_nodes

        openvino = import_without_telemetry("openvino")
        source = source.as_original()
        exported = to_onnx(source.network, source.inputs, source.layers, source.is_draft)
        selection = select_nodes(exported, source.scheme, _WEIGHTED if source.scheme.rounds else ())
        with tempfile.TemporaryDirectory() as scratch:
            save(exported, Path(scratch) / "model.onnx")
            try:
                model = openvino.Core().read_model(Path(scratch) / "model.onnx")
            except RuntimeError as error:
                detail = f"OpenVINO cannot convert the model: {str(error).strip().splitlines()[-1][:300]}"
                raise PruneryError("openvino_unsupported", detail, "Choose the runtime onnxruntime.") from error
            if source.scheme.rounds:
                try:
                    model = _quantise(model, source, selection)
                except Exception as error:  # NNCF's errors share no base class.
                    detail = f"NNCF cannot quantise the model: {first_lines(error)}"
                    raise PruneryError("int8_unsupported", detail, "Choose precision float.") from error
            # The documented loading lines pass these on. The CPU plugin does not read this one by itself.
            model.set_rt_info(_TYPES[self.dtype], ["runtime_options", _PRECISION])
            openvino.save_model(model, folder / self.shipped, compress_to_fp16=False)
        return selection.layer_names

    def load(self, folder: Path, signature: Signature) -> Artifact:
        compiled = self._compile(folder)
        request = compiled.create_infer_request()

        def bind(inputs: Sequence[Tensor]) -> Callable[[], Sequence[Any]]:
            feed = _feed(compiled, signature, inputs)
            return lambda: request.infer(feed, share_inputs=True).to_tuple()

        return Artifact(bind).by_row(signature)

    def layer_milliseconds(self, folder: Path, source: Source) -> dict[str, float]:
        from pruning.onnx.profiles import by_prefix

        compiled = self._compile(folder, PERF_COUNT=True)
        request = compiled.create_infer_request()
        for _ in range(_PROFILED_RUNS):
            request.infer(_feed(compiled, source.network.signature, source.as_original().inputs))
        times = ((entry.node_name, entry.real_time.total_seconds() * 1000) for entry in request.profiling_info)
        return by_prefix(times, {layer.name for layer in source.layers})

    def _compile(self, folder: Path, **more: Any) -> Any:
        # Pinning would hold the thread on one core, also for what this process does next.
        settings = {"INFERENCE_NUM_THREADS": self.threads, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        # Left to itself, OpenVINO computes in the lowest precision that the processor has.
        settings[_PRECISION] = _TYPES[self.dtype]
        core = import_without_telemetry("openvino").Core()
        if self.dtype == "bfloat16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            detail = "OpenVINO cannot compute in bfloat16 on this worker's processor."
            raise InputError("dtype_unsupported", detail, "Choose the dtype float32.")
        return core.compile_model(folder / self.shipped, "CPU", settings | more)


def _quantise(model: Any, source: Source, selection: Selection) -> Any:
    nncf, scheme = import_without_telemetry("nncf"), source.scheme
    nncf.set_log_level(logging.ERROR)
    # OpenVINO splits some nodes into several, whose names start with the original's.
    patterns = [f"^{re.escape(node.name or '')}(/.*)?$" for node in selection.protected]
    with contextlib.redirect_stdout(io.StringIO()):  # Progress bars.
        if not scheme.needs_calibration:
            # With int8 weights, the CPU plugin quantises the activations in each call where that is faster.
            return nncf.compress_weights(model, ignored_scope=nncf.IgnoredScope(patterns=patterns, validate=False))
        feeds = [_feed(model, source.network.signature, inputs) for inputs in source.calibration]
        has_convolutions = any(node.op_type == "Conv" for node in selection.layers)
        return nncf.quantize(
            model,
            nncf.Dataset(feeds),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(feeds),
            model_type=None if has_convolutions else nncf.ModelType.TRANSFORMER,
            ignored_scope=nncf.IgnoredScope(names=_unbounded_products(model), patterns=patterns, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE,
                batchwise_statistics=False,
            ),
        )


def _unbounded_products(model: Any) -> list[str]:
    """Those that could overflow without VNNI, where pairs of products are added in 16 bits.

    That takes a right-hand side of 7 bits, which NNCF gives only to the stored weights of a convolution or a MatMul.
    """

    def is_unbounded(node: Any) -> bool:
        if node.get_type_name() not in ("MatMul", *_CONVOLUTIONS):
            return node.get_type_name() in _OTHER_PRODUCTS
        right = node.input_value(1).get_node()
        while right.get_type_name() in ("Convert", "Reshape"):
            right = right.input_value(0).get_node()
        return right.get_type_name() != "Constant"

    return [node.get_friendly_name() for node in model.get_ops() if is_unbounded(node)]


def _feed(model: Any, signature: Signature, inputs: Sequence[Tensor]) -> dict[str, Any]:
    from pruning.onnx.bfloat16 import widened

    used = {name for port in model.inputs for name in port.get_names()}
    pairs = zip(signature.inputs, inputs, strict=True)
    return {name: widened(tensor).cpu().contiguous().numpy() for name, tensor in pairs if name in used}
