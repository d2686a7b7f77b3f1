import json
import math
import os
import random
import shutil
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from prunery.errors import InputError
from search.records import (
    CurvePoint,
    Figures,
    GroupSummary,
    LayerSummary,
    ModelSummary,
    Preparation,
    Report,
    RunResult,
    TensorSummary,
    Timing,
)
from tests.service.fake_engine import Script
from tests.service.fake_engine.space import WIDTH, fake_space

DENSE = Figures(metric=90, macs=1_000_000, params=100_000, latency_ms=2)
DIVERGED = 1e12
"""What the real scorer reports in place of NaN. Importing its constant would import torch."""
served = []


@dataclass
class StepContext:
    device: str
    threads: int | None
    progress: Callable[[str], None]


def describe_hardware(device):
    return os.environ.get("FAKE_CPU", "Fake CPU") if device == "cpu" else "Fake H100"


def analyse_model(source, out, context):
    if source.startswith("timm:"):
        source = out / "model.pt2"
        source.write_text(Script().model_dump_json())
    return _summary(_script(Path(source)))


def analyse_dataset(path, context):
    return {"name": path.name, "bytes": path.stat().st_size}


def prepare(spec, model, data, validation, test, out, context):
    script = _script(model)
    if script.refuse_data:
        raise InputError("wrong_shape", f"{data.name} does not fit the model.", "Resize the data.")
    (out / "splits").mkdir()
    (out / "splits" / "train").write_text(f"{data.stat().st_size} {script.salt}")
    context.progress(f"Prepared on {context.device}.")
    summary, cost = _summary(script), "macs" if spec.goal.macs else "params" if spec.goal.params else "latency"
    return Preparation(
        model=summary,
        task="classification",
        metric_name="accuracy",
        higher_is_better=True,
        dense=DENSE,
        hardware=describe_hardware(spec.latency.device),
        samples={"train": 800, "validation": 100, "test": 100},
        sensitivity={f"layer{index}": 1 / (index + 1) for index in range(script.groups)},
        warnings=[],
        seconds=0,
        space=fake_space([group.name for group in summary.groups], DENSE, cost),
    )


def run_trial(spec, model, prepared, order, previous, out, context):
    script, started = _script(model), time.monotonic()
    served.append(order.index)
    assert (prepared / "splits" / "train").is_file()
    assert previous is None or (previous / "model.pt2").is_file()
    context.progress(f"Trial {order.trial}, rung {order.rung}, on {context.device}, in process {os.getpid()}.")
    if order.trial in script.crash:
        os.kill(os.getpid(), signal.SIGKILL)
    ballast = b"x" * 2**29 if order.trial in script.hog else None
    seconds = order.seconds if order.rung and order.steps is None else script.seconds
    time.sleep(600 if ballast or order.trial in script.hang else seconds)

    kept = sum(order.plan.widths.values()) / (WIDTH * script.groups)
    drop = 8 * (1 - kept) ** 2 * random.Random(order.trial).uniform(0.5, 1.5) / (1 + order.rung)
    timing = Timing(
        latency_ms=2 * kept,
        latency_interval=(1.9 * kept, 2.1 * kept),
        dense_latency_ms=2,
        speedup=1 / kept,
        speedup_interval=(0.95 / kept, 1.05 / kept),
        hardware=describe_hardware(spec.latency.device),
    )
    pruned = Figures(metric=90 - drop, macs=int(1e6 * kept), params=int(1e5 * kept), latency_ms=timing.latency_ms)
    # The noise is too small to change a ranking. It differs in every execution, which shows if a result is replaced.
    divergence = drop / 10 + 1e-9 * random.SystemRandom().random()
    report = Report(
        trial=order.trial,
        goal_met=kept <= (spec.goal.macs or 1),
        verified=False,
        metric_name="accuracy",
        dense=DENSE,
        pruned=pruned,
        drop=drop,
        speedup=timing.speedup,
        speedup_interval=timing.speedup_interval,
        spec=spec.model_dump(),
        hardware=timing.hardware,
        versions={},
        warnings=[],
    )
    (out / "model.pt2").write_text(f"The model of run {order.index}. {script.salt}")
    (out / "weights.safetensors").write_text(f"The weights of run {order.index}. {script.salt}")
    (out / "recipe.json").write_text(json.dumps({"format_version": 1}))
    (out / "report.json").write_text(report.model_dump_json())
    return RunResult(
        metric=90 - drop,
        drop=drop,
        drop_bound=drop + 0.5,
        divergence=DIVERGED if order.trial in script.diverge else divergence,
        curve=[CurvePoint(step=0, seconds=0, loss=math.nan)] if order.trial in script.diverge else [],
        macs=pruned.macs,
        params=pruned.params,
        timing=timing if order.timed else None,
        has_files=True,
        seconds=time.monotonic() - started,
    )


def verify(spec, model, prepared, runs, winner, files, out, context):
    assert not served, "verifying needs a fresh process"
    shutil.copytree(files, out, dirs_exist_ok=True)
    report = Report.model_validate_json((files / "report.json").read_text()).model_copy(update={"verified": True})
    assert report.trial == runs[winner].order.trial
    (out / "report.json").write_text(report.model_dump_json())
    (out / "model.onnx").write_text("The ONNX model.")
    return report


def _script(path):
    try:
        return Script.model_validate_json(path.read_bytes())
    except ValidationError:
        raise InputError("not_a_model", f"{path.name} is not a model.", "Export it with torch.export.") from None


def _summary(script):
    names = [f"layer{index}" for index in range(script.groups)]
    cost = {"width": WIDTH, "macs": DENSE.macs // len(names), "params": DENSE.params // len(names), "time_ms": 0.1}
    return ModelSummary(
        inputs=[TensorSummary(name="x", dtype="float32", shape=["batch", 8])],
        outputs=[TensorSummary(name="y", dtype="float32", shape=["batch", 2])],
        macs=DENSE.macs,
        params=DENSE.params,
        least_macs=1000,
        least_params=100,
        groups=[GroupSummary(name=name, layers=[name], **cost) for name in names],
        branches=[],
        locks=[],
        layers=[LayerSummary(name=name, operator="linear", groups={name: WIDTH}, **cost) for name in names],
        unknown_operators=[],
        warnings=[],
    )
