"""A model as the engine holds it: a flat graph of ATen operators, its tensors and how it is called."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from pruning.graph.recurrent import flatten_recurrent_weights


@dataclass(frozen=True)
class Dynamic:
    """A size that depends on the input."""

    expression: str
    """Equal text means equal size. A plain symbol is its name, such as `s0`."""
    hint: int
    """The size at the export's example input."""
    factor: int = 1
    """The constant in a product such as `8*s0`, where batch and heads share an axis."""


@dataclass(frozen=True)
class TensorInfo:
    """What `node.meta["info"]` holds for a tensor. A node with several results holds a list, None for a non-tensor."""

    shape: tuple[int | Dynamic, ...]
    dtype: torch.dtype

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size.hint if isinstance(size, Dynamic) else size for size in self.shape)


@dataclass(frozen=True)
class BatchAxes:
    """Where the batch lies in each input and output. None for one without it, such as an input that all rows share."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]


@dataclass(frozen=True)
class Signature:
    """How a network is called. One that was read from a file has the batch first in every input."""

    inputs: dict[str, TensorInfo]
    """The tensor inputs by name, in the order of the graph's placeholders."""
    outputs: dict[str, TensorInfo]
    """The tensor outputs by path (`logits`, `masks.0`, `0`), in the order that the graph returns them."""
    ranges: dict[str, tuple[int, int | None]]
    """The least and greatest size of each symbol."""
    call: Any = None
    """Argument names, nesting and constant leaves. Only `pruning.archive` looks inside."""
    examples: Mapping[str, Tensor] = field(default_factory=dict, compare=False, repr=False)
    """The values of integer inputs in the export's example, where they are known."""
    pixels: Mapping[str, Tensor] = field(default_factory=dict, compare=False, repr=False)
    """Some values of the example's float inputs, flat, where they are known. They show the scale of pixels."""
    batch_axes: BatchAxes | None = None
    """None if the batch comes first everywhere."""
    original: Signature | None = None
    """How the user calls the model, if with other batch axes. `pruning.graph.batch_axes` converts."""

    @property
    def input_axes(self) -> tuple[int | None, ...]:
        return self.batch_axes.inputs if self.batch_axes else (0,) * len(self.inputs)

    @property
    def fixed_batch(self) -> int | None:
        shape = next(iter(self.inputs.values())).shape
        return shape[0] if shape and isinstance(shape[0], int) else None

    @property
    def shared_inputs(self) -> list[str]:
        """Those that have no batch axis in the user's call. The network reads their first row."""
        return [
            name for name, axis in zip(self.inputs, (self.original or self).input_axes, strict=True) if axis is None
        ]

    @property
    def least_batch(self) -> int:
        leading = next(iter(self.inputs.values())).shape[:1]
        ranges = [self.ranges.get(getattr(size, "expression", ""), (1, None)) for size in leading]
        return self.fixed_batch or max([1, *(least for least, _ in ranges)])


@dataclass(frozen=True)
class Network:
    """Calling it with the signature's tensor inputs gives the list of its tensor outputs.

    The graph holds only placeholders, `get_attr` and `call_function` nodes; arguments stand in schema order, and
    keyword-only ones in `kwargs`. Tensors live in `module` under their original names. Tied names hold one object,
    which the graph reads by one name. Nodes may carry `meta["module"]` (the path of the module that made the call),
    `meta["torch_layer"]` (whether that is one of torch's own) and `meta["source"]` (file, line and text of the call).
    """

    module: fx.GraphModule
    signature: Signature
    extras: Mapping[str, str] = field(default_factory=dict)
    """Text files that travel inside the archive, such as the preprocessing."""

    @classmethod
    def build(
        cls, graph: fx.Graph, tensors: Mapping[str, Tensor], signature: Signature, extras: Mapping[str, str]
    ) -> Network:
        """An `nn.Parameter` among the tensors becomes a parameter, anything else a buffer."""
        module = fx.GraphModule(nn.Module(), fx.Graph())
        for name, tensor in tensors.items():
            _attach(module, name, tensor)
        module.graph = graph
        if any(tensor.is_cuda for tensor in tensors.values()):
            flatten_recurrent_weights(module)
        return cls(module, signature, extras)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return list(self.module.forward(*inputs))

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Parameters, buffers and constants by name; a tied tensor appears under each of its names."""
        return dict(self._named_tensors())

    @property
    def device(self) -> torch.device:
        return next((tensor.device for _, tensor in self._named_tensors()), torch.device("cpu"))

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    def copy_graph(self) -> fx.Graph:
        """A graph that can be edited freely. Nodes keep their names."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in self.graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].name = node.name
        return graph

    def map_tensors(self, change: Callable[[Tensor], Tensor], graph: fx.Graph | None = None) -> Network:
        """A network whose tensors are `change` of ours, with ties kept."""
        changed: dict[int, Tensor] = {}
        for tensor in self.tensors.values():
            if id(tensor) not in changed:
                changed[id(tensor)] = like(tensor, change(tensor.detach()))
        tensors = {name: changed[id(tensor)] for name, tensor in self.tensors.items()}
        return Network.build(graph or self.copy_graph(), tensors, self.signature, self.extras)

    def to(self, device: torch.device | str) -> Network:
        """A copy on `device`. Graphs bake in device arguments, so those move too."""
        target, graph = torch.device(device), self.copy_graph()
        for node in graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda value: target if isinstance(value, torch.device) else value
            )
        return self.map_tensors(lambda tensor: tensor.to(target, copy=True), graph)

    def with_extras(self, extras: Mapping[str, str]) -> Network:
        return replace(self, extras={**self.extras, **extras})

    def _named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.module.named_parameters(remove_duplicate=False)
        yield from self.module.named_buffers(remove_duplicate=False)


def like(original: Tensor, values: Tensor) -> Tensor:
    """`values` in the role of `original`: a parameter stays a parameter."""
    return nn.Parameter(values, original.requires_grad) if isinstance(original, nn.Parameter) else values


def _attach(root: nn.Module, name: str, tensor: Tensor) -> None:
    *path, leaf = name.split(".")
    for step in path:
        if not hasattr(root, step):
            root.add_module(step, nn.Module())
        root = getattr(root, step)
    if isinstance(tensor, nn.Parameter):
        root.register_parameter(leaf, tensor)
    else:
        root.register_buffer(leaf, tensor)


def downstream(graph: fx.Graph, names: Iterable[str]) -> set[str]:
    """These nodes, and all that are computed from them."""
    found = set(names)
    for node in graph.nodes:
        if any(source.name in found for source in node.all_input_nodes):
            found.add(node.name)
    return found
