"""Running many variants of a network on the same inputs, each from about where it first differs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from pruning.graph.network import Network
from pruning.graph.stepping import Stepper

_MOST_BYTES = 256 * 2**20
"""Of the values that are kept. The earliest go first, since they are the largest and save least."""


class HeadStarts:
    @torch.no_grad()
    def __init__(self, dense: Network, batches: Sequence[Sequence[Tensor]], places: Sequence[str]) -> None:
        """Keeps the dense network's values from just before the nodes named in `places`."""
        self._tensors, self._batches, self._steps = dense.tensors, batches, _steps(dense)
        stepper, self._kept = self._from_the_start(dense), dict[int, list[dict[str, Any]]]()
        for node in stepper.pausing_at(places, to_end=False):
            self._kept[self._steps.index(node)] = stepper.snapshot()
            while _bytes(list(self._kept.values())) > _MOST_BYTES:
                del self._kept[min(self._kept)]

    def stepper(self, variant: Network) -> Stepper:
        pairs, tensors = enumerate(zip(self._steps, _steps(variant), strict=False)), variant.tensors
        shared = next((at for at, (ours, theirs) in pairs if not self._is_same(ours, theirs, tensors)), 0)
        stepper = self._from_the_start(variant)
        if start := max((at for at in self._kept if at <= shared), default=0):
            stepper.resume(self._kept[start], {node.name for node in self._steps[:start]})
        return stepper

    def _from_the_start(self, network: Network) -> Stepper:
        """On copies, since a graph may write to its inputs."""
        return Stepper(network, [[tensor.clone() for tensor in inputs] for inputs in self._batches])

    def _is_same(self, ours: fx.Node, theirs: fx.Node, tensors: Mapping[str, Tensor]) -> bool:
        # As text, each argument that is a node is its name.
        if any(str(getattr(ours, part)) != str(getattr(theirs, part)) for part in ("name", "target", "args", "kwargs")):
            return False
        names = (str(source.target) for source in ours.all_input_nodes if source.op == "get_attr")
        return all(tensors[name] is self._tensors[name] or tensors[name].equal(self._tensors[name]) for name in names)


def _steps(network: Network) -> list[fx.Node]:
    return [node for node in network.graph.nodes if node.op != "get_attr"]


def _bytes(values: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
