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
from pruning.cards import Card, weakest
from pruning.runtimes import runtimes
from search.model_summary import GroupSummary, LayerSummary, ModelSummary, TensorSummary
from search.records import (
    STATE_FILE,
    Baseline,
    CurvePoint,
    Figures,
    Preparation,
    Quantisation,
    RunResult,
    SliceResult,
    Timing,
    Trained,
)
from search.report import Report
from search.spec import Goal
from tests.service.fake_engine import Script
from tests.service.fake_engine.parts import fake_changes, fake_parts
from tests.service.fake_engine.space import INT8_SPEEDUP, WIDTH, fake_space

DENSE = Figures(metric=90, macs=1_000_000, params=100_000, latency_ms=2, size_mb=0.4)
INT8_ALONE = Baseline(metric=89.75, drop=0.25, speedup=INT8_SPEEDUP, latency_ms=2 / INT8_SPEEDUP, size_mb=0.1)
DIVERGED = 1e12
"""What the real scorer reports in place of NaN. Importing its constant would import torch."""
served = []


@dataclass
class StepContext:
    device: str
    threads: int | None
    progress: Callable[[str], None]
    should_stop: Callable[[], bool]
    ask_device: Callable | None


def describe_hardware(device):
    return os.environ.get("FAKE_CPU", "Fake CPU") if device == "cpu" else "Fake H100"


def check_card(device):
    return Card(memory_gb=85, tflops=811)


def analyse_model(name, out, context):
    source = name
    if source.startswith("timm:"):
        source = out / "model.pt2"
        source.write_text(Script().model_dump_json())
    return _summary(_script(Path(source)))


def analyse_dataset(path, context):
    return {"name": path.name, "bytes": path.stat().st_size}


def prepare(spec, model, data, validation, test, out, context, cards):
    script = _script(model)
    if script.refuse_data:
        raise InputError("wrong_shape", f"{data.name} does not fit the model.", "Resize the data, or give --size.")
    (out / "splits").mkdir()
    (out / "splits" / "train").write_text(f"{data.stat().st_size} {script.salt}")
    context.progress(f"Prepared on {context.device}.")
    if any(cards.training):
        context.progress(f"Planned for {weakest(cards.training).memory_gb:g} GB.")
    summary, cost = _summary(script), "macs" if spec.goal.macs else "params" if spec.goal.params else "latency"
    space = fake_space([group.name for group in summary.groups], DENSE, cost, spec.precision != "float")
    return Preparation(
        model=summary,
        task="classification",
        metric_name="accuracy",
        higher_is_better=True,
        dense=DENSE,
        baselines=_baselines(spec),
        hardware=describe_hardware(spec.latency.device),
        samples={"train": 800, "validation": 100, "test": 100},
        sensitivity={f"layer{index}": 1 / (index + 1) for index in range(script.groups)},
        warnings=[],
        seconds=0,
        space=space.model_copy(update={"step_seconds": script.tuning_seconds / space.effort.steps}),
    )


def prepare_conversion(spec, model, inherited, preparation, plan, out, context):
    shutil.copytree(inherited, out, dirs_exist_ok=True)
    return preparation.model_copy(update={"conversion": plan, "baselines": {}})


