"""Depth, and the user's limits on what is cut."""

import pytest
import torch
from torch import nn

from prunery import InputError
from pruning.options import CutOptions
from pruning.plan import Plan
from pruning.structure.analysis import analyse
from pruning.structure.controls import restrict
from pruning.structure.shrink import shrink
from tests.nets import Residual
from tests.pruning.graph.cutting import cutter_for, export


@pytest.fixture(scope="module")
def model():
    return Residual().eval()


@pytest.fixture(scope="module")
def analysis(model):
    return analyse(export(model, torch.randn(2, 1, 8, 8)))


def names(entries):
    return [entry.name for entry in entries]


def test_groups_and_branches_are_named_by_module_path(analysis):
    assert names(analysis.groups) == ["stem", "blocks.0.conv1", "blocks.1.conv1"]
    assert analysis.groups[0].layers == ("stem", "blocks.0.conv2", "blocks.1.conv2")
    assert names(analysis.branches) == ["blocks.0", "blocks.1"]


@torch.no_grad()
def test_a_dropped_branch_leaves_its_shortcut(model, analysis):
    cut, x, costs = shrink(analysis, {}, ["blocks.0"]), torch.randn(3, 1, 8, 8), cutter_for(analysis).costs

    torch.testing.assert_close(cut.network(x)[0], model.head(model.blocks[1](model.stem(x).relu()).flatten(1)))
    assert "blocks.0.conv1.weight" in cut.dropped["blocks.0"]
    assert costs.count("params", Plan(choices={"drop": {"blocks.0": 0}})) == cut.network.count_parameters()


@pytest.mark.parametrize(
    ("options", "groups", "branches"),
    [
        ({"keep": ["*.0.conv1"]}, ["stem", "blocks.1.conv1"], ["blocks.1"]),
        ({"keep": ["blocks.1"]}, ["blocks.0.conv1"], ["blocks.0"]),
        ({"keep_operators": ["Conv2d"]}, [], []),
        ({"depth": False}, ["stem", "blocks.0.conv1", "blocks.1.conv1"], []),
        ({"keep_code": True}, ["stem", "blocks.0.conv1", "blocks.1.conv1"], []),
    ],
)
def test_options_protect_groups_and_branches(analysis, options, groups, branches):
    restricted = restrict(analysis, CutOptions(**options))

    assert (names(restricted.groups), names(restricted.branches)) == (groups, branches)


def test_a_cap_and_an_alignment_bound_the_widths(analysis):
    widths = cutter_for(analysis, max_ratio={"blocks.0.conv1": 0.3}, alignment=8).widths.uniform(0.8).of("narrow")

    assert widths == {"stem": 8, "blocks.0.conv1": 24, "blocks.1.conv1": 8}


def test_a_pattern_that_matches_nothing_lists_near_names(analysis):
    with pytest.raises(InputError, match=r"block\.1\.conv1'\.\nThe nearest names are: blocks\.1\.conv1"):
        restrict(analysis, CutOptions(keep=["block.1.conv1"]))


def test_embeddings_that_are_added_are_no_residual_branches():
    class Embeddings(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.kinds, self.places = (nn.Embedding(9, 8) for _ in range(3))
            self.mlp, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

        def forward(self, ids):
            x = self.words(ids) + self.kinds(ids // 5) + self.places((ids > 0).cumsum(1))
            return self.head(x + self.mlp(x))

    assert names(analyse(export(Embeddings(), torch.randint(9, (2, 5)))).branches) == ["mlp"]
