import inspect
import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from prunery import PruneryError, export
from pruning.archive import onnx
from pruning.archive.reader import read
from pruning.archive.samples import sample_inputs
from pruning.archive.writer import flat_callable, write
from tests.pruning.archive.models import saved, text_call


@pytest.fixture(scope="module")
def written(text, tmp_path_factory):
    path = tmp_path_factory.mktemp("written") / "model.pt2"
    write(read(text[1]), path)
    return path


def test_the_call_and_the_nesting_are_the_dense_models(text, written):
    loaded = torch.export.load(written).module()
    assert list(inspect.signature(loaded.forward).parameters) == ["ids", "double", "mask", "unused"]
    for batch, length in [(1, 1), (1, 31), (5, 4)]:
        args, kwargs = text_call(batch, length)
        got, expected = loaded(*args, **kwargs), text[0](*args, **kwargs)
        assert_close(got, expected)
        assert type(got["more"]) is list and got["more"][1] == (None, 3)


def test_ties_ranges_and_extras_survive(written):
    network = read(written)
    assert network.tensors["embed.weight"] is network.tensors["out.weight"]
    assert network.signature.ranges[network.signature.inputs["ids"].shape[1].expression] == (1, 31)
    assert network.extras == {"tokenizer.json": "{}"}


def test_the_file_runs_without_prunery(written):
    script = (
        "import sys, torch; ids = torch.ones(3, 4).long();"
        "out = torch.export.load(sys.argv[1]).module()(ids, True, mask=ids, unused=None);"
        "print(list(out['logits'].shape), [name for name in sys.modules if name.startswith(('prun', 'tests'))])"
    )
    result = subprocess.run([sys.executable, "-P", "-c", script, written], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "[3, 4, 11] []"


@pytest.mark.filterwarnings("ignore")
def test_a_shrunk_network_is_written_without_its_stale_shapes_or_spare_storage(tmp_path):
    model = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 3))
    dense = read(export(model, torch.randn(1, 64), tmp_path / "dense.pt2"))
    small = dense.map_tensors(lambda tensor: tensor[tuple(slice(8 if size == 2048 else None) for size in tensor.shape)])
    write(small, tmp_path / "small.pt2")
    assert (tmp_path / "small.pt2").stat().st_size < (tmp_path / "dense.pt2").stat().st_size / 10

    loaded, x = torch.export.load(tmp_path / "small.pt2").module(), torch.randn(5, 64)
    assert_close(flat_callable(loaded, small.signature)(x), small(x))
    assert_close([torch.jit.trace(loaded, x)(x)], small(x))


def assert_onnx_matches(network, model_bytes, *calls):
    session = onnxruntime.InferenceSession(model_bytes, providers=["CPUExecutionProvider"])
    assert [given.name for given in session.get_inputs()] == list(network.signature.inputs)
    assert [given.name for given in session.get_outputs()] == onnx.output_names(network.signature)
    for inputs in calls:
        got = session.run(None, {name: x.numpy() for name, x in zip(network.signature.inputs, inputs, strict=True)})
        assert_close(list(map(torch.from_numpy, got)), network(*inputs), atol=1e-4, rtol=1e-4)


def test_the_quick_onnx_export_keeps_batch_and_length_dynamic(cnn, text, monkeypatch):
    monkeypatch.delattr(onnx, "_by_export")
    network = read(cnn[1])
    assert_onnx_matches(network, onnx.to_onnx(network, [torch.randn(1, 3, 8, 8)]), [torch.randn(7, 3, 8, 8)])
    network, longer = read(text[1]), (torch.randint(11, (3, 20)), torch.ones(3, 20).long())
    assert_onnx_matches(network, onnx.to_onnx(network, sample_inputs(network.signature, 1)), longer)


def test_a_write_into_a_slice_reaches_onnx(tmp_path):
    """The TorchScript exporter drops this write without a word."""

    class Head(nn.Linear):
        def forward(self, x):
            boxes = super().forward(x).sigmoid()
            boxes[..., :2] = boxes[..., :2] * 2 + 1
            return boxes

    network = read(export(Head(4, 6), torch.randn(1, 4), tmp_path / "model.pt2"))
    assert_onnx_matches(network, onnx.to_onnx(network, [torch.randn(1, 4)]), [torch.randn(1, 4)], [torch.randn(3, 4)])


def test_an_operator_that_onnx_lacks_is_named_quietly(tmp_path, capfd):
    class Exponential(nn.Module):
        def forward(self, x):
            return torch.linalg.matrix_exp(x)

    x = torch.randn(2, 2)
    network = read(saved(torch.export.export(Exponential(), (x,)), tmp_path))
    with pytest.raises(PruneryError, match=r"ONNX cannot express.*matrix_exp"):
        onnx.to_onnx(network, [x])
    assert capfd.readouterr().out == ""
