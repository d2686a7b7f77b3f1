"""A modifier is one class in one file."""

import numpy as np
import pytest
import torch
from torch import nn

import prunery
import pruning.modifiers
from tests.nets import digits

FILE = """
from dataclasses import replace
from functools import partial

import numpy as np

from pruning.costs import Factor
from pruning.graph.network import Network, like
from pruning.modifiers.base import UNPROBED_HARM, Modifier
from pruning.plan import Choice, choice_key
from pruning.structure.shrink import unchanged


class Pointwise(Modifier):
    '''A 3 x 3 convolution keeps only its centre.'''

    name, order = "pointwise", 50

    def __init__(self, subject):
        super().__init__(subject)
        self.layers = {layer.name: layer for layer in self.analysis.layers if layer.operator.startswith("conv")}
        self.harm = {}

    @classmethod
    def is_wanted(cls, subject):
        return True

    def probes(self, prober):
        def probe(name):
            self.harm[name] = prober.divergence_of(self.apply(unchanged(self.analysis), {name: 1}, None).network)

        return [partial(probe, name) for name in self.layers]

    def choices(self):
        harm = {name: [self.harm.get(name, UNPROBED_HARM), 0] for name in self.layers}
        return [Choice(modifier=self.name, name=name, options=[1, 3], harm=harm[name]) for name in self.layers]

    def price(self, counts):
        weights, factors = self.analysis.coupling.weights, {}
        for name, layer in self.layers.items():
            factor = Factor(choice=choice_key(self.name, name), options=(1, 3), factors=(1 / 9, 1))
            reads = tuple(node for node, tensor in weights.items() if tensor == layer.weight)
            factors |= {("conv", (layer.node,)): (factor,), ("params", reads): (factor,)}
        return [replace(each, factors=each.factors + factors.get((each.kind, each.nodes), ())) for each in counts]

    def apply(self, candidate, chosen, calibration):
        network, indices = candidate.network, dict(candidate.indices)
        tensors = network.tensors
        for weight in (self.layers[name].weight for name in chosen):
            tensors[weight] = like(tensors[weight], tensors[weight].detach()[..., 1:2, 1:2].clone())
            indices[weight] = indices.get(weight, {}) | dict.fromkeys((2, 3), np.array([1]))
        smaller = Network.build(network.copy_graph(), tensors, network.signature, network.extras)
        return replace(candidate, network=smaller, indices=indices)
"""


@pytest.fixture
def added(tmp_path, monkeypatch):
    (tmp_path / "pointwise.py").write_text(FILE)
    monkeypatch.setattr(pruning.modifiers, "__path__", [*pruning.modifiers.__path__, str(tmp_path)])


@torch.no_grad()
def model():
    """Its second convolution reads little but the centre, and holds nearly all of the MACs."""
    torch.manual_seed(0)
    first, second = (nn.Conv2d(inputs, 24, 3, padding="same") for inputs in (1, 24))
    second.weight *= torch.tensor([[0.01, 0.01, 0.01], [0.01, 3, 0.01], [0.01, 0.01, 0.01]])
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(24 * 64, 10)).eval()


def test_a_job_searches_ships_and_reloads_a_modifier_that_one_new_file_adds(added, start, tmp_path):
    x = torch.from_numpy(digits()[0])
    np.savez(tmp_path / "x.npz", x=x)
    path = prunery.export(model(), (x[:2],), tmp_path / "model.pt2")
    job = start(path, tmp_path / "x.npz", goal={"macs": 0.15}, budget={"trials": 3})
    report = job.verify(winner := job.search())
    step, resized = job.runs[winner].step, prunery.apply_recipe(model(), job.best)

    assert step.plan.of("pointwise") == {"2": 1} and step.plan.of("narrow")
    assert "pointwise" in job.state.cuts[2].params
    assert report.verdict == "met" and report.pruned.macs == job.runs[winner].outcome.macs
    assert resized[2].weight.shape[2:] == (1, 1) and report.onnx.written
    torch.testing.assert_close(resized(x), prunery.load(job.best)(x))
