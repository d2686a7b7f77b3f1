"""How torch is timed on a card. All but the graph itself shows on a CPU."""

import re

import pytest
import torch
from torch import nn

from pruning.archive.writer import write
from pruning.graph.recurrent import as_layer
from pruning.runtimes.base import Runtime, Source
from pruning.runtimes.eager import Eager
from pruning.skips import collecting_skips, noted_skips
from tests.nets import trained
from tests.pruning.graph.cutting import export
from tests.pruning.training.test_fall_backs import Magnitudes


@pytest.fixture
def as_on_a_card(monkeypatch):
    monkeypatch.setattr(Runtime, "is_on_card", True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_reports_lines_run_the_file_as_the_runtime_does(as_on_a_card, dtype, tmp_path, monkeypatch):
    x, runtime = torch.randn(4, 1, 8, 8), Eager(dtype=dtype)
    write(network := export(trained(), x), tmp_path / "model.pt2")
    lines = re.sub(r"graph = .*|graph.replay.*", "", runtime.timing_lines().replace('"cuda"', '"cpu"'))
    monkeypatch.chdir(tmp_path)
    exec(lines.replace("with torch.cuda.graph(graph)", "if True"), names := {"inputs": [x]})
    weight = names["model"].get_parameter("blocks.0.conv1.weight")

    assert weight.dtype == getattr(torch, dtype) and not weight.is_contiguous()
    for artifact in (runtime.load(tmp_path, network.signature), runtime.draft(Source(network, [x]))):
        assert artifact(x)[0].equal(names["outputs"].float())
    assert all(tensor.dtype != torch.bfloat16 and tensor.is_contiguous() for tensor in network.tensors.values())


@torch.no_grad()
def test_a_model_that_refuses_channels_last_is_timed_without_it_and_the_report_says_so(as_on_a_card):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), Magnitudes()), torch.randn(2, 3, 6, 6)
    with collecting_skips():
        artifact, (note,) = Eager().draft(Source(export(model, x), [x])), noted_skips()

    assert "without the channels-last layout" in note
    torch.testing.assert_close(artifact(x)[0], model(x))


@pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 7, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(5, 7, batch_first=True, bias=False, proj_size=3),
        lambda: nn.GRU(5, 7, 2, batch_first=True),
    ],
)
def test_cudnn_is_shown_a_recurrent_calls_own_weights_in_their_own_order(make):
    class First(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = make()

        def forward(self, x):
            return self.rnn(x)[0]

    network = export(model := First(), torch.randn(2, 4, 5))
    (node,) = (node for node in network.graph.nodes if re.match("lstm|gru", node.name))
    layer = as_layer(network.module, node)

    assert layer.extra_repr() == model.rnn.extra_repr() and layer.mode == model.rnn.mode
    assert list(map(id, layer._flat_weights)) == [
        id(network.tensors[f"rnn.{n}"]) for n, _ in model.rnn.named_parameters()
    ]
