"""ONNX Runtime on a GPU. Left to itself it falls back to the CPU, whose timings would then pass for the card's."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prunery._export import first_lines
from prunery.errors import InputError
from pruning.out_of_memory import raise_if_out_of_memory
from pruning.skips import note_skip

_CUDA = "CUDAExecutionProvider"
_HEAVY = {"Conv", "ConvTranspose", "FusedConv", "MatMul", "FusedMatMul", "Gemm", "FusedGemm", "LSTM", "GRU", "RNN"}
"""Operators on sizes run on the CPU by design. These should not."""
_REMEDY = (
    "On the worker, run `pip uninstall onnxruntime` and install the onnxruntime-gpu that is built for torch's CUDA. "
    "Or measure latency in torch, or on the CPU."
)


def open_on_cuda(model: Path, settings: Any, device: str) -> Any:
    import onnxruntime

    if _CUDA not in onnxruntime.get_available_providers():
        raise InputError("no_cuda", "This worker's ONNX Runtime was built without CUDA.", _REMEDY)
    # It finds CUDA's libraries in the packages that torch brought.
    onnxruntime.preload_dlls()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    provider = (_CUDA, {"device_id": torch.device(device).index or 0})
    try:
        session = onnxruntime.InferenceSession(model, settings, providers=[provider], enable_fallback=False)
    except (RuntimeError, ValueError) as error:
        raise_if_out_of_memory(error)
        raise InputError("no_cuda", f"ONNX Runtime cannot start CUDA: {first_lines(error)}", _REMEDY) from error
    if session.get_providers()[0] != _CUDA:
        detail = "ONNX Runtime could not load CUDA's libraries and fell back to the CPU, so it cannot time the GPU."
        raise InputError("no_cuda", detail, _REMEDY)
    parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != _CUDA]
    if left := sorted({node.op_type for part in parts for node in part.get_nodes()} & _HEAVY):
        note_skip(f"ONNX Runtime runs some {', '.join(left)} layers on the CPU, and the latency includes them.")
    return session


def bind_buffers(session: Any, inputs: Mapping[str, Tensor], device: str) -> Callable[[], list]:
    """Inputs and outputs stay on the device, so no copy to or from the host is timed. It gives `OrtValue`s."""
    import onnxruntime

    place, binding = (torch.device(device).type, torch.device(device).index or 0), session.io_binding()
    values = {
        entry.name: onnxruntime.OrtValue.ortvalue_from_numpy(inputs[entry.name].cpu().contiguous().numpy(), *place)
        for entry in session.get_inputs()
    }
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for entry in session.get_outputs():
        binding.bind_output(entry.name, *place)
    binding.synchronize_inputs()

    def run(_alive: object = values) -> list:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return binding.get_outputs()

    return run
