"""What each piece of code that only saves time gains: on ResNet-20, and for the layer norm on a small transformer.

python -m benchmarks.step --data DIR --models DIR

Each variant takes turns with the product as it is, and a figure is the median of the paired ratios of their times.
"""

import argparse
import math
import statistics
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

import prunery
from benchmarks.records import save
from benchmarks.workloads import Cifar
from pruning.archive.reader import read
from pruning.onnx.export import to_onnx
from pruning.plan import DYNAMIC_INT8
from pruning.probing import Prober
from pruning.runtimes.base import Source
from pruning.runtimes.onnx_runtime import OnnxRuntime
from pruning.training.distil import DistilConfig, distil
from pruning.training.recipe import TRAINED_NORMS
from search.local import LocalJob
from search.spec import JobSpec
from search.steps.context import StepContext

_TURNS, _STEPS = 5, 12
WITHOUT = {"the batch norm for narrow layers": ("pruning.training.teacher_student.fold_narrow_norms", lambda _: None)}


def ratio(other: Callable[[], float], ours: Callable[[], float], turns: int = _TURNS) -> float:
    return round(statistics.median(other() / ours() for _ in range(turns)), 2)


def fused_norm_ratio(folder: Path) -> float:
    layer, x = nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True).eval(), torch.randn(2, 64, 384)
    source, runtime = (
        Source(read(prunery.export(layer, (x,), folder / "layer.pt2")), [x], scheme=DYNAMIC_INT8),
        OnnxRuntime(),
    )
    with patch("pruning.onnx.export.keep_additions_apart"):
        fused = runtime.compile(source).bind([x])
    apart = runtime.compile(source).bind([x])
    return ratio(*(partial(timeit.timeit, call, number=50) for call in (fused, apart)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cifar = Cifar(options.data, options.models, Path(folder))
        spec = JobSpec.model_validate({"goal": {"macs": 0.5}, "budget": {"minutes": 0.3}})
        solo = LocalJob(spec, cifar.export(20), cifar.folder, StepContext())
        solo.prepare(cifar.file("train", slice(2000)))
        job = solo.open()
        config = DistilConfig(job.splits.train, job.splits.task, 32, None, _STEPS, 0, TRAINED_NORMS)
        cut, source = job.cutter.cut(job.cutter.widths.uniform(0.3)), job.source(job.dense)

        def train() -> float:
            return distil(job.analysis, cut, config, cifar.folder / "state").seconds

        def probe() -> float:
            prober = Prober(job.calibration, partial(job.scorer_on, job.splits.validation), 128)
            return timeit.timeit(lambda: job.cutter.probe(prober, math.inf, 0, 0), number=1)

        def export(is_draft: bool) -> Callable[[], float]:
            return lambda: timeit.timeit(lambda: to_onnx(cut.network, source.inputs, is_draft=is_draft), number=1)

        found = {f"a step without {name}": ratio(patch(*how)(train), train) for name, how in WITHOUT.items()}
        found["a draft without the TorchScript exporter"] = ratio(export(False), export(True), 3)
        found["an int8 layer with the runtime's own fused norm"] = fused_norm_ratio(cifar.folder)
        with patch("pruning.graph.head_starts._MOST_BYTES", 0):
            from_the_start = probe()
        found["probes without head starts"] = round(from_the_start / probe(), 2)
    print(save("step", found))


if __name__ == "__main__":
    main()
