"""How much an error in each direction of a layer's outputs matters: the covariance of their gradients.

It is the output half of the Fisher information as K-FAC factors it (Martens and Grosse 2015), and needs no labels.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.graph.network import Network
from pruning.matmul import gram
from pruning.resources import yield_resources
from pruning.tasks.base import Task

_NOISE = 0.3
"""Of the outputs' spread. Less would count only the rows that the model is unsure of."""
_DIRECTIONS = 256
"""That are kept whole. Of the others, only each output's variance is."""
_DAMPING = 0.02
"""Of the mean variance. It keeps some weight on what these rows' gradients happen to miss."""


def gradient_covariances(
    network: Network, task: Task, batches: Sequence[Batch], channels: Mapping[str, int], seed: int
) -> dict[str, Tensor]:
    """For each node in `channels`, which gives the axis of its features. `covariance_of` unpacks one."""
    sums: dict[str, Tensor] = {}
    zero, generator = torch.zeros((), device=network.device, requires_grad=True), torch.Generator().manual_seed(seed)

    def tap(value: Tensor, name: str) -> Tensor:
        def gather(gradient: Tensor) -> None:
            rows = gradient.movedim(channels[name], -1).flatten(0, -2).float()
            sums[name] = gram(rows) + sums.get(name, 0)

        (value := value + zero).register_hook(gather)
        return value

    graph = network.copy_graph()
    for node in [node for node in graph.nodes if node.name in channels]:
        with graph.inserting_after(node):
            tapped = graph.call_function(tap, (node, node.name))
        node.replace_all_uses_with(tapped, lambda user, tapped=tapped: user is not tapped)
    tensors = {name: tensor.detach() for name, tensor in network.tensors.items()}
    tapped_network = Network.build(graph, tensors, network.signature, {})
    with torch.enable_grad():
        for batch in batches:
            yield_resources()
            outputs = tapped_network(*(tensor.clone() for tensor in batch.inputs))
            if pairs := _random_directions(task, outputs, batch, generator):
                torch.autograd.grad([output for output, _ in pairs], zero, [direction for _, direction in pairs])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return {name: _packed(total.nan_to_num(0, 0, 0).cpu()) for name, total in sums.items()}


def covariance_of(packed: Tensor, kept: Tensor) -> Tensor:
    """Among the outputs that are `kept`."""
    variances, directions = packed[0, kept], packed[1:, kept]
    return directions.T @ directions + variances.diag()


def _random_directions(
    task: Task, outputs: Sequence[Tensor], batch: Batch, generator: torch.Generator
) -> list[tuple[Tensor, Tensor]]:
    """For each output, a direction whose covariance is about the curvature of the divergence there."""
    dense, real = [output.detach() for output in outputs], [at for at, x in enumerate(outputs) if x.requires_grad]
    moved, noises = list(dense), []
    for at in real:
        finite = dense[at].nan_to_num(0, 0, 0)
        noises.append(_NOISE * finite.std(correction=0) * torch.randn(finite.shape, generator=generator).to(finite))
        moved[at] = (dense[at] + noises[-1]).requires_grad_()
    if not real:
        return []
    slopes = torch.autograd.grad(
        task.whole_divergence(moved, dense, batch), [moved[at] for at in real], allow_unused=True
    )
    found = []
    for at, noise, slope in zip(real, noises, slopes, strict=True):
        if slope is not None and slope.ndim:
            # The slope is the curvature times the noise. Over the root of this, only a root of the curvature is left.
            size = (slope * noise).reshape(len(slope), -1).sum(1).clamp_min(1e-20).sqrt()
            found.append((outputs[at], (slope / size.view(-1, *[1] * (slope.ndim - 1))).nan_to_num(0, 0, 0)))
    return found


def _packed(covariance: Tensor) -> Tensor:
    """Its first row holds variances, and the others its main directions."""
    vectors, values, _ = torch.svd_lowrank(covariance, min(_DIRECTIONS, len(covariance)))
    directions = (vectors * values.sqrt()).T
    rest = (covariance.diagonal() - directions.square().sum(0)).clamp_min(0)
    return torch.cat([(rest + _DAMPING * covariance.diagonal().mean() + 1e-30)[None], directions])
