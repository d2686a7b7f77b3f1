"""Accuracy for a goal and a budget, with default settings, through the real service.

python -m benchmarks.search ROW... --data DIR --models DIR [--minutes M] [--seeds N...] [--home DIR] [--device cuda:0]

With --device, the jobs run on that device in this process, without the service.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.gains import gains
from benchmarks.memory import watching_memory
from benchmarks.records import save
from benchmarks.retiming import retime
from benchmarks.workloads import Cifar, Inputs, distilbert, imagenette, mobilenet, resnet
from pruning.libraries import fetch
from search.local import LocalJob
from search.report import Report
from search.spec import JobSpec
from search.steps.context import StepContext
from service.jobs.history import read_history
from service.launch import running_server
from service.settings import Settings
from service.state.backend import open_database
from service.state.tables import JobRow


@dataclass(frozen=True)
class Row:
    inputs: Callable[[Cifar], Inputs]
    spec: dict[str, Any]


HALF, ONNX = {"goal": {"macs": 0.5}}, {"goal": {"speedup": 1.5}, "latency": {"runtime": "onnxruntime"}}
ONCE = {"budget": {"trials": 1}, "fine_tune": False, "cuts": {"factorise": True}}
ROWS = {
    "resnet56-no-gradient": Row(resnet(56), HALF | {"budget": {"trials": 20}, "fine_tune": False}),
    "resnet56-half": Row(resnet(56), HALF | {"budget": {"minutes": 20}}),
    "resnet20-half": Row(resnet(20, images=10_000), HALF | {"budget": {"minutes": 5}}),
    "resnet20-onnxruntime": Row(resnet(20), ONNX),
    "resnet20-zeros": Row(resnet(20), {"goal": {"params": 0.2}, "cuts": {"sparsity": "unstructured"}}),
    "resnet20-max-drop": Row(resnet(20, validated=True), {"goal": {"max_drop": 2}, "budget": {"minutes": 2}}),
    "resnet56-max-drop": Row(resnet(56, validated=True), ONNX | {"goal": {"max_drop": 1}}),
    "resnet18-onnxruntime": Row(
        imagenette("timm:resnet18.a1_in1k"), ONNX | {"goal": {"speedup": 1.6}, "budget": {"minutes": 8}}
    ),
    "distilbert": Row(
        distilbert, {"goal": {"speedup": 3}, "budget": {"minutes": 20}, "latency": {"batch": 32, "threads": 2}}
    ),
    "resnet56-quarter": Row(resnet(56), {"goal": {"macs": 0.25}}),
    "resnet56-quarter-factorised": Row(resnet(56), {"goal": {"macs": 0.25}, "cuts": {"factorise": True}}),
    "resnet18-once": Row(imagenette("timm:resnet18.a1_in1k"), ONCE | {"goal": {"macs": 0.35}}),
    "distilbert-once": Row(distilbert, ONCE | {"goal": {"macs": 0.29}}),
    "mobilenetv2-onnxruntime": Row(mobilenet, ONNX | {"budget": {"trials": 5}, "fine_tune": False}),
}


def through_service(inputs: Inputs, spec: dict[str, Any], home: Path, out: Path) -> dict[str, Any]:
    with running_server(Settings(home=home), workers=1) as server, watching_memory() as memory:
        given = {"validation": inputs.validation, "test": inputs.test, "name": inputs.name, "spec": spec}
        job = server.client().submit(inputs.model, inputs.data, progress=False, **given).wait(progress=False)
        job.download(out)
        trials = job.trials()
    with open_database(Settings(home=home)) as database, database.read() as db:
        row = db.get_one(JobRow, job.id)
        gained = gains(read_history(db, row).runs, row.best_run)
    return gained | {
        "seconds": round(job.state["elapsed_seconds"]),
        "trials": len(trials),
        "peak_gb": round(max(memory) / 1e9, 2),
        "gb_by_tenth": [round(value / 1e9, 2) for value in memory[:: max(1, len(memory) // 10)]],
    }


def in_this_process(inputs: Inputs, spec: dict[str, Any], model: Path, device: str, folder: Path) -> dict[str, Any]:
    start = time.monotonic()
    job = LocalJob(
        JobSpec.model_validate(spec),
        model,
        folder,
        StepContext(device, progress=lambda line: print(f"{time.monotonic() - start:4.0f} {line}", flush=True)),
    )
    job.prepare(inputs.data, inputs.validation, inputs.test)
    job.verify(winner := job.search())
    trials = [run.outcome.seconds for run in job.runs if run.step.kind == "cut"]
    return gains(job.runs, winner) | {
        "seconds": round(time.monotonic() - start),
        "trials": len(trials),
        "trial_seconds": statistics.median(trials),
    }


def measure(row: Row, spec: dict[str, Any], options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    inputs, best = row.inputs(Cifar(options.data, options.models, folder)), folder / "best"
    spec = spec | {"data": inputs.options}
    if not isinstance(dense := inputs.model, Path):
        fetch(inputs.model, dense := folder / "dense.pt2")
    if options.device:
        result = in_this_process(inputs, spec, dense, options.device, folder)
    else:
        result = through_service(inputs, spec, options.home or folder / "home", best)
    report = Report.model_validate_json((best / "report.json").read_bytes())
    if inputs.accuracy:
        result |= inputs.accuracy(torch.export.load(best / "model.pt2").module())
    elif inputs.test or inputs.options:
        result |= {"accuracy": round(report.pruned.metric, 2), "dense_accuracy": round(report.dense.metric, 2)}
    if inputs.accuracy and "max_drop" in spec["goal"]:
        name = "accuracy_on_last_7000"
        result["drop_on_last_7000"] = round(inputs.accuracy(torch.export.load(dense).module())[name] - result[name], 2)
    if spec["goal"].keys() & {"speedup", "max_drop"}:
        result["speedup_retimed"] = retime(dense, best, report)
    shown = report.model_dump(
        include={"verdict", "drop", "drop_bound", "trial", "speedup", "sparsity", "uniform", "spec"}
    )
    return result | {"macs": round(report.pruned.macs / report.dense.macs, 4)} | shown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--minutes", type=float, help="in place of the row's budget")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--home", type=Path, help="keep the jobs here, to open them on the dashboard")
    parser.add_argument("--device")
    options = parser.parse_args()
    budget = {"budget": {"minutes": options.minutes}} if options.minutes else {}
    for name in options.rows:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                result = measure(ROWS[name], ROWS[name].spec | budget | {"seed": seed}, options, Path(folder))
            record = save(f"{name}-seed{seed}" if seed else name, {"device": options.device or "cpu", **result})
            print(name, {key: value for key, value in record.items() if key != "spec"}, flush=True)


if __name__ == "__main__":
    main()
