"""Keeping gradients channels-last.

The gradient of a slice, a pad or a mean comes back in the default layout. A residual stream then carries that layout
through the whole model, and every kernel on the way takes its slow path for mixed layouts.
"""

import torch
from torch import Tensor, fx

from pruning.graph.arguments import operator_name

_KEEP_LAYOUT = ("conv", "batch_norm", "relu", "add")


def keep_gradient_layouts(graph: fx.Graph) -> None:
    """Changes the graph in place."""
    for node in list(graph.nodes):
        if node.op != "call_function" or len(getattr(node.meta.get("info"), "shape", ())) != 4:
            continue
        if any(user.op == "call_function" and not operator_name(user).startswith(_KEEP_LAYOUT) for user in node.users):
            with graph.inserting_after(node):
                graph.call_function(hold_layout, (node,))


def hold_layout(value: Tensor) -> None:
    if value.requires_grad and value.is_contiguous(memory_format=torch.channels_last) and not value.is_contiguous():
        value.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
