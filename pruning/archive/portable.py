"""Making a graph independent of the device that it was exported on."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from pruning.graph.arguments import mutates, operator_name

aten = torch.ops.aten

CUDA_ATTENTION = {
    f"torch.ops.aten._scaled_dot_product_{kernel}_attention.default" for kernel in ("flash", "efficient", "cudnn")
}
"""What decomposing on a GPU leaves of attention. None of them runs on the CPU, so they are read as the general one."""
_RESHAPE_FOR = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


def general_attention_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Those of `scaled_dot_product_attention`, by name, from those of a fused kernel."""
    shared = {
        name: given[name] for name in ("query", "key", "value", "dropout_p", "is_causal", "scale") if name in given
    }
    queries, keys = (given[name].meta["info"].shape[-3] for name in ("query", "key"))
    return shared | {"attn_mask": given.get("attn_bias")} | ({"enable_gqa": True} if queries != keys else {})


def views_to_reshapes(graph: fx.Graph) -> None:
    """`view` fails unless the strides allow it, and they depend on the kernel that ran. The model's `.contiguous()`
    is no help: export drops it where it was idle. `reshape` copies only where `view` would fail.
    """
    for node in graph.nodes:
        if node.target in _RESHAPE_FOR and not _writes_through(node):
            node.meta["written_as"] = operator_name(node)
            node.target = _RESHAPE_FOR[node.target]


def _writes_through(view: fx.Node) -> bool:
    """Whether something changes the view in place, and its base is used apart from it. A copy would lose the change."""
    if not any(map(mutates, _aliases(view))):
        return False
    base = view
    while _is_alias(base):
        base = base.all_input_nodes[0]
        if base.op != "call_function" or sum(user.target is not aten.sym_size.int for user in base.users) > 1:
            return True
    return False


def _aliases(node: fx.Node) -> Iterator[fx.Node]:
    waiting = [node]
    while waiting:
        base = waiting.pop()
        found = [user for user in base.users if _is_alias(user) and user.all_input_nodes[0] is base]
        waiting += found
        yield from found


def _is_alias(node: fx.Node) -> bool:
    """Whether it may share memory with its first input. What is no operator picks one of several results."""
    is_call = node.op == "call_function" and bool(node.all_input_nodes)
    return is_call and (mutates(node) or getattr(node.target, "is_view", True))
