"""Which axis of each input and output is the batch.

`prunery.export` finds that out by running the model, and records it. Of any other file, the graph's sizes tell.
"""

import operator
from typing import Any

from torch import fx

from prunery._batch_axes import BATCH_AXES_FILE
from pruning.archive.container import Container
from pruning.archive.refusals import damaged
from pruning.graph.arguments import argument, has_argument, operator_name
from pruning.graph.indices import indexed_axes
from pruning.graph.network import BatchAxes, Dynamic, Signature

Size = int | Dynamic


def find_batch_axes(container: Container, graph: fx.Graph, signature: Signature) -> BatchAxes:
    placeholders: list[fx.Node] = graph.find_nodes(op="placeholder")
    results: Any = graph.output_node().args[0]
    inputs = _recorded(container, signature) or _input_axes(graph, placeholders, results)
    sizes = [_shape(node)[axis] for node, axis in zip(placeholders, inputs, strict=True) if axis is not None]
    # What other inputs point into, such as a graph's nodes, is one sample and cannot be drawn row by row.
    if not sizes or (0, sizes[0]) in indexed_axes(graph):
        return BatchAxes((None,) * len(inputs), (None,) * len(results))
    usual = next(axis for axis in inputs if axis is not None)
    return BatchAxes(inputs, tuple(_axis_of(node, sizes, usual) or 0 for node in results))


def _recorded(container: Container, signature: Signature) -> tuple[int | None, ...] | None:
    if f"extra/{BATCH_AXES_FILE}" not in container:
        return None
    axes = tuple(container.read_json(f"extra/{BATCH_AXES_FILE}"))
    for axis, info in zip(axes, signature.inputs.values(), strict=True):
        if axis is not None and (type(axis) is not int or not 0 <= axis < len(info.shape)):
            raise damaged(f"its {BATCH_AXES_FILE} names an axis that the input does not have")
    return axes


def _input_axes(graph: fx.Graph, inputs: list[fx.Node], results: list[fx.Node]) -> tuple[int | None, ...]:
    if not (shapes := [shape for shape in map(_shape, inputs) if shape]):
        return (None,) * len(inputs)
    returned = {size for node in results for size in _shape(node)[:1] if isinstance(size, Dynamic)}
    leading = next((shape for shape in shapes if shape[0] in returned), shapes[0])
    usual = int(_is_sequence_first(graph, shapes[0]))
    batch = shapes[0][1] if usual else leading[0]
    # Export gives each input a batch symbol of its own unless an operator shows them to be equal.
    alike = [size for shape in shapes for size in shape[: usual + 2] if _is_like(size, batch)]
    return tuple(_axis_of(node, [batch, *alike], usual) for node in inputs)


def _is_like(size: Size, batch: Size) -> bool:
    return isinstance(size, Dynamic) and isinstance(batch, Dynamic) and size.hint == batch.hint


def _is_sequence_first(graph: fx.Graph, shape: tuple[Size, ...]) -> bool:
    """Whether a recurrent layer or attention takes the first axis of this shape as steps, and the second as batch."""
    if len(shape) < 2 or shape[0] == shape[1]:
        return False
    for node in graph.nodes:
        if has_argument(node, "batch_first") and has_argument(node, "hx"):
            return shape[:2] == _shape(node.args[0])[:2][:: -1 if argument(node, "batch_first") else 1]
        if operator_name(node) == "scaled_dot_product_attention":
            query = _shape(node.args[0])
            return shape[:2] == (query[-2], query[0])
    return False


def _axis_of(node: fx.Node, batch: list[Size], usual: int) -> int | None:
    """`batch` holds the sizes that the batch goes by, the surest first. `usual` is the first input's batch axis."""
    shape = _shape(node)
    if isinstance(batch[0], Dynamic):
        return next((shape.index(size) for size in batch if size in shape), None)
    # A fixed batch is only a number, which any other axis may have too.
    order = (1, 0) if (usual or _is_recurrent_state(node)) and len(shape) > 2 else (0, 1)
    may_be_second = usual or len(shape) > 2
    return next((axis for axis in order if shape[axis : axis + 1] == (batch[0],) and (may_be_second or not axis)), None)


def _is_recurrent_state(node: fx.Node) -> bool:
    """It has its layers first, even in a layer that is `batch_first`."""
    if node.target is operator.getitem:
        return has_argument(node.all_input_nodes[0], "batch_first") and bool(node.args[1])
    return any(has_argument(user, "batch_first") and user.args[0] is not node for user in node.users)


def _shape(node: Any) -> tuple[Size, ...]:
    return node.meta["info"].shape
