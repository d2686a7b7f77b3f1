"""Accuracy for a goal and a budget, with default settings, through the real service.

python -m benchmarks.search ROW --data DIR --models DIR [--home DIR] [--device cuda:0]

With --device, the job runs on that device in this process, without the service.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import prunery
from benchmarks.records import save
from benchmarks.workloads import Cifar
from pruning.archive.onnx import to_onnx
from pruning.archive.reader import read
from pruning.timing.runtimes import onnx_call, open_session
from search.records import Report
from search.solo import Solo
from search.spec import JobSpec
from search.workplace import Workplace
from service.launch import running_server
from service.settings import Settings

HALF = {"macs": 0.5}
ROWS: dict[str, tuple[int, dict[str, Any]]] = {
    "resnet56-no-gradient": (56, {"goal": HALF, "budget": {"trials": 20}, "fine_tune": False}),
    "resnet56-half": (56, {"goal": HALF, "budget": {"minutes": 20}}),
    "resnet20-onnxruntime": (20, {"goal": {"speedup": 1.5}, "latency": {"runtime": "onnxruntime"}}),
    "resnet20-zeros": (20, {"goal": {"params": 0.2}, "cuts": {"sparsity": "unstructured"}}),
}


def through_service(name: str, model: Path, data: Path, spec: dict[str, Any], home: Path, out: Path) -> None:
    with running_server(Settings(home=home), workers=1) as url:
        prunery.Client(url).prune(model, data, name=name, spec=spec, out=out)


def in_this_process(model: Path, data: Path, spec: dict[str, Any], device: str, folder: Path) -> None:
    job = Solo(JobSpec.model_validate(spec), model, folder, Workplace(device, progress=print))
    job.prepare(data)
    job.verify(job.search())


def retimed(dense: Path, pruned: Path) -> float:
    """The downloaded ONNX file against the dense model at batch 1, by a plain loop rather than our own clock."""
    network, image = read(dense), torch.randn(1, 3, 32, 32)
    named = dict.fromkeys(network.signature.inputs, image)
    calls = [onnx_call(open_session(model, 1), named) for model in (to_onnx(network, [image]), pruned.read_bytes())]

    def lap(call: Any) -> float:
        start = time.perf_counter()
        for _ in range(100):
            call()
        return time.perf_counter() - start

    return round(statistics.median(lap(calls[0]) / lap(calls[1]) for _ in range(30)), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--home", type=Path, help="keep the job here, to open it on the dashboard")
    parser.add_argument("--device")
    options = parser.parse_args()
    depth, spec = ROWS[options.row]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        cifar, best = Cifar(options.data, options.models, folder), folder / "best"
        # The job gets training images only. Test images are scored below, from the downloaded file.
        model, data, start = cifar.export(depth), cifar.file("train"), time.monotonic()
        if options.device:
            in_this_process(model, data, spec, options.device, folder)
        else:
            through_service(f"ResNet-{depth} on CIFAR-10", model, data, spec, options.home or folder / "home", best)
        seconds, report = time.monotonic() - start, Report.model_validate_json((best / "report.json").read_bytes())
        result = {
            "device": options.device or "cpu",
            "seconds": round(seconds),
            **cifar.accuracy(torch.export.load(best / "model.pt2").module()),
            "macs": round(report.pruned.macs / report.dense.macs, 4),
            **report.model_dump(include={"goal_met", "trial", "speedup", "sparsity", "uniform"}),
        }
        if spec.get("latency"):
            result["speedup_retimed"] = retimed(model, best / "model.onnx")
    print(save(options.row, result))


if __name__ == "__main__":
    main()
