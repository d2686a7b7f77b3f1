"""Whole jobs that quantise, rescale or compile. The files that they ship are opened with stock tools."""

import copy
import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import prunery
from prunery import InputError
from pruning.runtimes.openvino import OpenVino, import_without_telemetry
from search.spec import JobSpec
from tests.nets import digits, large_digits, pooled


def finish(job):
    return job.verify(job.search())


def onnx_scores(path, x):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]


@pytest.fixture
def held_out(tmp_path):
    x, y = (array[-300:] for array in digits())
    # Exact copies of training rows would be left out of the test.
    x = x + np.float32(1e-3)
    np.savez(tmp_path / "test.npz", x=x, y=y)
    return tmp_path / "test.npz", x, y


def test_an_int8_job_reports_the_file_that_it_ships_beside_int8_alone(start, held_out):
    test, x, y = held_out
    job = start(test=test, goal={"macs": 0.4}, budget={"trials": 2}, precision="int8", steps=60)
    report = finish(job)
    shipped, alone = job.best / report.shipped, report.baselines["int8"]

    assert (report.shipped, report.spec["latency"]["runtime"], report.goal_met) == ("model.onnx", "onnxruntime", True)
    assert report.pruned.metric == pytest.approx(100 * np.mean(onnx_scores(shipped, x).argmax(1) == y))
    assert report.pruned.metric > 90 and alone.metric > 90
    assert report.pruned.size_mb == shipped.stat().st_size / 1e6 < alone.size_mb < report.dense.size_mb
    assert "blocks.0.conv1" in report.quantisation.int8_layers
    assert b"QuantizeLinear" in shipped.read_bytes()
    assert all(run.outcome.quantisation for run in job.runs)
    assert {tensor.dtype for tensor in torch.export.load(job.best / "model.pt2").module().parameters()} == {
        torch.float32
    }


def test_a_float_job_for_onnx_runtime_says_what_int8_would_add(start):
    job = start(goal={"macs": 0.5}, budget={"trials": 1}, latency={"runtime": "onnxruntime"}, fine_tune=False)
    report = finish(job)

    assert b"QuantizeLinear" not in (job.best / "model.onnx").read_bytes()
    assert (report.quantisation, report.baselines) == (None, {})
    assert report.with_int8.size_mb < report.pruned.size_mb
    assert report.with_int8.metric == pytest.approx(report.pruned.metric, abs=3)


@pytest.mark.parametrize(
    ("size_mb", "more"),
    [
        (0.07, {}),
        (0.025, {"precision": "auto"}),
        (0.03, {"goal": {"macs": 0.9}, "latency": {"runtime": "onnxruntime"}}),
    ],
    ids=["torch", "auto", "beside macs"],
)
def test_a_size_goal_holds_for_the_file_and_is_not_far_undercut(start, size_mb, more):
    goal = {"size_mb": size_mb, **more.get("goal", {})}
    job = start(**{**more, "goal": goal}, budget={"trials": 3}, fine_tune=False)
    report = finish(job)

    assert report.goal_met
    assert 0.85 * size_mb < (job.best / report.shipped).stat().st_size / 1e6 <= size_mb < report.dense.size_mb


def test_an_unreachable_size_is_refused_with_the_smallest_that_is_then_reached(start):
    spec = {"budget": {"trials": 2}, "latency": {"runtime": "onnxruntime"}, "fine_tune": False}
    with pytest.raises(InputError, match=r"smallest possible model.onnx is [\d.]+ MB") as refusal:
        start(goal={"size_mb": 0.0001}, **spec)
    least = float(refusal.value.detail.split("model.onnx is ")[1].split()[0])

    assert finish(start(goal={"size_mb": least}, **spec)).goal_met


def test_int8_alone_is_the_answer_when_it_meets_the_goal(start):
    job = start(goal={"size_mb": 0.06}, budget={"trials": 8}, precision="auto")
    report = finish(job)

    assert report.pruned.params == report.dense.params
    assert any("int8 alone is the answer" in warning for warning in report.warnings)
    assert len(job.runs) <= 4 and not any(run.step.kind == "train" for run in job.runs)


@pytest.mark.parametrize(("latency_ms", "is_met"), [(1000, True), (1e-6, False)])
def test_a_goal_in_milliseconds_is_judged_by_the_timed_file(start, latency_ms, is_met):
    report = finish(start(goal={"latency_ms": latency_ms}, budget={"trials": 1}, fine_tune=False))

    assert report.goal_met == is_met
    assert (report.pruned.params == report.dense.params) == is_met
    assert any("The goal was 1e-06 ms" in warning for warning in report.warnings) != is_met


