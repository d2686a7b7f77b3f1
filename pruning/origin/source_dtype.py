"""A half-precision checkpoint is pruned in float32, and its weights go back in the type that they came in."""

import torch
from torch import Tensor

from pruning.graph.network import Network
from pruning.origin.record import origin_of


def source_dtype(network: Network) -> torch.dtype:
    origin = origin_of(network.extras)
    return getattr(torch, origin.dtype) if origin else torch.float32


@torch.no_grad()
def round_to_source(network: Network) -> None:
    """In place. Done before scoring, it gives every file of a result the values that were scored."""
    if (dtype := source_dtype(network)) != torch.float32:
        for parameter in network.module.parameters():
            if parameter.dtype == torch.float32:
                parameter.copy_(parameter.to(dtype))


def as_stored(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """What `dtype` cannot hold exactly, such as a norm's statistics, stays as it is."""
    tensor = tensor.detach()
    if tensor.dtype != torch.float32 or dtype == torch.float32:
        return tensor
    return narrow if tensor.equal((narrow := tensor.to(dtype)).float()) else tensor
