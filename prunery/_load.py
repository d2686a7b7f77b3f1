"""A pruned model as a module that trains and moves like any other."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from prunery._archive import read_model
from prunery._modes import set_training


class PrunedModule(fx.GraphModule):
    """An exported graph has its mode and its device baked into arguments. This keeps them in step with the module."""

    def train(self, mode: bool = True) -> Self:
        set_training(self.graph, mode)
        self.recompile()
        return super().train(mode)

    # Every move between devices comes through here, also when it is asked of a parent module.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        device = next((tensor.device for tensor in (*self.parameters(), *self.buffers())), torch.device("cpu"))
        for node in self.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda value: device if isinstance(value, torch.device) else value
            )
        self.recompile()
        return self


def load(path: str | os.PathLike[str]) -> nn.Module:
    """Open a result folder, or its `model.pt2`, in eval mode. `.train()`, `.eval()` and `.to(device)` work on it.

    It runs no code from the file.
    """
    graph_module = read_model(Path(path)).module()
    return PrunedModule(graph_module, graph_module.graph, "PrunedModule").eval()
