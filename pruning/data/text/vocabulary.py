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
    placeholders = [node for node in network.graph.nodes if node.op == "placeholder"]
    size = _table_size(network, placeholders[list(network.signature.inputs).index(input_name)])
    if size is not None and ids.size and not (ids.min() >= 0 and ids.max() < size):
        worst = int(ids.min() if ids.min() < 0 else ids.max())
        detail = f"{title} has the token id {worst}, but the model's vocabulary runs from 0 to {size - 1}."
        raise InputError("token_range", detail, "Tokenise the text with the model's own tokenizer.")


def _table_size(network: Network, ids: fx.Node) -> int | None:
    for user in ids.users:
        family = getattr(user.target, "overloadpacket", None)
        table = user.args[0] if user.args else None
        if family is aten.embedding and isinstance(table, fx.Node) and table.op == "get_attr":
            return len(network.tensors[str(table.target)])
        if family in _SAME_VALUES and (size := _table_size(network, user)):
            return size
    return None
