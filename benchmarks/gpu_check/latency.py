"""Each way of timing: its file must compute the model, and give a latency."""

import torch

from benchmarks.gpu_check import Setting, Skipped, require
from benchmarks.gpu_check.jobs import Finding
from benchmarks.gpu_check.kernels import cutter_for
from benchmarks.gpu_check.models import ResNet
from prunery.errors import InputError
from pruning.cuda import without_tf32
from pruning.runtimes import runtimes
from pruning.runtimes.base import Source
from pruning.timers import LocalTimer
from pruning.timing.clock import Length
from search.steps.stopwatch import Stopwatch

_TOLERANCE = {"float32": 1e-2, "float16": 2e-2, "bfloat16": 1e-1}
"""Of the outputs' norm. float32 may be TF32."""


def eager(setting: Setting) -> Finding:
    return _time(setting, "torch", ["bfloat16"] if setting.is_quick else ["float32", "float16", "bfloat16"])


def onnx_runtime(setting: Setting) -> Finding:
    return _time(setting, "onnxruntime", ["float32", "float16"])


def inductor(setting: Setting) -> Finding:
    if remedy := runtimes()["inductor"].missing():
        raise Skipped(remedy)
    return _time(setting, "inductor", ["bfloat16" if setting.device == "cpu" else "float16"])


@torch.no_grad()
def _time(setting: Setting, name: str, dtypes: list[str]) -> Finding:
    """Against eager float32, so that each mode takes only one build."""
    torch.manual_seed(0)
    images = torch.randn(*((4, 3, 32, 32) if setting.device == "cpu" else (32, 3, 224, 224)))
    model = ResNet((1,), 16 if setting.device == "cpu" else 64, 10).calibrated(images[:4])
    analysis = cutter_for(model, images, setting.folder, setting.device).analysis
    source = Source(analysis.network, [images], analysis.ledger.layers)
    with without_tf32():
        (expected,) = source.network(images.to(setting.device))
    plain, figures = runtimes()["torch"](setting.device).draft(source), {}
    for dtype in dtypes:
        runtime = runtimes()[name](setting.device, 1, dtype)
        try:
            artifact = runtime.compile(source)
        except InputError as error:
            if error.code != "no_cuda":
                raise
            raise Skipped(f"Refused, and not timed on the CPU in its place: {error.detail}") from error
        (outputs,) = artifact(images.to(setting.device))
        error = float((outputs - expected).norm() / expected.norm())
        require(error < _TOLERANCE[dtype], f"In {dtype} its outputs are {error:.1%} off.")
        require(dtype == "float32" or error > 1e-6, f"It was asked for {dtype}, but did not round.")
        timing = Stopwatch(source, LocalTimer(runtime), setting.folder / "dense").compare(
            plain, artifact, Length(0.3, 6)
        )
        figures[dtype] = {"error": error, **timing.model_dump(include={"latency_ms", "speedup", "tf32"})}
    times = ", ".join(f"{dtype} {found['latency_ms']:.3g} ms" for dtype, found in figures.items())
    return f"Batch {len(images)}: {times}.", figures
