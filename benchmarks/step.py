"""What each piece of code that only makes a fine-tune or a draft quicker gains, on ResNet-20.

python -m benchmarks.step --data DIR --models DIR

Each variant takes turns with the product as it is, and a figure is the median of the paired ratios of their times.
"""

import argparse
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

from benchmarks.records import save
from benchmarks.workloads import Cifar
from pruning.onnx.export import to_onnx
from pruning.training.distil import DistilConfig, distil
from pruning.training.recipe import TRAINED_NORMS
from search.local import LocalJob
from search.spec import JobSpec
from search.steps.context import StepContext

_TURNS, _STEPS = 5, 12
WITHOUT = {"the batch norm for narrow layers": ("pruning.training.teacher_student.fold_narrow_norms", lambda _: None)}


def ratio(other: Callable[[], float], ours: Callable[[], float], turns: int = _TURNS) -> float:
    return round(statistics.median(other() / ours() for _ in range(turns)), 2)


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

        def export(is_draft: bool) -> Callable[[], float]:
            return lambda: timeit.timeit(lambda: to_onnx(cut.network, source.inputs, is_draft=is_draft), number=1)

        found = {f"a step without {name}": ratio(patch(*how)(train), train) for name, how in WITHOUT.items()}
        found["a draft without the TorchScript exporter"] = ratio(export(False), export(True), 3)
    print(save("step", found))


if __name__ == "__main__":
    main()
