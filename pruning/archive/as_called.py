"""A network as a plain graph module that is called as the user's model is. It refers to no class of ours."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import fx

from pruning.archive.calls import Call
from pruning.archive.reader import read
from pruning.archive.samples import sample_inputs
from pruning.graph.batch_axes import as_original
from pruning.graph.network import Network


@dataclass(frozen=True)
class AsCalled:
    network: Network

    @property
    def names(self) -> tuple[str, ...]:
        """Of all the arguments."""
        return (*self._call.names, *self._call.kwargs)

    def example(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments like those of the export, whose own are in a pickle."""
        return self._call.nest_inputs(sample_inputs(self.network.signature))

    def module(self) -> fx.GraphModule:
        graph, call = fx.Graph(), self._call
        tracer = fx.proxy.GraphAppendingTracer(graph)
        given = {name: fx.Proxy(graph.placeholder(name), tracer) for name in self.names}
        # A graph module keeps only the tensors that its graph names, and the state dict must have them all.
        stored = {name: graph.create_node("get_attr", name) for name in self.network.tensors}
        inputs = call.flatten_inputs(tuple(given[name] for name in call.names), given)

        flat = self.network.graph
        copies = dict(zip(flat.find_nodes(op="placeholder"), (tensor.node for tensor in inputs), strict=True))
        copies |= {node: stored[str(node.target)] for node in flat.find_nodes(op="get_attr")}
        outputs: Any = graph.graph_copy(flat, copies)
        graph.output(_with_ordered_dicts(graph, call.nest_outputs(outputs)))
        for node in graph.nodes:
            node.meta.pop("info", None)
        return fx.GraphModule(self.network.module, graph)

    @property
    def _call(self) -> Call:
        return self.network.signature.call


def read_as_called(path: Path) -> AsCalled:
    return AsCalled(as_original(read(path)))


def _with_ordered_dicts(graph: fx.Graph, nesting: Any) -> Any:
    """fx writes every mapping as a plain dict."""
    if isinstance(nesting, dict):
        items = {key: _with_ordered_dicts(graph, child) for key, child in nesting.items()}
        return graph.call_function(OrderedDict, (items,)) if isinstance(nesting, OrderedDict) else items
    if isinstance(nesting, tuple | list):
        return type(nesting)(_with_ordered_dicts(graph, child) for child in nesting)
    return nesting
