"""A finished search survives its extras, and a job that was stored by an earlier release ships today's file."""

import numpy as np
import onnx
import pytest
import torch

from pruning.onnx import quantise
from pruning.runtimes.onnx_runtime import OnnxRuntime
from search.steps import verifying

SPEC = {"goal": {"macs": 0.5}, "budget": {"trials": 1}, "fine_tune": False}


def raising(error):
    def fail(*given, **options):
        raise error

    return fail


def test_extras_that_fail_in_any_way_cost_only_their_own_files(start, monkeypatch):
    def half_written(runtime, source, folder):
        (folder / "model.onnx").write_bytes(b"half")
        raise ValueError("ndarray is not C-contiguous")

    job = start(**SPEC)
    winner = job.search()
    monkeypatch.setattr(OnnxRuntime, "build", half_written)
    monkeypatch.setattr(verifying, "write_pretrained", raising(OSError(27, "File too large")))
    monkeypatch.setattr(verifying, "measure_generation", raising(KeyError("pad_token")))
    report = job.verify(winner)

    assert report.goal_met and report.verified and (job.best / "model.pt2").exists()
    assert not report.onnx.written and not (job.best / "model.onnx").exists()
    assert {
        "There is no model.onnx. ndarray is not C-contiguous",
        "There is no pretrained/ folder. [Errno 27] File too large",
        "Tokens a second were not measured. 'pad_token'",
    } <= set(report.warnings)

    # Memory may suffice on another try, and only the last one goes without the file.
    monkeypatch.setattr(OnnxRuntime, "build", raising(torch.OutOfMemoryError("CUDA out of memory.")))
    report = job.verify(winner)
    assert report.goal_met and "There is no model.onnx. CUDA out of memory." in report.warnings
    assert any(line.startswith("Verifying ran out of memory") for line in report.warnings)

    monkeypatch.setattr(OnnxRuntime, "build", raising(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        job.verify(winner)


def largest_weight(path):
    tensors = onnx.load(path).graph.initializer
    weights = (onnx.numpy_helper.to_array(x) for x in tensors if x.data_type == onnx.TensorProto.INT8)
    return max(np.abs(weight.astype(int)).max() for weight in weights)


def test_a_stored_job_with_8_bit_weights_ships_7_and_says_so(start, monkeypatch):
    with monkeypatch.context() as earlier:
        stock = quantise.quantize_static
        earlier.setattr(
            quantise, "quantize_static", lambda *x, **options: stock(*x, **options | {"reduce_range": False})
        )
        earlier.setattr(OnnxRuntime, "full_range_schemes", OnnxRuntime.schemes)
        earlier.setattr("search.steps.preparing.FILE_VERSION", 1)
        job = start(precision="int8", **SPEC)
        winner = job.search()
    assert not job.runs[winner].outcome.quantisation.reduce_range
    report = job.verify(winner)

    assert largest_weight(job.best / "model.onnx") == 64
    assert report.quantisation.reduce_range and report.pruned.metric > 80 and report.baselines["int8"].metric > 90
