"""Which schemes suit a model."""

from pruning.plan import DYNAMIC_INT8, STATIC_INT8, Scheme
from pruning.structure.analysis import Analysis
from pruning.structure.counting import node_macs

_MUCH = 0.1
"""A scheme is tried if the layers that it suits hold this share of the MACs or the parameters."""


def suitable_schemes(analysis: Analysis) -> list[Scheme]:
    """The likeliest first. Dynamic quantisation leaves convolutions alone, and static leaves embeddings and LSTMs."""
    macs, dense, tensors = node_macs(analysis), analysis.network, analysis.network.tensors
    convolutions = [layer for layer in analysis.layers if layer.operator.startswith("conv")]
    work = sum(macs[node] for node in {layer.node for layer in convolutions}) / max(macs.total(), 1)
    weights = sum(tensors[layer.weight].numel() for layer in convolutions) / max(dense.count_parameters(), 1)
    if work > 1 - _MUCH and weights > 0.5:
        return [STATIC_INT8]
    return [STATIC_INT8, DYNAMIC_INT8] if work > 0.5 else [DYNAMIC_INT8, STATIC_INT8]
