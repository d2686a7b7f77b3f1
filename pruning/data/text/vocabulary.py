"""Checking token ids against the embedding table that the model looks them up in."""

import numpy as np
import torch
from torch import fx

from prunery.errors import InputError
from pruning.graph.network import Network

aten = torch.ops.aten
_VIEWS = (aten.view, aten.reshape, aten.transpose, aten.permute, aten.select)
_SAME_VALUES = (*_VIEWS, aten.to, aten._to_copy, aten.clone, aten.contiguous)


def check_token_ids(network: Network, input_name: str, ids: np.ndarray, title: str) -> None:
    """On a GPU, an id out of range triggers a device-side assert that breaks every later CUDA call."""
    users = (user for node in nodes_with_ids(network, input_name) for user in node.users)
    reads = (
        user.all_input_nodes[0] for user in users if getattr(user.target, "overloadpacket", None) is aten.embedding
    )
    size = next((len(network.tensors[str(node.target)]) for node in reads if node.op == "get_attr"), None)
    if size is not None and ids.size and not (ids.min() >= 0 and ids.max() < size):
        worst = int(ids.min() if ids.min() < 0 else ids.max())
        detail = f"{title} has the token id {worst}, but the model's vocabulary runs from 0 to {size - 1}."
        raise InputError("token_range", detail, "Tokenise the text with the model's own tokenizer.")


def nodes_with_ids(network: Network, input_name: str) -> list[fx.Node]:
    """The input, and what only rearranges it."""
    found = [network.graph.find_nodes(op="placeholder")[list(network.signature.inputs).index(input_name)]]
    for node in found:
        found += [user for user in node.users if getattr(user.target, "overloadpacket", None) in _SAME_VALUES]
    return found
