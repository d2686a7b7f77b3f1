"""Which kinds of quantisation suit a model."""

from pruning.cutters.base import Cutter
from pruning.graph.counting import node_macs
from pruning.plan import Method
from pruning.runtimes.base import Runtime

_MUCH = 0.1
"""A method is tried if the layers that it suits hold this share of the MACs or the parameters."""


def int8_methods(cutter: Cutter, runtime: Runtime) -> list[Method]:
    """The likeliest first. Dynamic quantisation leaves convolutions alone, and static leaves embeddings and LSTMs."""
    analysis, costs = cutter.analysis, cutter.costs
    macs, dense = node_macs(analysis), analysis.network
    convolutions = [layer for layer in analysis.layers if layer.operator.startswith("conv")]
    work = sum(macs[node] for node in {layer.node for layer in convolutions}) / max(float(costs.macs(*costs.dense)), 1)
    tensors = dense.tensors
    weights = sum(tensors[layer.weight].numel() for layer in convolutions) / max(dense.count_parameters(), 1)
    methods: list[Method] = ["static", "dynamic"] if work > 0.5 else ["dynamic", "static"]
    if work > 1 - _MUCH and weights > 0.5:
        methods.remove("dynamic")
    return [method for method in methods if method in runtime.int8_methods]
