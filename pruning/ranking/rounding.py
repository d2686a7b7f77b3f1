"""Which layers suffer most from int8.

The runtime's quantiser takes seconds, so trying each layer in turn would take minutes. Here the rounding error of each
layer is added behind a gate. Divergence grows as the square of these errors, so one backward pass to the gates shares
it out among the layers.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.graph.arguments import operator_name
from pruning.graph.ledger import Layer
from pruning.graph.stepping import Stepper
from pruning.plan import Scheme
from pruning.resources import yield_resources
from pruning.structure.analysis import Analysis
from pruning.tasks import Task

_GATE = 0.25
"""Only this share of each error is added, which keeps a model that int8 wrecks where the square law holds."""
_LARGEST_WEIGHT = 63
"""Weights have 7 bits."""


def rounding_harm(
    analysis: Analysis, names: Sequence[str], scheme: Scheme, task: Task, batches: Sequence[Batch]
) -> dict[str, float]:
    """The share of the divergence that comes from each of the named layers."""
    network = analysis.network
    layers = {layer.node: layer for layer in analysis.ledger.layers if layer.name in names}
    outputs = _stored_outputs(analysis, layers) if scheme.needs_calibration else {}
    gates = {name: torch.tensor(_GATE, device=network.device, requires_grad=True) for name in names}
    harm = torch.zeros(len(gates))

    def rounded(layer: Layer | None, source: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.ndim < 2:
            return value
        if source in outputs:
            return value + gates[outputs[source]] * _activation_error(value)
        if layer is None:
            return value
        if source in analysis.coupling.weights:
            return value.detach() + gates[layer.name] * _weight_error(value, layer.outputs.size)
        return value + gates[layer.name] * _activation_error(value)

    for batch in batches:
        yield_resources()
        with torch.no_grad():
            exact = network(*(tensor.clone() for tensor in batch.inputs))
        with torch.enable_grad():
            stepper = Stepper(network, [[tensor.clone() for tensor in batch.inputs]])
            for node in stepper:
                stepper.run(node, partial(rounded, layers.get(node.name)))
            divergence = task.whole_divergence(stepper[network.graph.output_node().name][0], exact, batch)
            gradients = torch.autograd.grad(divergence, list(gates.values()), materialize_grads=True)
        harm += torch.stack(gradients).nan_to_num(0, 0, 0).cpu()
    harm = harm.clamp_min(0)
    return dict(zip(names, (harm / harm.sum().clamp_min(1e-30)).tolist(), strict=True))


def _stored_outputs(analysis: Analysis, layers: dict[str, Layer]) -> dict[str, str]:
    """The node that gives each convolution's int8 output, with the layer's name. A ReLU is applied before rounding."""
    found = {}
    for node in analysis.network.graph.nodes:
        if node.name in layers and layers[node.name].operator.startswith("conv"):
            last = next((user for user in node.users if operator_name(user) == "batch_norm"), node)
            if not any(operator_name(user).startswith(("relu", "hardtanh")) for user in last.users):
                found[last.name] = layers[node.name].name
    return found


@torch.no_grad()
def _activation_error(values: Tensor) -> Tensor:
    step = ((values.max().clamp_min(0) - values.min().clamp_max(0)) / 255).clamp_min(1e-20)
    return (values / step).round() * step - values


@torch.no_grad()
def _weight_error(weights: Tensor, outputs: int) -> Tensor:
    channel = 0 if len(weights) == outputs else weights.ndim - 1
    largest = weights.abs().amax([dim for dim in range(weights.ndim) if dim != channel], keepdim=True)
    step = (largest / _LARGEST_WEIGHT).clamp_min(1e-20)
    return (weights / step).round() * step - weights
