"""A unit that the user's mask has killed goes first, under every criterion."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from pruning.cutter import Cutter
from pruning.data.batch import Batch
from pruning.modifiers.base import Subject
from pruning.options import CutOptions
from pruning.plan import Plan
from pruning.ranking.criteria import CRITERIA
from pruning.ranking.dead_units import LIVE, find_dead_units
from pruning.ranking.grams import measure_grams
from pruning.repair.calibration import Calibration
from pruning.structure.analysis import analyse
from tests.pruning.graph.cutting import cutter_for, export

MASK = torch.tensor([1.0, 0, 0, 1, 1, 0, 1, 0])
DEAD = [1, 2, 5, 7]


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", MASK.clone())

    def forward(self, x):
        return x * self.mask[:, None, None]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Conv2d(3, 8, 1, bias=False), nn.Conv2d(3, 8, 1)

    def forward(self, x):
        return self.gate(x).relu() * self.up(x)


@torch.no_grad()
def killed(how):
    """The dead units have the largest weights that are left to them."""
    torch.manual_seed(0)
    first, norm, last = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 1)
    first.weight[DEAD] *= 100
    last.weight[:, DEAD] *= 100
    first.bias.fill_(0.5)
    rows, middle = MASK[:, None, None, None], []
    if how in ("masked rows", "masked rows and biases"):
        prune.custom_from_mask(first, "weight", rows.expand_as(first.weight))
        # With a mask of its own, the reader is no plain layer that a refit has statistics for.
        prune.identity(last, "weight")
    if how == "masked rows and biases":
        prune.custom_from_mask(first, "bias", MASK)
    elif how == "masked columns":
        prune.custom_from_mask(last, "weight", rows.transpose(0, 1).expand_as(last.weight))
    elif how == "mask buffer":
        middle = [Gate()]
    elif how == "norm's scale":
        norm.weight.copy_(MASK)
        middle = [norm, nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)]
    elif how == "closed gate":
        first = Gated()
        first.gate.weight.mul_(rows)
    return nn.Sequential(first, *middle, nn.ReLU(), last)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    "how", ["masked rows", "masked rows and biases", "masked columns", "mask buffer", "norm's scale", "closed gate"]
)
def test_dead_units_go_first(how):
    model, x = killed(how), torch.randn(64, 3, 4, 4)
    analysis = analyse(export(model, x[:2]))
    for grams in ({}, measure_grams(Calibration(analysis, [Batch((x,))], 0))):
        for criterion in CRITERIA:
            cutter = Cutter(Subject(analysis, CutOptions(criterion=criterion)))
            (dimension,) = cutter.widths.dimensions
            curve = cutter.widths.rank(dimension, grams)
            assert sorted(cutter.subject.state[dimension.name][:4]) == DEAD, criterion
            assert curve(np.array(4)) < 1e-9 < curve(np.array(3))
    if how != "masked rows":
        torch.testing.assert_close(cutter.cut(Plan(choices={"narrow": {dimension.name: 4}})).network(x)[0], model(x))


@torch.no_grad()
def test_a_unit_that_seldom_fires_is_not_dead():
    model = nn.Sequential(nn.Embedding(50, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    model[2].bias[::2] = -0.5
    analysis = analyse(export(model, torch.zeros(2, dtype=torch.long)))
    states = find_dead_units(analysis).states
    assert [states[group.units].tolist() for group in analysis.groups] == [[LIVE] * 64] * 2


def test_a_probe_reaches_past_the_dead_units(monkeypatch):
    cutter, probed = cutter_for(analyse(export(killed("mask buffer"), torch.randn(2, 3, 4, 4)))), []
    monkeypatch.setattr(cutter.widths, "probed_outputs", lambda dimension, width, _: probed.append(width))
    cutter.widths.probes(SimpleNamespace(grams={}, divergence=lambda outputs: 1.0))[0]()
    assert probed == [2]
