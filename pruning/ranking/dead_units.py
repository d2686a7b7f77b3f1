"""Units that carry nothing, as after a pruning mask or a zeroed scale, however large their other weights are."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from pruning.archive.samples import sample_inputs
from pruning.graph.ledger import Consumer
from pruning.graph.stepping import Stepper
from pruning.ranking.criteria import Ranking
from pruning.skips import note_skip
from pruning.structure.analysis import Analysis, Group

ZERO, CONSTANT, LIVE = 0, 1, 2
_NOISE_SCALES = (1, -1, 100, -100)
"""With both signs and a large scale, a ReLU fires whatever its bias."""


@dataclass(frozen=True)
class DeadUnits:
    states: NDArray[np.int64]
    """By unit: the most that any layer gets from it."""

    def first_in(self, group: Group, ranking: Ranking) -> Ranking:
        """The ranking with the zero units first, then the constant ones, both at no cost."""
        states = self.states[group.units][ranking.order]
        # A group with no live unit is switched off by the sample, such as by its mask.
        if len(set(states == LIVE)) == 1:
            return ranking
        order = np.argsort(states, kind="stable")
        costs = np.where(states == LIVE, np.diff(ranking.errors), 1e-12)
        return Ranking(ranking.order[order], np.concatenate([[0], np.cumsum(costs[order])]))


@torch.no_grad()
def find_dead_units(analysis: Analysis) -> DeadUnits:
    """Every layer is given noise, so that the answer holds for any data, and needs none."""
    states = np.full(len(analysis.units.lock), ZERO)
    try:
        for consumer, found in _states_by_consumer(analysis):
            np.maximum.at(states, analysis.units.of_id[consumer.axis.span], found)
    except (RuntimeError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        note_skip(f"Units that are always zero were not looked for, because the model fails on noise: {error}"[:300])
        states[:] = LIVE
    return DeadUnits(states)


def _states_by_consumer(analysis: Analysis) -> list[tuple[Consumer, NDArray[np.int64]]]:
    network, layers, found = analysis.network, {layer.node for layer in analysis.ledger.layers}, []
    inputs = sample_inputs(network.signature)
    stepper = Stepper(network, [[x.to(network.device, copy=True) for x in inputs] for _ in _NOISE_SCALES])
    consumers, generator = defaultdict(list), torch.Generator().manual_seed(0)
    for consumer in analysis.ledger.consumers:
        consumers[consumer.node].append(consumer)

    def noises(values: list[Tensor]) -> list[Tensor]:
        """One for each run."""
        if any(value.shape != values[0].shape for value in values):
            return values
        noise = torch.randn(values[0].shape, generator=generator).to(values[0])
        return [scale * noise for scale in _NOISE_SCALES]

    for node in stepper:
        replaced = {}
        for consumer in consumers[node.name]:
            if (source := _source(analysis, node, consumer)) is None:
                found.append((consumer, np.full(consumer.axis.size, LIVE)))
                continue
            name, dim = source
            found.append((consumer, _states(stepper[name], dim, stepper[consumer.weight][0], consumer.weight_dim)))
            replaced[name] = iter(noises(stepper[name]))
        outputs = stepper.run(node, lambda name, value, by=replaced: next(by[name]) if name in by else value)  # type: ignore[misc]
        # An embedding or a depthwise convolution takes no noise, so its output is varied instead.
        if node.name in layers and not consumers[node.name] and isinstance(outputs[0], Tensor):
            for output, noise in zip(outputs, noises(outputs), strict=True):
                output.mul_(noise)
    return found


def _source(analysis: Analysis, node: fx.Node, consumer: Consumer) -> tuple[str, int] | None:
    """The input and its dimension that the layer sums over. None if that is inside it, as an LSTM's state is."""
    for source in node.all_input_nodes:
        axes = analysis.coupling.axes.get(source.name) or ()
        if source.name not in analysis.coupling.weights and consumer.axis in axes and node.args.count(source) == 1:
            return source.name, axes.index(consumer.axis)
    return None


def _states(inputs: list[Tensor], dim: int, weight: Tensor, weight_dim: int) -> NDArray[np.int64]:
    values = torch.cat([x.movedim(dim, 0)[..., None].flatten(1) for x in inputs], 1)
    if not values.numel():
        return np.full(len(values), LIVE)
    least, most = values.aminmax(dim=1)
    states = torch.where((least == most) & most.isfinite(), torch.where(most == 0, ZERO, CONSTANT), LIVE)
    if weight.shape[weight_dim] == len(states):
        states[~weight.movedim(weight_dim, 0).reshape(len(states), -1).any(1)] = ZERO
    return states.cpu().numpy()
