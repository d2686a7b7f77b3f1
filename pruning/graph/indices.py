"""Integer inputs that point into another input, as a graph's edges point at its nodes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from pruning.graph.arguments import argument, has_argument, operator_name
from pruning.graph.network import Dynamic, TensorInfo

_INDEX_TYPES = (torch.int32, torch.int64)
_PASSES_INDICES_ON = ("getitem", "cat", "stack", "_to_copy", "clone", "repeat", "flip", "index", "add", "sub")
"""Beside views. A sort is not among them: its result is in range for any input."""


def indexed_axes(graph: fx.Graph) -> set[tuple[int, int | Dynamic]]:
    """Each axis, with its size, of a value that comes from the inputs and is indexed by an input's values.

    The indices hold only at that size or a larger one.
    """
    varying = set(graph.find_nodes(op="placeholder"))
    indices = {node for node in varying if node.meta["info"].dtype in _INDEX_TYPES}
    found = set()
    for node in graph.nodes:
        if node.op != "call_function" or not varying.intersection(node.all_input_nodes):
            continue
        varying.add(node)
        source, info = node.all_input_nodes[0], node.all_input_nodes[0].meta.get("info")
        if source in varying and isinstance(info, TensorInfo) and info.shape:
            axes = (axis % len(info.shape) for axis, index in _indices_of(node) if index in indices)
            found |= {(axis, info.shape[axis]) for axis in axes}
        # Offsets divide the ids into bags, so neither can be resized alone.
        if "embedding_bag" in operator_name(node) and argument(node, "offsets") in indices:
            found |= {(0, argument(node, name).meta["info"].shape[0]) for name in ("indices", "offsets")}
        if source in indices and (getattr(node.target, "is_view", False) or operator_name(node) in _PASSES_INDICES_ON):
            indices.add(node)
    return found


def _indices_of(node: fx.Node) -> Iterator[tuple[int, Any]]:
    """What each axis of the first argument is indexed by."""
    if isinstance(indices := argument(node, "indices"), list | tuple):
        yield from enumerate(indices)
    elif operator_name(node) == "embedding":
        yield 0, indices
    elif has_argument(node, "index") and has_argument(node, "dim"):
        yield argument(node, "dim"), argument(node, "index")
