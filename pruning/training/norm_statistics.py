"""Readying batch norms for training mode."""

from collections.abc import Sequence

import torch

from pruning.data.batch import Batch
from pruning.graph.arguments import argument
from pruning.graph.network import Network
from pruning.graph.stepping import Stepper
from pruning.repair.batch_norm import batch_norms, channel_statistics


@torch.no_grad()
def match_statistics(network: Network, batches: Sequence[Batch]) -> None:
    """Give each norm the statistics of what reaches it, and the weight and bias that keep its output as it is.

    Repair fits each layer to the statistics that its norm has stored. Training mode swaps those for the batch's, which
    would undo much of the repair in the first step.
    """
    norms = batch_norms(network)
    stepper = Stepper(network, [[tensor.clone() for tensor in batch.inputs] for batch in batches])
    for node in stepper:
        if node.name not in norms:
            continue
        stored = [argument(node, name) for name in ("running_mean", "running_var", "weight", "bias")]
        if any(entry is None or entry.op != "get_attr" or len(entry.users) > 1 for entry in stored):
            continue
        (mean, variance, weight, bias), eps = (stepper[entry.name][0] for entry in stored), argument(node, "eps")
        new_mean, new_variance = channel_statistics(stepper[node.all_input_nodes[0].name])
        slope = weight / (variance + eps).sqrt()
        bias += slope * (new_mean - mean)
        weight.copy_(slope * (new_variance + eps).sqrt())
        mean.copy_(new_mean)
        variance.copy_(new_variance)
