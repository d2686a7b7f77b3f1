"""The runtimes that latency can be measured in."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from prunery.errors import InputError
from pruning.archive.onnx import to_onnx
from pruning.graph.network import Network
from pruning.options import LatencyOptions

Call = Callable[[], object]
Runtime = Callable[[Network, Sequence[Tensor], LatencyOptions, str], Call]
RUNTIMES: dict[str, Runtime] = {}


def runtime(name: str) -> Callable[[Runtime], Runtime]:
    return lambda function: RUNTIMES.setdefault(name, function)


@runtime("torch")
def in_torch(network: Network, inputs: Sequence[Tensor], options: LatencyOptions, device: str) -> Call:
    placed = network if network.device == torch.device(device) else network.to(device)
    moved = [tensor.to(device) for tensor in inputs]
    return lambda: placed(*moved)


@runtime("onnxruntime")
def in_onnxruntime(network: Network, inputs: Sequence[Tensor], options: LatencyOptions, device: str) -> Call:
    inputs = [tensor.cpu() for tensor in inputs]
    model = to_onnx(network if network.device.type == "cpu" else network.to("cpu"), tuple(inputs))
    return onnx_call(
        open_session(model, options.threads, device), dict(zip(network.signature.inputs, inputs, strict=True))
    )


def open_session(model: bytes, threads: int, device: str = "cpu") -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.inter_op_num_threads, settings.log_severity_level = threads, 1, 3
    # Two sessions take turns, so the idle one's threads must not keep spinning.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    provider: Any = "CPUExecutionProvider"
    if device.startswith("cuda"):
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise InputError(
                "no_cuda",
                "This worker's ONNX Runtime cannot use CUDA.",
                "Install onnxruntime-gpu on the worker, or measure latency in torch or on the CPU.",
            )
        provider = ("CUDAExecutionProvider", {"device_id": torch.device(device).index or 0})
    return onnxruntime.InferenceSession(model, settings, providers=[provider])


def onnx_call(session: Any, inputs: dict[str, Tensor]) -> Callable[[], list]:
    feed = {entry.name: inputs[entry.name].cpu().contiguous().numpy() for entry in session.get_inputs()}
    return lambda: session.run(None, feed)
