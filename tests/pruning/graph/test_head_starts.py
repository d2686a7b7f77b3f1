"""A variant that starts from the dense model's values gives what it gives from the start."""

import pytest
import torch
from torch import nn

import prunery
from pruning.archive.reader import read
from pruning.cutter import open_cutter
from pruning.graph.head_starts import HeadStarts
from pruning.options import CutOptions
from pruning.plan import Plan


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            # In place, so a value that was kept without being copied would change.
            x += block(x)
        return x


@torch.no_grad()
@pytest.mark.parametrize(("room", "head_starts"), [(10**6, range(6, 14)), (1100, range(1, 4)), (0, [0])])
def test_every_kind_of_change_at_every_depth(room, head_starts, tmp_path, monkeypatch):
    monkeypatch.setattr("pruning.graph.head_starts._MOST_BYTES", room)
    x = torch.randn(4, 32)
    dense = read(prunery.export(Residual().eval(), (x.clone(),), tmp_path / "dense.pt2"))
    cutter = open_cutter(dense, [x[:1].clone()], CutOptions(factorise=True))
    starts, skipped = HeadStarts(cutter.analysis.network, [[x]], [layer.node for layer in cutter.analysis.layers]), 0
    variants = [cutter.cut(Plan(choices={c.modifier: {c.name: c.options[0]}})).network for c in cutter.choices()]
    variants.append(other_values := cutter.cut(Plan()).network)
    other_values.tensors["blocks.1.2.bias"].add_(1)

    for variant in variants:
        stepper = starts.stepper(variant)
        ran = {node.name for node in stepper}
        skipped += len(ran) < len(variant.graph.nodes)
        torch.testing.assert_close(stepper[variant.graph.output_node().name][0][0], variant(x.clone())[0])
    assert len(variants) > 10 and skipped in head_starts
