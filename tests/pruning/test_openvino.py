"""OpenVINO computes in the type that the report names, whatever it would choose on this processor."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import prunery
from prunery import InputError
from pruning.archive.reader import read
from pruning.runtimes.base import Source
from pruning.runtimes.openvino import OpenVino, import_without_telemetry
from service.reporting.result_files import loaders


@pytest.fixture
def built(tmp_path):
    def build(runtime):
        torch.manual_seed(0)
        # bfloat16 keeps nothing of these inputs but their offset.
        model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)), 1000 + torch.rand(8, 32)
        network = read(prunery.export(model, (x[:2],), tmp_path / "model.pt2"))
        runtime.build(Source(network, [x], is_draft=True), tmp_path)
        return network.signature, x, model(x)

    return build


def test_float32_is_what_is_verified_and_what_the_documented_lines_compute(built, tmp_path, monkeypatch):
    signature, x, expected = built(OpenVino())
    monkeypatch.chdir(tmp_path)
    exec(loaders(["model.xml"], "model.xml")["model.xml"], user := {})

    assert_close(OpenVino().load(tmp_path, signature)(x)[0], expected, atol=1e-3, rtol=1e-5)
    assert_close(torch.from_numpy(user["model"](x.numpy())[0]), expected, atol=1e-3, rtol=1e-5)


def test_bfloat16_is_held_by_the_file_and_refused_on_a_processor_that_would_use_float32(built, tmp_path, monkeypatch):
    runtime, core = OpenVino(dtype="bfloat16"), import_without_telemetry("openvino").Core
    signature, _, _ = built(runtime)
    options = core().read_model(tmp_path / "model.xml").get_rt_info("runtime_options").astype(dict)
    monkeypatch.setattr(core, "get_property", lambda *given: ["FP32", "INT8"])

    assert options == {"INFERENCE_PRECISION_HINT": "bf16"}
    with pytest.raises(InputError, match="cannot compute in bfloat16"):
        runtime.load(tmp_path, signature)
