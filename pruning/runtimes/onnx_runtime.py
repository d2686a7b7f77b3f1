"""ONNX Runtime."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pruning.plan import DYNAMIC_INT8, STATIC_INT8
from pruning.runtimes.base import Artifact, Runtime, Source

if TYPE_CHECKING:
    from pruning.graph.network import Signature


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    shipped = "model.onnx"
    companions = ("model.onnx.data",)
    dtypes = ("float32", "float16")
    schemes = (STATIC_INT8, DYNAMIC_INT8)

    def build(self, source: Source, folder: Path) -> list[str]:
        import onnx_ir as ir

        from pruning.onnx.bfloat16 import has_bfloat16
        from pruning.onnx.export import to_onnx
        from pruning.onnx.files import save
        from pruning.onnx.half import to_float16
        from pruning.onnx.quantise import quantise

        source = source.as_original()
        fuses = (self.device, self.dtype) == ("cpu", "float32")
        if source.in_float and source.scheme.rounds and not has_bfloat16(source.network):
            model = ir.external_data.load_to_model(ir.load(source.in_float / self.shipped))
        else:
            model = to_onnx(source.network, source.inputs, source.layers, source.is_draft, fuses)
        if source.scheme.rounds:
            return quantise(model, source.scheme, source.calibration, folder / self.shipped)
        if self.dtype == "float16":
            save(to_float16(model), folder / self.shipped)
        else:
            save(model, folder / self.shipped, has_bfloat16(source.network))
        return []

    def load(self, folder: Path, signature: Signature) -> Artifact:
        from pruning.onnx.cuda_sessions import bind_buffers
        from pruning.onnx.sessions import bind, open_session

        session = open_session(folder / self.shipped, self.threads, self.device)
        if self.device == "cpu":
            loaded = Artifact(lambda inputs: bind(session, dict(zip(signature.inputs, inputs, strict=True))))
            return loaded.by_row(signature)
        return Artifact(
            lambda inputs: bind_buffers(session, dict(zip(signature.inputs, inputs, strict=True)), self.device),
            lambda outputs: [output.numpy() for output in outputs],
        ).by_row(signature)

    def layer_milliseconds(self, folder: Path, source: Source) -> dict[str, float]:
        from pruning.onnx.profiles import layer_milliseconds

        inputs = dict(zip(source.network.signature.inputs, source.as_original().inputs, strict=True))
        return {} if self.is_on_card else layer_milliseconds(folder / self.shipped, inputs, self.threads)

    def tf32(self) -> list[str]:
        from pruning.cuda import has_tf32

        return ["convolutions", "recurrent layers", "matrix products"] if has_tf32(self.device) else []
