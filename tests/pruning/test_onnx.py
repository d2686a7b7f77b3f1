"""Exporting and quantising, checked in stock ONNX Runtime."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import prunery
from prunery import PruneryError
from pruning.archive.reader import read
from pruning.data.batch import Batch
from pruning.onnx import export, files
from pruning.options import CutOptions
from pruning.plan import DYNAMIC_INT8, FLOAT, STATIC_INT8
from pruning.ranking.rounding import rounding_harm
from pruning.runtimes.base import Source
from pruning.runtimes.onnx_runtime import OnnxRuntime
from pruning.runtimes.options import LatencyOptions
from pruning.structure.analysis import analyse
from pruning.tasks.classification import Classification
from search.steps.offline import prune_once
from tests.nets import digits, trained

STATIC, DYNAMIC = STATIC_INT8, DYNAMIC_INT8


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(2000, 32), nn.Linear(32, 32), nn.Linear(32, 2000, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.mix(x).view(x.shape[0], -1, 4, 8).softmax(1).flatten(2))


class Boxes(nn.Module):
    """Its output joins pixel coordinates and probabilities, which one int8 scale cannot hold."""

    def __init__(self):
        super().__init__()
        self.body, self.boxes, self.scores = nn.Conv2d(8, 16, 3), nn.Conv2d(16, 4, 1), nn.Conv2d(16, 3, 1)

    def forward(self, x):
        x = F.relu(self.body(x))
        return torch.cat([self.boxes(x).sigmoid() * 640, self.scores(x).sigmoid()], 1)


@pytest.fixture
def build(tmp_path):
    """Returns a stock session's way to run the file, and the int8 layers."""

    def built(model, x, precision=FLOAT, is_draft=False):
        dynamic = {0: torch.export.Dim.AUTO} | ({} if x.is_floating_point() else {1: torch.export.Dim.AUTO})
        torch.export.save(torch.export.export(model.eval(), (x[:2],), dynamic_shapes=[dynamic]), tmp_path / "model.pt2")
        network = read(tmp_path / "model.pt2")
        source = Source(network, [x[:1]], analyse(network).ledger.layers, precision, [[x]], is_draft)
        int8 = OnnxRuntime().build(source, tmp_path)
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
        assert [given.name for given in session.get_inputs()] == list(network.signature.inputs)
        assert [given.name for given in session.get_outputs()] == export.output_names(network.signature)
        return lambda x: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]), int8

    torch.manual_seed(0)
    return built


def images(count):
    return torch.from_numpy(digits()[0][:count])


@pytest.mark.parametrize(("is_draft", "unused"), [(True, "_by_export"), (False, "_by_tracing")])
def test_each_exporter_keeps_batch_and_length_dynamic_and_stores_a_tied_matrix_once(
    build, tmp_path, monkeypatch, is_draft, unused
):
    monkeypatch.setattr(export, unused, lambda *_: pytest.fail("The other exporter was used"))
    model, longer = TiedLanguageModel(), torch.randint(2000, (3, 20))
    run, _ = build(model, torch.randint(2000, (2, 6)), is_draft=is_draft)

    assert_close(run(longer), model(longer), atol=1e-4, rtol=1e-4)
    assert (tmp_path / "model.onnx").stat().st_size < 1.1 * model.embed.weight.nbytes