def run(spec, model, prepared, preparation, step, source, resumed, out, context):
    script, started = _script(model), time.monotonic()
    served.append(step.index)
    assert (prepared / "splits" / "train").is_file()
    assert source is None or (source / "model.pt2").is_file()
    context.progress(f"Trial {step.trial}, {step.kind}, on {context.device}, in process {os.getpid()}.")
    if step.trial in script.crash:
        os.kill(os.getpid(), signal.SIGKILL)
    ballast = b"x" * 2**29 if step.trial in script.hog else None
    if ballast or step.trial in script.hang:
        time.sleep(600)
    piece = _train(script, step, resumed, out, context) if step.kind == "train" else time.sleep(script.seconds)

    kept = float(preparation.space.kept_shares(step.plan).mean())
    is_early = bool(piece and not piece.is_last)
    drop = 8 * (1 - kept) ** 2 * random.Random(step.trial).uniform(0.5, 1.5) / (3 - 0.5 * is_early if piece else 1)
    is_int8 = step.plan.scheme.rounds
    speedup, size_mb = (INT8_SPEEDUP if is_int8 else 1) / kept, (INT8_ALONE if is_int8 else DENSE).size_mb * kept
    first, *others = (layer.name for layer in _summary(script).layers)
    int8 = Quantisation(method="static", reduce_range=False, int8_layers=others, float_layers=[first])
    timing = Timing(
        latency_ms=2 / speedup,
        latency_interval=(1.9 / speedup, 2.1 / speedup),
        dense_latency_ms=2,
        speedup=speedup,
        speedup_interval=(0.95 * speedup, 1.05 * speedup),
        hardware=describe_hardware(spec.latency.device),
    )
    pruned = Figures(
        metric=90 - drop, macs=int(1e6 * kept), params=int(1e5 * kept), latency_ms=timing.latency_ms, size_mb=size_mb
    )
    # The noise is too small to change a ranking. It differs in every execution, which shows if a result is replaced.
    divergence = drop / 10 + 1e-9 * random.SystemRandom().random()
    verdict = None if spec.goal == Goal() else "met" if kept <= (spec.goal.macs or 1) else "missed"
    report = Report(
        trial=step.trial,
        verdict=verdict,
        goal_met=verdict == "met",
        verified=False,
        metric_name="accuracy",
        dense=DENSE,
        pruned=pruned,
        drop=drop,
        speedup=timing.speedup,
        speedup_interval=timing.speedup_interval,
        quantisation=int8 if is_int8 else None,
        baselines=_baselines(spec),
        spec=spec.model_dump(),
        hardware=timing.hardware,
        versions={},
        warnings=[],
    )
    (out / "model.pt2").write_text(f"The model of run {step.index}. {script.salt}")
    (out / "weights.safetensors").write_text(f"The weights of run {step.index}. {script.salt}")
    if preparation.conversion:
        shutil.copyfile(prepared / "weights" / "weights.safetensors", out / "weights.safetensors")
    (out / "recipe.json").write_text(json.dumps({"format_version": 1}))
    (out / "report.json").write_text(report.model_dump_json())
    curve = [CurvePoint(step=piece.trained.steps, seconds=piece.trained.seconds, loss=divergence)] if piece else []
    return RunResult(
        metric=90 - drop,
        drop=drop,
        drop_bound=drop + 0.5,
        divergence=DIVERGED if step.trial in script.diverge else divergence,
        curve=[CurvePoint(step=0, seconds=0, loss=math.nan)] if step.trial in script.diverge else curve,
        macs=pruned.macs,
        params=pruned.params,
        timing=timing if step.is_timed else None,
        size_mb=size_mb,
        quantisation=report.quantisation,
        has_files=step.kind != "measure",
        slice=piece,
        seconds=time.monotonic() - started,
    )


def _train(script, step, resumed, out, context):
    if step.trial in script.fail_in_training:
        raise InputError("out_of_memory", "The device is out of memory.", "Use a larger one.")
    before, started = step.slice.trained, time.monotonic()
    assert resumed is None or (resumed / STATE_FILE).read_text() == before.model_dump_json()
    left = (script.tuning_seconds or script.seconds) if step.steps else step.seconds
    pause = min(left, step.slice.seconds or left)
    while (spent := time.monotonic() - started) < pause and not context.should_stop():
        time.sleep(0.01)
    trained = Trained(steps=before.steps + 1, seconds=before.seconds + spent)
    if spent < left:
        (out / STATE_FILE).write_text(trained.model_dump_json())
    return SliceResult(trained=trained, is_last=spent >= left, is_scored=True)


def verify(spec, model, prepared, preparation, runs, winner, files, out, context):
    assert not served, "verifying needs a fresh process"
    shutil.copytree(files, out, dirs_exist_ok=True)
    report = Report.model_validate_json((files / "report.json").read_text()).model_copy(update={"verified": True})
    assert report.trial == runs[winner].step.trial
    runtime = runtimes()[spec.latency.runtime]
    report.shipped, report.hardware = runtime.shipped, describe_hardware(spec.latency.device)
    if spec.precision == "float" and runtime.schemes:
        report.with_int8 = INT8_ALONE.model_copy(update={"speedup": report.speedup * INT8_SPEEDUP})
    script = _script(model)
    harmed = script.harms if spec.goal.max_drop is not None else []
    report.parts, report.changed = fake_parts(harmed), fake_changes()
    if harmed:
        report.verdict, report.goal_met = "missed", False
    elif script.is_unsettled and report.goal_met:
        report.verdict, report.goal_met, report.conclusive, report.samples_to_settle = "unsettled", False, False, 2300
    (out / "report.json").write_text(report.model_dump_json())
    for name in {"model.onnx", "changed.csv", runtime.shipped, *runtime.companions} - {"model.pt2"}:
        (out / name).write_text(f"The file {name}.")
    return report


def _baselines(spec):
    return {} if spec.precision == "float" else {"int8": INT8_ALONE}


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
