"""Running a graph one node at a time, to look at or change what flows through it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from pruning.graph.network import Dynamic, Network, TensorInfo


class Stepper:
    """Takes several batches through a graph side by side, and frees each value after its last use."""

    def __init__(self, network: Network, batches: Sequence[Sequence[Tensor]]) -> None:
        self._graph, self._tensors = network.graph, network.tensors
        names = [node.name for node in self._graph.find_nodes(op="placeholder")]
        self._values: list[dict[str, Any]] = [dict(zip(names, inputs, strict=True)) for inputs in batches]
        self._last_use = {source: node for node in self._graph.nodes for source in node.all_input_nodes}
        self._done: Collection[str] = ()

    def snapshot(self) -> list[dict[str, Any]]:
        """While it pauses: copies of the values that are still needed, but for the network's own tensors."""
        stored = {node.name for node in self._graph.find_nodes(op="get_attr")}
        return deepcopy([{name: x for name, x in values.items() if name not in stored} for values in self._values])

    def resume(self, snapshot: list[dict[str, Any]], done: Collection[str]) -> None:
        """Before it starts: skip the nodes that are `done`, which another network shares with this one."""
        self._values, self._done = deepcopy(snapshot), done

    def __iter__(self) -> Iterator[fx.Node]:
        return self.pausing_at({node.name for node in self._graph.nodes})

    def pausing_at(self, names: Collection[str], to_end: bool = True) -> Iterator[fx.Node]:
        """Yields these nodes while their inputs exist. One runs when the caller asks for its values, or moves on.

        The nodes between two of them run on one batch after another, so their values are never held for all batches.
        """
        stretch: list[fx.Node] = []
        for node in self._graph.nodes:
            if node.name in self._done:
                continue
            if node.name in names:
                self._run_by_batch(stretch)
                stretch = []
                yield node
            stretch.append(node)
        self._run_by_batch(stretch if to_end else [])

    def __contains__(self, name: str) -> bool:
        return name in self._values[0]

    def __getitem__(self, name: str) -> list[Any]:
        """A node's value for each batch."""
        return [values[name] for values in self._values]

    def run(self, node: fx.Node, change: Callable[[str, Any], Any] = lambda _, value: value) -> list[Any]:
        """`change` may replace an input, by node name, for this call alone."""
        if node.name not in self:
            for values in self._values:
                values[node.name] = self._call(node, lambda source, at=values: change(source.name, at[source.name]))
        return self[node.name]

    def peek(self, node: fx.Node) -> Iterator[Any]:
        """A node's value for each batch, which is not kept."""
        return (self._call(node, lambda source, at=values: at[source.name]) for values in self._values)

    def _run_by_batch(self, nodes: Sequence[fx.Node]) -> None:
        for values in self._values:
            for node in nodes:
                if node.name not in values:
                    values[node.name] = self._call(node, lambda source, at=values: at[source.name])
                for source in node.all_input_nodes:
                    if self._last_use[source] is node and node.op != "output":
                        del values[source.name]

    def _call(self, node: fx.Node, value_of: Callable[..., Any]) -> Any:
        if node.op == "get_attr":
            return self._tensors[str(node.target)]
        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        return args[0] if isinstance(node.target, str) else node.target(*args, **kwargs)


@torch.no_grad()
def sized_for(network: Network, inputs: Sequence[Tensor]) -> Network:
    """The same network, with every size that it records, or its hint, set to what these inputs make it."""
    graph = network.copy_graph()
    sized = Network.build(graph, network.tensors, network.signature, network.extras)
    stepper = Stepper(sized, [[tensor.clone() for tensor in inputs]])
    for node in stepper:
        (value,), info = stepper.run(node), node.meta.get("info")
        if isinstance(info, TensorInfo):
            node.meta["info"] = _with_sizes(info, value)
        elif info and node.op != "output":
            node.meta["info"] = [entry and _with_sizes(entry, item) for entry, item in zip(info, value, strict=False)]
    return sized


def _with_sizes(info: TensorInfo, value: Tensor | None) -> TensorInfo:
    if value is None or value.ndim != len(info.shape):
        return info
    pairs = zip(info.shape, value.shape, strict=True)
    return replace(info, shape=tuple(replace(size, hint=n) if isinstance(size, Dynamic) else n for size, n in pairs))
