"""ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pruning.runtimes.base import Artifact, Runtime

if TYPE_CHECKING:
    from torch import Tensor

    from pruning.graph.network import Network, Signature


class OnnxRuntime(Runtime):
    name = "onnxruntime"
    shipped = "model.onnx"

    def build(self, network: Network, inputs: Sequence[Tensor], folder: Path) -> None:
        from pruning.onnx.export import to_onnx

        (folder / self.shipped).write_bytes(to_onnx(network, inputs))

    def load(self, folder: Path, signature: Signature) -> Artifact:
        from pruning.onnx.sessions import bind, open_session

        session = open_session(folder / self.shipped, self.threads, self.device)
        return Artifact(lambda inputs: bind(session, dict(zip(signature.inputs, inputs, strict=True))))
