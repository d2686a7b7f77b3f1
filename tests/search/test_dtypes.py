import copy

import onnx
import pytest
import torch

import prunery
from prunery.errors import InputError
from search.spec import JobSpec
from tests.nets import digits, trained


def test_float16_in_onnx_runtime_ships_half_the_bytes_with_float32_inputs(start):
    latency = {"dtype": "float16", "runtime": "onnxruntime"}
    job = start(goal={"macs": 0.5}, budget={"trials": 1}, fine_tune=False, latency=latency)
    report, model = job.verify(job.search()), onnx.load(job.best / "model.onnx")
    onnx.checker.check_model(model)

    assert report.dtype == "float16" and report.pruned.size_mb * 1e6 < 3 * report.pruned.params
    assert {entry.type.tensor_type.elem_type for entry in (*model.graph.input, *model.graph.output)} == {1}
    assert 0 < report.onnx.max_difference < 0.1


def test_a_model_that_overflows_float16_is_refused_before_the_search(start, tmp_path):
    model = copy.deepcopy(trained())
    for tensor in model.head.parameters():
        tensor.data *= 1e5
    path = prunery.export(model, (torch.from_numpy(digits()[0][:2]),), tmp_path / "model.pt2")

    with pytest.raises(InputError, match=r"overflows in float16.*\n.*bfloat16"):
        start(path, latency={"dtype": "float16"})


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"latency": {"runtime": "onnxruntime", "dtype": "bfloat16"}}, "has no bfloat16. Choose float32 or float16"),
        ({"precision": "int8", "latency": {"dtype": "float16"}}, "int8 is built from float32"),
    ],
)
def test_a_dtype_that_cannot_be_had_is_refused(spec, said):
    with pytest.raises(ValueError, match=said):
        JobSpec.model_validate(spec)
