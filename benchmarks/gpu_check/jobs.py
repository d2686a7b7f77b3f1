"""Whole jobs, from the user's files to a verified download."""

from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from benchmarks.gpu_check import Setting, examples, require
from benchmarks.gpu_check.examples import Example
from pruning.cuda import without_tf32
from search.local import LocalJob
from search.spec import JobSpec
from search.steps import StepContext

Finding = tuple[str, dict[str, Any]]
_STEPS = {"cpu": 30, "cuda": 150}
_MOST_DROP = 15
"""Points. These models lose a few at most, and a broken kernel or layout costs far more."""


def cnn(setting: Setting) -> Finding:
    """The one whose search trades latency, and so also times its probes."""
    return _whole_job(examples.cnn(setting), setting, {"max_drop": 10}, {"device": setting.kind, "batch": 16})


def transformer(setting: Setting) -> Finding:
    latency = {"device": setting.kind, "dtype": "bfloat16" if setting.device == "cpu" else "float16"}
    return _whole_job(examples.transformer(setting), setting, {"macs": 0.6}, latency)


def lstm(setting: Setting) -> Finding:
    """Timed on the CPU, which is the default wherever a job trains."""
    return _whole_job(examples.lstm(setting), setting, {"macs": 0.6}, {})


def detector(setting: Setting) -> Finding:
    return _whole_job(examples.detector(setting), setting, {"macs": 0.6}, {"device": setting.kind})


def seed(setting: Setting) -> Finding:
    example, plans = examples.cnn(setting), []
    for name in ("first", "second"):
        job = prepared(example, setting, name, goal={"macs": 0.5}, budget={"trials": 3}, fine_tune=False)
        job.search()
        plans.append([run.step.plan for run in job.runs])
    require(plans[0] == plans[1], "Two counted jobs with one seed tried different plans.")
    return f"Two jobs with one seed tried the same {len(plans[0])} plans.", {}


def prepared(example: Example, setting: Setting, name: str = "job", **spec: Any) -> LocalJob:
    options = JobSpec.model_validate({"data": example.options, **spec})
    job = LocalJob(options, example.model, setting.folder / name, StepContext(setting.device))
    job.prepare(example.data).space.effort.steps = _STEPS[setting.kind]
    return job


def _whole_job(example: Example, setting: Setting, goal: dict[str, float], latency: dict[str, Any]) -> Finding:
    trials = 1 if setting.device == "cpu" and "macs" in goal else 3
    job = prepared(example, setting, goal=goal, budget={"trials": trials}, latency=latency)
    require(not job.preparation.space.unproven, f"Proofs failed: {job.preparation.space.unproven}")
    winner = job.search()
    require(winner is not None, "No trial finished.")
    steps = max((run.outcome.slice.trained.steps for run in job.runs if run.outcome.slice), default=0)
    require(steps, "Nothing was fine-tuned.")
    report = job.verify(winner)
    require(report.goal_met, f"The goal was missed. {' '.join(report.warnings)}")
    require(report.drop < _MOST_DROP, f"{report.metric_name} fell by {report.drop:.1f} points.")
    require(report.dtype == job.spec.latency.dtype, f"It was timed in {report.dtype}.")
    _check_download(job.best / "model.pt2", example, setting.device)
    share = report.pruned.macs / report.dense.macs
    line = (
        f"{report.metric_name} {report.dense.metric:.1f} to {report.pruned.metric:.1f} at {share:.0%} of the MACs; "
        f"{report.speedup:.2f}x on {job.spec.latency.device} in {report.dtype}."
    )
    figures = report.model_dump(include={"drop", "speedup", "hardware", "dtype", "tf32", "warnings"})
    return line, figures | {"macs": share, "steps": steps, "effort": job.preparation.space.effort.model_dump()}


@torch.no_grad()
@without_tf32()
def _check_download(path: Path, example: Example, device: str) -> None:
    """With torch alone, it gives the same on the CPU and on the device."""
    expected = torch.export.load(path).module()(example.inputs)
    moved = move_to_device_pass(torch.export.load(path), device).module()(example.inputs.to(device))
    require(torch.allclose(moved.cpu(), expected, rtol=1e-2, atol=1e-2), f"model.pt2 gives other outputs on {device}.")
