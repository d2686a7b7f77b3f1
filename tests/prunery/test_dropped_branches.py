"""Code other than `forward` may read a branch, as a block that folds its branches into one does."""

import pytest
import torch
from torch import nn

import prunery
from pruning.archive.reader import read
from pruning.options import CutOptions
from pruning.structure.analysis import analyse
from pruning.structure.controls import restrict
from tests.prunery.test_recipe import pruned


class Foldable(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 16), nn.Linear(16, 2)
        self.branch = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))

    def forward(self, x):
        x = self.stem(x).relu()
        return self.head(x + self.branch(x))

    @torch.no_grad()
    def fold(self):
        linear, norm = self.branch[0], self.branch[1]
        self.branch = nn.utils.fuse_linear_bn_eval(linear, norm)
        return self


def test_keep_code_keeps_the_branches_that_other_code_reads(tmp_path):
    model, x = Foldable().eval(), torch.randn(3, 4)
    prunery.apply_recipe(model, folder := pruned(model, tmp_path, x, keep_code=True))
    assert restrict(analyse(read(tmp_path / "dense.pt2")), CutOptions(keep_code=True)).branches == []
    assert model.fold().branch.weight.shape == (8, 8)
    torch.testing.assert_close(model(x), prunery.load(folder)(x))


def test_reading_a_dropped_branch_names_it_and_the_way_out(tmp_path):
    model = Foldable().eval()
    prunery.apply_recipe(model, pruned(model, tmp_path, torch.randn(3, 4), drop="branch"))
    with pytest.raises(TypeError, match=r"^branch is part of a branch that pruning dropped.*--keep-code"):
        model.fold()
    with pytest.raises(AttributeError, match=r"^branch\.1 .* no 'running_var'.*--keep-code"):
        _ = model.branch.get_submodule("1").running_var
