"""Between the user's layout, where each tensor has its own batch axis or none, and the engine's, with rows first.

A network that was read has nodes at both ends of its graph which move the axes, so that data, tasks and training never
meet another layout. The files that ship are built without those nodes. An input with no batch axis is repeated for
each row, and the graph reads the first. A model with no batch axis at all takes one row.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from pruning.graph.network import BatchAxes, Dynamic, Network, Signature, TensorInfo

aten = torch.ops.aten
_ADDED = "moves_batch_axis"


def put_rows_first(graph: fx.Graph, original: Signature, axes: BatchAxes) -> Signature:
    """Changes the graph in place, and returns its new signature."""
    if all(axis == 0 for axis in (*axes.inputs, *axes.outputs)):
        return original
    placeholders, output = graph.find_nodes(op="placeholder"), graph.output_node()
    pairs = list(zip(placeholders, axes.inputs, strict=True))
    batch = next((node.meta["info"].shape[axis] for node, axis in pairs if axis is not None), 1)
    for node, axis in pairs:
        if axis == 0:
            continue
        info, users = node.meta["info"], list(node.users)
        node.meta["info"] = _rows_first(info, axis, batch)
        with graph.inserting_before(placeholders[-1].next):
            moved = (
                _add(graph, info, aten.select.int, node, 0, 0) if axis is None else _move(graph, info, node, 0, axis)
            )
        for user in users:
            user.replace_input_with(node, moved)

    def returned(node: fx.Node, axis: int | None) -> fx.Node:
        if axis == 0:
            return node
        info = _rows_first(node.meta["info"], axis, 1)
        return _add(graph, info, aten.unsqueeze.default, node, 0) if axis is None else _move(graph, info, node, axis, 0)

    nodes: Any = output.args[0]
    with graph.inserting_before(output):
        results = tuple(map(returned, nodes, axes.outputs))
    output.args = (results,)
    input_axes = dict(zip(original.inputs, axes.inputs, strict=True))
    return replace(
        original,
        inputs={name: node.meta["info"] for name, node in zip(original.inputs, placeholders, strict=True)},
        outputs={name: node.meta["info"] for name, node in zip(original.outputs, results, strict=True)},
        examples={name: _by_row(values, input_axes[name]) for name, values in original.examples.items()},
        original=replace(original, batch_axes=axes),
    )


def as_original(network: Network) -> Network:
    """A network with the same tensors that is called as the user's model is."""
    if (original := network.signature.original) is None:
        return network
    graph = network.copy_graph()
    for node in [node for node in graph.nodes if _ADDED in node.meta]:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    for node, info in zip(graph.find_nodes(op="placeholder"), original.inputs.values(), strict=True):
        node.meta["info"] = info
    return Network.build(graph, network.tensors, original, network.extras)


def original_inputs(signature: Signature, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """A network's inputs, as the user's model takes them."""
    if signature.original is None:
        return inputs
    pairs = zip(inputs, signature.original.input_axes, strict=True)
    return [(tensor[0] if axis is None else tensor.movedim(0, axis)).contiguous() for tensor, axis in pairs]


def original_axis(signature: Signature, place: int, axis: int) -> int:
    """The user's number for an axis of a network's input."""
    batch = (signature.original or signature).input_axes[place]
    if axis == 0:
        return batch or 0
    return axis - 1 if batch is None or axis <= batch else axis


def outputs_by_row(signature: Signature, outputs: Sequence[Any]) -> list[Any]:
    """What the user's model returns, as the network does."""
    if signature.original is None or (axes := signature.original.batch_axes) is None:
        return list(outputs)
    return [_by_row(torch.as_tensor(output), axis) for output, axis in zip(outputs, axes.outputs, strict=True)]


def _by_row(tensor: Tensor, axis: int | None) -> Tensor:
    return tensor[None] if axis is None else tensor.movedim(axis, 0).contiguous()


def _rows_first(info: TensorInfo, axis: int | None, batch: int | Dynamic) -> TensorInfo:
    rest = list(info.shape)
    first = batch if axis is None else rest.pop(axis)
    return replace(info, shape=(first, *rest))


def _move(graph: fx.Graph, info: TensorInfo, node: fx.Node, source: int, destination: int) -> fx.Node:
    order = [axis for axis in range(len(info.shape)) if axis != source]
    order.insert(destination, source)
    # cuDNN refuses a recurrent state that is not contiguous.
    return _add(graph, info, aten.contiguous.default, _add(graph, info, aten.permute.default, node, order))


def _add(graph: fx.Graph, info: TensorInfo, operator: Any, *arguments: Any) -> fx.Node:
    # A name of the operator's own could be one that the model's graph has, and shift that between two files.
    node = graph.create_node("call_function", operator, arguments, name="batch_axis")
    node.meta.update({"info": info, _ADDED: True})
    return node
