"""Models that are no image or text classifiers, or that were pruned or reparametrised before."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import prunery
from pruning.archive.reader import read
from pruning.data_options import DataOptions
from pruning.options import CutOptions
from pruning.runtimes.base import Source
from pruning.runtimes.onnx_runtime import OnnxRuntime
from pruning.runtimes.options import LatencyOptions
from pruning.structure.analysis import analyse
from pruning.tasks.prepared_data import open_splits, prepare_splits
from search.steps.offline import prune_once


def network_of(model, x, folder):
    return read(prunery.export(model, x, folder / "dense.pt2"))


def masked(layer):
    prune.custom_from_mask(layer, "weight", (torch.arange(16) % 2)[:, None].expand(16, 24))


def with_zero_norms(layer):
    nn.utils.parametrizations.weight_norm(layer).parametrizations.weight.original0.data[::2] = 0


@pytest.mark.parametrize("kill_half", [masked, with_zero_norms])
def test_units_that_are_dead_already_go_first(kill_half, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(24, 16, bias=False), nn.ReLU(), nn.Linear(16, 24)), torch.randn(4, 24)
    kill_half(model[0])
    prune_once(prunery.export(model, x, tmp_path / "dense.pt2"), 0.5, CutOptions(), LatencyOptions(), tmp_path / "out")
    pruned = prunery.load(tmp_path / "out")
    assert pruned.get_parameter("2.weight").shape == (24, 8)
    assert_close(pruned(x), model(x))


@pytest.mark.parametrize(
    "turned",
    [
        lambda points, turn: points @ turn,
        lambda points, turn: torch.bmm(turn, points.mT).mT,
        lambda points, turn: torch.einsum("bni,bij->bnj", points, turn),
    ],
)
def test_a_predicted_transform_of_points_stays_whole(turned, tmp_path):
    class Aligned(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.turn, self.head = nn.Linear(3, 8), nn.Linear(8, 9), nn.Linear(3, 5)

        def forward(self, points):
            turn = self.turn(self.hidden(points).relu().mean(1)).view(-1, 3, 3)
            return self.head(turned(points, turn))

    analysis = analyse(network_of(Aligned(), torch.randn(2, 10, 3), tmp_path))
    assert [group.name for group in analysis.groups] == ["hidden"]


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Conv1d(9, 9, 1)
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, wave):
        spectrum = torch.stft(wave, 16, window=self.window, return_complex=True)
        return torch.istft(spectrum * self.gain(spectrum.abs()).sigmoid(), 16, window=self.window, length=64)


def test_an_inverse_fourier_transform_runs_in_onnx_runtime(tmp_path):
    model, x, other = Denoiser(), torch.randn(1, 64), torch.randn(3, 64)
    loaded = OnnxRuntime().compile(Source(network_of(model, x, tmp_path), [x]))
    assert_close(loaded(other), [model(other)], atol=1e-3, rtol=0)


def filtering(*layers):
    return nn.Sequential(nn.Unflatten(1, (1, 96)), *layers, nn.Flatten())


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (filtering(nn.Conv1d(1, 1, 3, padding=1)), "output-agreement"),
        (filtering(nn.ConvTranspose1d(1, 1, 2, 2)), "output-agreement"),
        (nn.Linear(96, 96), "output-agreement"),
        (nn.Sequential(nn.Linear(96, 100), nn.LogSoftmax(1)), "agreement"),
    ],
)
def test_a_waveform_is_not_taken_for_class_scores(model, task, tmp_path):
    waves = torch.randn(60, 96)
    np.savez(tmp_path / "waves.npz", x=waves)
    network = network_of(model, waves[:1], tmp_path)
    prepare_splits(network, tmp_path / "waves.npz", None, None, DataOptions(), 0, tmp_path / "data")
    assert open_splits(tmp_path / "data").task.name == task
