"""That a speed goal's report holds when the shipped file is run as the report says, and that it is not overshot."""

import statistics
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import torch

from benchmarks.gpu_check import Setting, examples, require
from benchmarks.gpu_check.jobs import Finding, prepared
from search.report import Report

_GOAL, _MOST_OVERSHOOT, _TOLERANCE = 1.5, 1.15, 0.1
_TRIALS, _TURNS = 7, 25


def deployed(setting: Setting) -> Finding:
    on_card = setting.kind == "cuda"
    latency = {"device": setting.kind, "dtype": "float16" if on_card else "float32", "batch": 256 if on_card else 8}
    example = examples.wide_cnn(setting)
    settings = {"goal": {"speedup": _GOAL}, "budget": {"trials": _TRIALS}, "latency": latency, "fine_tune": False}
    job = prepared(example, setting, **settings)
    report = job.verify(job.search())
    inputs = example.inputs[torch.arange(latency["batch"]) % len(example.inputs)]
    torch.set_num_threads(1)
    dense, pruned = (_stock_call(path, inputs, report) for path in (example.model, job.best / "model.pt2"))
    stock = statistics.median(_seconds(dense, on_card) / _seconds(pruned, on_card) for _ in range(_TURNS))
    line = f"Goal {_GOAL}x, reported {report.speedup:.2f}x, and {stock:.2f}x by stock torch."
    require(abs(report.speedup / stock - 1) <= _TOLERANCE, f"{line} They should be within {_TOLERANCE:.0%}.")
    require(report.goal_met and report.speedup <= _MOST_OVERSHOOT * _GOAL, f"{line} It should be just past the goal.")
    return line, {"reported": report.speedup, "stock": stock, "warnings": report.warnings}


def _stock_call(path: Path, inputs: torch.Tensor, report: Report) -> Callable[[], object]:
    """On a card, by the report's own lines."""
    if report.timed_with is None:
        model = torch.export.load(path).module()
        return torch.no_grad()(lambda: model(inputs))
    names = {"inputs": [inputs]}
    with chdir(path.parent):
        exec(report.timed_with.replace("model.pt2", path.name), names)
    return lambda: names["graph"].replay()


def _seconds(call: Callable[[], object], on_card: bool) -> float:
    start = time.perf_counter()
    for _ in range(20 if on_card else 3):
        call()
    if on_card:
        torch.cuda.synchronize()
    return time.perf_counter() - start
