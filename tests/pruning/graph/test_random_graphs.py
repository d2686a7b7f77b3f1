"""Random graphs of supported operators hold both proofs, and stop doing so when a rule is wrong."""

import random
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pruning.operators.registry import RULES
from pruning.structure.analysis import analyse
from pruning.structure.proof import Checks, prove
from pruning.structure.shrink import shrink
from tests.pruning.graph.cutting import export, resized

SEEDS = range(16)


class RandomGraph(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.random, self.layers, self.steps = random.Random(seed), nn.ModuleList(), []
        torch.manual_seed(seed)
        self.stem, widths = nn.Conv2d(3, 24, 1), [3, 24]
        for _ in range(9):
            a = self.random.randrange(max(1, len(widths) - 2), len(widths))
            b = self.random.randrange(len(widths))
            function, width = self.choose(widths[a], widths[b])
            self.steps.append((function, a, b))
            widths.append(width)
        self.head = nn.Linear(4 * sum(widths), 3)

    def choose(self, c, other):
        out, cut = self.random.choice([8, 12, 16]), self.random.randrange(1, c)
        options = [
            lambda: (self.layer(nn.Conv2d(c, out, 3, padding=1)), out),
            lambda: (self.layer(nn.ConvTranspose2d(c, out, 1)), out),
            lambda: (self.layer(nn.Conv2d(c, 2 * c, 1, groups=c)), 2 * c),
            lambda: (self.layer(nn.Sequential(nn.BatchNorm2d(c), nn.PReLU(c))), c),
            lambda: (self.layer(nn.Conv2d(other, c, 1), lambda m, x, y: x + m(y)), c),
            lambda: (self.layer(nn.Conv2d(c, c, 1), lambda m, x, y: x * m(x.mean((2, 3), keepdim=True)).sigmoid()), c),
            lambda: (self.layer(nn.Linear(c, out), lambda m, x, y: m(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)), out),
            lambda: (self.layer(nn.LayerNorm(c), lambda m, x, y: m(x.transpose(1, 3)).transpose(1, 3)), c),
            lambda: (lambda x, y: torch.cat([y, x], 1), c + other),
            lambda: (lambda x, y: torch.cat([x, y], 1), c + other),
            lambda: (lambda x, y: torch.cat([x[:, cut:], x[:, :cut].tanh()], 1), c),
            lambda: (lambda x, y: F.pad(x, (0, 0, 0, 0, 2, 4), value=0.5), c + 6),
        ]
        if c % 4 == 0 and c > 4:
            options += [
                lambda: (self.layer(nn.Conv2d(c, out, 1, groups=2)), out),
                lambda: (self.layer(nn.GroupNorm(2, c)), c),
                lambda: (lambda x, y: x.unflatten(1, (2, -1)).transpose(1, 2).reshape(-1, c, 4, 4), c),
                lambda: (lambda x, y: torch.mul(*x.chunk(2, 1)), c // 2),
                lambda: (lambda x, y: F.avg_pool2d(F.pixel_shuffle(x, 2), 2), c // 4),
            ]
        return self.random.choice(options)()

    def layer(self, module, apply=lambda module, x, y: module(x)):
        self.layers.append(module)
        position = len(self.layers) - 1
        return lambda x, y: apply(self.layers[position], x, y)

    def forward(self, x):
        values = [x, self.stem(x)]
        for function, a, b in self.steps:
            values.append(function(values[a], values[b]))
        return self.head(F.max_pool2d(torch.cat(values, 1), 2).flatten(1))


@cache
def graph(seed):
    model = RandomGraph(seed)
    inputs = (torch.randn(2, 3, 4, 4),)
    return export(model, *inputs), inputs


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_cut_of_a_random_graph_holds_both_proofs(seed):
    network, inputs = graph(seed)
    analysis, generator = analyse(network), np.random.default_rng(seed)
    checks = Checks(analysis, inputs, seed)

    assert analysis.groups
    assert checks.notices_miswiring(analysis.groups)
    assert checks.survives_permuting(analysis.groups)
    assert checks.survives_removing(analysis.groups)
    kept = {
        group.name: generator.permutation(group.width)[: generator.integers(1, group.width)]
        for group in analysis.groups
    }
    assert shrink(analysis, kept).network(*resized(inputs, 3))[0].shape == (3, 3)


def cat_backwards(op):
    parts = [op.of(node) for node in op.value("tensors")]
    op.join(op.output[1], [part[1] for part in reversed(parts)])
    op.tie_except([1], op.output, *parts)


def flatten_channels_last(op):
    op.product(op.output[1], *op.first[2:], op.first[1])


def norm_without_its_mean(op):
    op.tie_each(op.first, op.output)
    op.tie(op.first[1], *(op.optional(name, 0) for name in ("weight", "bias", "running_var")))
    op.free(*op["running_mean"])


@pytest.mark.parametrize(
    ("operator", "rule"),
    [("cat", cat_backwards), ("flatten", flatten_channels_last), ("batch_norm", norm_without_its_mean)],
)
def test_a_wrong_rule_fails_the_proofs_and_its_groups_are_locked(operator, rule, monkeypatch):
    monkeypatch.setitem(RULES, operator, rule)
    proofs = (prove(analyse(network), inputs) for network, inputs in map(graph, SEEDS))
    proof = next((proof for proof in proofs if proof.failed), None)

    assert proof is not None
    assert not set(proof.failed) & {group.name for group in proof.analysis.groups}
    assert any("failed the proof" in lock.reason for lock in proof.analysis.locks())
