"""What an export calls dynamic is dynamic, and what it fixes it says."""

import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import prunery
from pruning.archive.reader import read
from pruning.archive.samples import sample_inputs
from pruning.options import CutOptions
from pruning.runtimes.onnx_runtime import OnnxRuntime
from pruning.runtimes.options import LatencyOptions
from search.steps.dynamic_axes import dynamic_axis_warnings
from search.steps.offline import prune_once


class Reader(nn.Module):
    """Reads an image column by column, as text recognisers do."""

    def __init__(self, recurrent, pool):
        super().__init__()
        self.pool = pool
        self.front, self.recurrent, self.head = nn.Conv1d(3, 8, 1), recurrent(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        columns = nn.functional.max_pool2d(self.front(x)[:, :, None], (1, self.pool))[:, :, 0]
        states = self.recurrent(columns.permute(2, 0, 1))[0]
        return self.head(states.view(states.shape[0] * states.shape[1], -1)).view(*states.shape[:2], -1)


@pytest.mark.parametrize(("recurrent", "pool"), [(nn.LSTM, 4), (nn.GRU, 1)])
def test_a_recurrent_model_takes_any_length_before_and_after_a_cut(recurrent, pool, tmp_path):
    model, other = Reader(recurrent, pool), torch.randn(3, 3, 28)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The export")
        path = prunery.export(model, torch.randn(1, 3, 16), tmp_path / "dense.pt2", dynamic={"x": [2]})
    assert_close(prunery.load(path)(other), model(other))
    report = prune_once(path, 0.5, CutOptions(), LatencyOptions(runtime="onnxruntime"), tmp_path / "out")
    assert report.pruned.params < report.dense.params / 2
    pruned = torch.export.load(tmp_path / "out/model.pt2").module()(other)
    assert_close(OnnxRuntime().load(tmp_path / "out", read(path).signature)(other), [pruned.transpose(0, 1)])


class Windows(nn.Linear):
    def forward(self, x):
        windows = super().forward(x.view(-1, 2, 4))
        return windows.view(int(windows.shape[0] / 3.0), 6, 4)


class ShortAndLong(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.shape[1] < 8 else x * 2)


def test_the_line_that_fixes_a_size_is_named(tmp_path):
    with pytest.warns(UserWarning, match=r"test_dynamic_axes.py:\d+: return windows.view\(int"):
        prunery.export(Windows(4, 4), torch.randn(1, 6, 4), tmp_path / "model.pt2")


def test_an_axis_that_tracing_limits_is_refused(tmp_path):
    with pytest.raises(prunery.InputError, match="runs with 12 on axis 1 of x, but its export does not"):
        prunery.export(ShortAndLong(4, 4), torch.randn(1, 6, 4), tmp_path / "model.pt2", dynamic={"x": [1]})
    assert not list(tmp_path.iterdir())


def test_a_python_number_is_reported_as_fixed(tmp_path):
    class Stepped(nn.Linear):
        def forward(self, x, step, scaled=True):
            return super().forward(x) + step * scaled

    with pytest.warns(UserWarning, match="fixed to step=10, since"):
        prunery.export(Stepped(4, 4), (torch.randn(2, 4), 10, True), tmp_path / "model.pt2")


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.EmbeddingBag(30, 8), nn.Linear(8, 2)

    def forward(self, ids, weight, offsets):
        return self.head(self.table(ids, offsets).relu()) * weight


@pytest.mark.filterwarnings("ignore:The export is fixed")
@pytest.mark.parametrize("exporter", ["torch", "prunery"])
def test_integer_inputs_keep_the_values_of_the_example(exporter, tmp_path):
    call = {"ids": torch.arange(20, 27), "offsets": torch.tensor([0, 2, 5]), "weight": torch.randn(3, 2)}
    path = tmp_path / "dense.pt2"
    if exporter == "torch":
        torch.export.save(torch.export.export(Bags(), (), call), path)
    else:
        prunery.export(Bags(), (), path, kwargs=call)
    signature = read(path).signature.original
    sample = dict(zip(signature.inputs, sample_inputs(signature), strict=True))
    assert torch.equal(sample["offsets"], call["offsets"]) and torch.equal(sample["ids"], call["ids"])
    assert prune_once(path, 0.5, CutOptions(), LatencyOptions(), tmp_path / "out").pruned.params == 30 * 4 + 10


def test_verifying_names_a_file_or_an_axis_that_takes_only_one_size(tmp_path):
    class Grid(nn.Linear):
        def forward(self, x):
            return super().forward(x.unflatten(1, (-1, 7)))

    def dense(model, x):
        program = torch.export.export(model, (x,), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
        torch.export.save(program, tmp_path / "dense.pt2")
        return read(tmp_path / "dense.pt2")

    x = torch.randn(2, 14)
    network = dense(Grid(7, 3), x)
    files = {"model.pt2": network, "model.onnx": lambda x: network(x.view(len(x), 14))}
    (warning,) = dynamic_axis_warnings(network, files, [x])
    assert warning.startswith("model.onnx was measured with 14 on axis 1 of x, and fails with 7")

    next(node for node in network.graph.nodes if "unflatten" in node.name).update_arg(2, [2, 7])
    network.module.recompile()
    (warning,) = dynamic_axis_warnings(network, {}, [x])
    assert warning.startswith("The dense file calls axis 1 of x dynamic")