@pytest.mark.parametrize("has_any_size", [False, True])
def test_a_rescaled_model_takes_the_same_images_in_every_file(start, tmp_path, has_any_size):
    (x, y), auto = large_digits(), torch.export.Dim.AUTO
    images, shapes = torch.from_numpy(x[:5]), [dict.fromkeys([0, 2, 3] if has_any_size else [0], auto)]
    torch.export.save(torch.export.export(pooled(), (images[:2],), dynamic_shapes=shapes), tmp_path / "model.pt2")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    cuts = {"rescale": True, "max_ratio": {"*": 0.1}}
    job = start(tmp_path / "model.pt2", tmp_path / "data.npz", goal={"macs": 0.5}, budget={"trials": 1}, cuts=cuts)
    report = finish(job)
    small = torch.export.load(job.best / "model.pt2").module()
    with FlopCounterMode(display=False) as counter:
        small(images[:1])

    assert report.scale < 1 and report.goal_met
    assert counter.get_total_flops() / 2 == report.pruned.macs == job.runs[-1].outcome.macs
    assert job.runs[-1].outcome.divergence < job.runs[0].outcome.divergence
    assert_close(torch.from_numpy(onnx_scores(job.best / "model.onnx", x[:5])), small(images), atol=1e-4, rtol=1e-4)
    assert_close(prunery.apply_recipe(copy.deepcopy(pooled()), job.best)(x=images), small(images), atol=1e-4, rtol=1e-4)
    assert json.loads((job.best / "recipe.json").read_text())["format_version"] == 2


def test_a_model_that_needs_its_image_size_is_not_rescaled(start, tmp_path):
    flat = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.Linear(32, 10))
    with pytest.raises(InputError, match="cannot be rescaled, because it fails on images of 7 pixels"):
        start(prunery.export(flat, (torch.randn(2, 1, 8, 8),), tmp_path / "flat.pt2"), cuts={"rescale": True})
    filters = nn.Sequential(nn.Conv2d(1, 8, 1), nn.Conv2d(8, 1, 1))
    path = prunery.export(filters, (torch.randn(2, 1, 8, 8),), tmp_path / "filters.pt2")
    np.savez(tmp_path / "x.npz", x=digits()[0])
    with pytest.raises(InputError, match="size of its outputs depends on the size of its images"):
        start(path, tmp_path / "x.npz", cuts={"rescale": True})


def test_an_openvino_job_ships_an_int8_model_and_loads_no_telemetry(start, held_out):
    test, x, y = held_out
    spec = {"precision": "int8", "latency": {"runtime": "openvino"}, "fine_tune": False}
    job = start(test=test, goal={"macs": 0.5}, budget={"trials": 1}, **spec)
    report = finish(job)
    model = (
        import_without_telemetry("openvino")
        .Core()
        .compile_model(job.best / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    )

    assert report.shipped == "model.xml" and "FakeQuantize" in (job.best / "model.xml").read_text()
    assert report.pruned.metric == pytest.approx(100 * np.mean(model(x)[0].argmax(1) == y), abs=0.5)
    assert report.pruned.metric > 90
    assert report.pruned.size_mb == sum((job.best / f"model.{end}").stat().st_size for end in ("xml", "bin")) / 1e6
    assert not any(module for name, module in sys.modules.items() if name.startswith("openvino_telemetry"))


def test_a_missing_runtime_is_refused_before_the_model_is_read(start, tmp_path, monkeypatch):
    monkeypatch.setattr("pruning.runtimes.openvino.find_spec", lambda name: None)

    assert "extra" in OpenVino.missing()
    with pytest.raises(InputError, match="cannot use the runtime openvino"):
        start(tmp_path / "absent.pt2", latency={"runtime": "openvino"})


def test_an_inductor_job_builds_only_its_winner_and_that_runs_without_prunery(start, held_out, monkeypatch):
    # Otherwise it first compiles and loads a trial program for each of the processor's instruction sets.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    test, _, _ = held_out
    job = start(test=test, goal={"macs": 0.5}, budget={"trials": 2}, latency={"runtime": "inductor"}, fine_tune=False)
    with inductor_config.patch({"cpp.vec_isa_ok": True}):
        report = finish(job)
    script = (
        "import sys; sys.modules['prunery'] = sys.modules['pruning'] = None; import numpy, torch, torch._inductor;"
        "data = numpy.load(sys.argv[2]); model = torch._inductor.aoti_load_package(sys.argv[1]);"
        "print(100 * (model(torch.from_numpy(data['x'])).argmax(1).numpy() == data['y']).mean())"
    )
    accuracy = subprocess.check_output([sys.executable, "-c", script, job.best / report.shipped, test])

    assert all(run.outcome.timing.predicted for run in job.runs)
    assert report.goal_met and report.speedup_interval[0] < report.speedup_interval[1]
    assert float(accuracy) == pytest.approx(report.pruned.metric) and report.pruned.metric > 90


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"precision": "int8", "latency": {"runtime": "torch"}}, "torch has no int8.*onnxruntime or openvino"),
        ({"precision": "auto", "latency": {"runtime": "inductor"}}, "inductor has no int8"),
        ({"precision": "auto", "latency": {"device": "cuda"}}, "CPU only"),
        ({"latency": {"runtime": "openvino", "device": "cuda"}}, "does not run on cuda"),
        ({"goal": {"speedup": 2, "latency_ms": 5}}, "speedup and latency_ms"),
        ({"goal": {"size_mb": 2}, "cuts": {"sparsity": "unstructured"}}, "size_mb"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_in_the_spec(spec, message):
    with pytest.raises(ValueError, match=message):
        JobSpec.model_validate(spec)
