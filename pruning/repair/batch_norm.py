"""Recalibrating batch norms (Li and others 2020, "EagleEye")."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.graph.arguments import argument, operator_name
from pruning.graph.network import Network
from pruning.graph.stepping import Stepper
from pruning.resources import yield_resources
from pruning.skips import note_skip


def batch_norms(network: Network) -> set[str]:
    calls = (node for node in network.graph.nodes if node.op == "call_function")
    return {node.name for node in calls if "batch_norm" in operator_name(node)}


@torch.no_grad()
def recalibrate(network: Network, batches: Sequence[Batch], skip: Collection[str | None] = ()) -> None:
    """Set each batch norm's statistics, in place, to those of what now reaches it."""
    norms = batch_norms(network).difference(skip)
    if not norms:
        return
    stepper = Stepper(network, [[tensor.clone() for tensor in batch.inputs] for batch in batches])
    for node in stepper:
        if node.name not in norms:
            continue
        stored = [argument(node, name) for name in ("running_mean", "running_var")]
        if None in stored:
            continue
        if any(entry.op != "get_attr" or len(entry.users) > 1 for entry in stored):
            note_skip("Batch norms that share their statistics with another layer were not recalibrated.")
            continue
        yield_resources()
        for entry, value in zip(stored, channel_statistics(stepper[node.all_input_nodes[0].name]), strict=True):
            stepper[entry.name][0].copy_(value)


def channel_statistics(batches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    inputs = [x.float() for x in batches]
    dims = [dim for dim in range(inputs[0].ndim) if dim != 1]
    count = sum(x.numel() // x.shape[1] for x in inputs)
    mean = torch.stack([x.sum(dims) for x in inputs]).sum(0) / count
    square = torch.stack([x.square().sum(dims) for x in inputs]).sum(0) / count
    return mean, (square - mean.square()).clamp_min(0)
