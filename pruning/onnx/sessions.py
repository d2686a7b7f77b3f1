"""Running an ONNX model in ONNX Runtime."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from prunery._export import first_lines
from prunery.errors import PruneryError
from pruning.onnx.bfloat16 import widened
from pruning.onnx.cuda_sessions import open_on_cuda


def open_session(
    model: Path, threads: int, device: str = "cpu", optimise: bool = True, profile: Path | None = None
) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.inter_op_num_threads, settings.log_severity_level = threads, 1, 4
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile:
        settings.enable_profiling, settings.profile_file_prefix = True, str(profile)
    # Two sessions take turns, so the idle one's threads must not keep spinning.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        if device.startswith("cuda"):
            return open_on_cuda(model, settings, device)
        return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    except PruneryError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        detail = f"ONNX Runtime cannot load the model: {first_lines(error)}"
        raise PruneryError("onnx_unsupported", detail, "Choose the runtime torch.") from error


def bind(session: Any, inputs: Mapping[str, Tensor]) -> Callable[[], list]:
    feed = {entry.name: widened(inputs[entry.name]).cpu().contiguous().numpy() for entry in session.get_inputs()}
    return lambda: session.run(None, feed)