@pytest.mark.parametrize("precision", [STATIC, DYNAMIC], ids=["static", "dynamic"])
def test_an_int8_file_stores_a_tied_matrix_once_too(build, tmp_path, precision):
    model, ids = TiedLanguageModel(), torch.randint(2000, (3, 20))
    run, int8 = build(model, ids, precision)

    assert (run(ids) - model(ids)).norm() < 0.03 * model(ids).norm()
    assert "mix" in int8
    # One byte a weight, and nine for each row's scales and zero point.
    assert (tmp_path / "model.onnx").stat().st_size < 2000 * (32 + 9) + 10_000


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_file_of_a_result_is_larger_than_the_dense_one(tmp_path, dtype):
    model, ids = TiedLanguageModel().to(dtype), torch.randint(2000, (3, 20))
    dense = prunery.export(model, ids, tmp_path / "dense.pt2")
    prune_once(dense, 0.25, CutOptions(), LatencyOptions(runtime="onnxruntime"), tmp_path / "out")

    for name in ("model.pt2", "model.onnx", "weights.safetensors"):
        assert (tmp_path / "out" / name).stat().st_size < dense.stat().st_size, name
    (got,) = OnnxRuntime().load(tmp_path / "out", read(dense).signature)(ids)
    expected = prunery.load(tmp_path / "out")(ids).float()
    assert (got - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("is_draft", [False, True])
def test_a_model_in_bfloat16_takes_and_returns_float32(build, tmp_path, is_draft):
    run, _ = build(copy.deepcopy(trained()).bfloat16(), images(2).bfloat16(), is_draft=is_draft)

    assert (run(images(99)) - trained()(images(99))).norm() < 0.02 * trained()(images(99)).norm()
    assert (tmp_path / "model.onnx").stat().st_size < 3 * sum(weight.numel() for weight in trained().parameters())


@pytest.mark.parametrize("is_draft", [False, True])
def test_named_layers_stay_float_and_the_others_are_int8(build, tmp_path, is_draft):
    precision = STATIC.model_copy(update={"float_layers": ("blocks.1.conv1",)})
    run, int8 = build(trained(), images(64), precision, is_draft)
    graph = onnx.load(tmp_path / "model.onnx").graph
    dequantised = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    found = {node.name: node.input[1] in dequantised for node in graph.node if node.op_type in ("Conv", "Gemm")}

    assert int8 == ["stem", "blocks.0.conv1", "blocks.0.conv2", "blocks.1.conv2", "head"]
    assert found == {**dict.fromkeys(int8, True), "blocks.1.conv1": False}
    assert (run(images(500)).argmax(1) == trained()(images(500)).argmax(1)).float().mean() > 0.98
    assert export.__file__.rpartition("/onnx/")[0].encode() not in (tmp_path / "model.onnx").read_bytes()


def test_what_follows_the_last_layer_stays_float(build):
    model, x = Boxes(), torch.randn(16, 8, 6, 6)
    run, int8 = build(model, x, STATIC)

    assert int8 == ["body", "boxes", "scores"]
    assert (run(x) - model(x))[:, 4:].abs().max() < 0.02


@pytest.mark.parametrize("precision", [FLOAT, STATIC], ids=["float", "int8"])
def test_weights_past_the_limit_go_into_a_second_file(build, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(files, "MAX_INLINE_BYTES", 1000)
    run, _ = build(trained(), images(64), precision)
    graph, weights = ((tmp_path / name).stat().st_size for name in ("model.onnx", "model.onnx.data"))

    assert graph < weights
    assert OnnxRuntime().size_mb(tmp_path) == (graph + weights) / 1e6
    assert run(images(9)).argmax(1).tolist() == trained()(images(9)).argmax(1).tolist()


def test_an_int8_file_within_the_limit_is_whole_though_its_float_model_was_not(build, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_INLINE_BYTES", 60_000)
    run, _ = build(trained(), images(64), STATIC)

    assert not (tmp_path / "model.onnx.data").exists()
    assert run(images(9)).argmax(1).tolist() == trained()(images(9)).argmax(1).tolist()


def test_the_layer_behind_an_outlier_is_found_to_be_harmed(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))), torch.randn(64, 32)
    with torch.no_grad():
        # One huge unit that the next layer ignores takes up the whole int8 range.
        model[1].bias[0], model[2].weight[:, 0] = 300, 0
    analysis = analyse(read(prunery.export(model, (x[:2],), tmp_path / "model.pt2")))
    harm = rounding_harm(analysis, list("0123"), DYNAMIC, Classification(0, False), [Batch((x,))])

    assert harm["2"] > 0.9
    assert np.isclose(sum(harm.values()), 1)


def test_a_write_into_a_slice_reaches_a_draft(build):
    """The TorchScript exporter drops this write without a word."""

    class Head(nn.Linear):
        def forward(self, x):
            boxes = super().forward(x).sigmoid()
            boxes[..., :2] = boxes[..., :2] * 2 + 1
            return boxes

    model, x = Head(4, 6), torch.randn(3, 4)
    assert_close(build(model, x, is_draft=True)[0](x), model(x))


def test_an_operator_that_onnx_lacks_is_named_quietly(build, capfd):
    class Exponential(nn.Module):
        def forward(self, x):
            return torch.linalg.matrix_exp(x)

    with pytest.raises(PruneryError, match=r"ONNX cannot express.*matrix_exp"):
        build(Exponential(), torch.randn(2, 3, 3))
    assert capfd.readouterr().out == ""
