"""Attention as ONNX Runtime's own MultiHeadAttention, which it does not fuse by itself as it does layer norm and GELU.

The runtime's optimisers match the graphs of known models from one exporter. This replaces torch's operator before the
export, so it holds for any model, for both exporters, and for layers that have lost some of their heads.
"""

from collections.abc import Sequence
from typing import Any, cast

import onnx_ir as ir
import torch
from torch import Tensor, fx

from pruning.graph.arguments import operator_name
from pruning.graph.network import Network

_DOMAIN, _OPERATOR = "com.microsoft", "MultiHeadAttention"
_plain = torch.ops.aten.scaled_dot_product_attention.default


def has_attention(network: Network) -> bool:
    return bool(network.graph.find_nodes(op="call_function", target=_plain))


def with_fused_attention(network: Network) -> Network:
    """It is for exporting only. Call `complete` on the exported model."""
    graph = network.copy_graph()
    for node in graph.find_nodes(op="call_function", target=_plain):
        node.target = _attention
        node.update_kwarg("unsplit", [_before_the_split(source) for source in node.args[:3]])
        if steps := _joining_of_heads(node):
            node.update_kwarg("joins", True)
            steps[-1].replace_all_uses_with(node)
            for step in reversed(steps):
                graph.erase_node(step)
    return Network.build(graph, network.tensors, network.signature, {})


def complete(model: ir.Model) -> None:
    """Leave out the two inputs that come before the mask, and give the quantiser the type that it cannot infer."""
    for node in [node for node in model.graph if (node.domain, node.op_type) == (_DOMAIN, _OPERATOR)]:
        query, key, value, *mask = node.inputs
        inputs = [query, key, value, *((None, None, *mask) if mask else ())]
        whole = ir.node(_OPERATOR, inputs, dict(node.attributes), domain=_DOMAIN, name=node.name)
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], [whole], node.outputs, whole.outputs)
        whole.outputs[0].type, model.opset_imports[_DOMAIN] = ir.TensorType(ir.DataType.FLOAT), 1


def _before_the_split(node: fx.Node) -> fx.Node | None:
    """The [batch, tokens, features] that `node` only splits into heads. Reading that saves reshaping there and back."""
    if not _swaps_heads_and_tokens(node):
        return None
    if operator_name(split := node.all_input_nodes[0]) not in ("view", "reshape", "unflatten"):
        return None
    return split.all_input_nodes[0] if _only_splits_heads(split.all_input_nodes[0], split) else None


def _joining_of_heads(node: fx.Node) -> list[fx.Node]:
    """The nodes that only turn its result into [batch, tokens, features], which is what the fused kernel gives."""
    steps, swapped = [node], None
    while len(steps[-1].users) == 1:
        steps.append(step := next(iter(steps[-1].users)))
        if not swapped and _swaps_heads_and_tokens(step):
            swapped = step
        elif operator_name(step) not in ("view", "reshape", "flatten", "contiguous", "clone"):
            break
        elif swapped and _only_splits_heads(step, swapped):
            return steps[1:]
        elif _shape(step) != _shape(steps[-2]):
            break
    return []


def _shape(node: fx.Node) -> tuple:
    return tuple(getattr(node.meta.get("info"), "shape", ()))


def _swaps_heads_and_tokens(node: fx.Node) -> bool:
    return operator_name(node) == "transpose" and sorted(cast(int, axis) % 4 for axis in node.args[1:]) == [1, 2]


def _only_splits_heads(whole: fx.Node, split: fx.Node) -> bool:
    before, after = _shape(whole), _shape(split)
    return (len(before), len(after)) == (3, 4) and before[:2] == after[:2]


def _attention(*args: Any, unsplit: Sequence[Tensor | None], joins: bool = False, **kwargs: Any) -> Tensor:
    if (result := _fused(*args, **kwargs, unsplit=unsplit)) is None:
        result = _plain(*args, **kwargs)
        return result.transpose(1, 2).flatten(2) if joins else result
    heads, width = int(args[0].shape[1]), int(args[2].shape[3])
    return result if joins else result.reshape(result.shape[0], -1, heads, width).transpose(1, 2)


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    unsplit: Sequence[Tensor | None],
) -> Tensor | None:
    """[batch, tokens, features], or None if the fused kernel cannot do it."""
    tensors = query, key, value
    # A size that is free, or an axis that is broadcast, is not what the fused kernel takes.
    is_plain = all(x.ndim == 4 and x.dtype == torch.float32 for x in tensors) and not (is_causal or enable_gqa)
    if not is_plain or any(isinstance(x.shape[at], torch.SymInt) for x in tensors for at in (1, 3)):
        return None
    heads, width = int(query.shape[1]), int(value.shape[3])
    if any(int(x.shape[1]) != heads for x in tensors):
        return None
    inputs = [
        x.transpose(1, 2).reshape(x.shape[0], -1, heads * int(x.shape[3])) if whole is None else whole
        for x, whole in zip(tensors, unsplit, strict=True)
    ]
    inputs += [] if attn_mask is None else [_as_bias(attn_mask, inputs[0].shape[1], inputs[1].shape[1])]
    scale, shape = scale or int(query.shape[3]) ** -0.5, (*inputs[0].shape[:2], heads * width)
    if torch.jit.is_tracing():
        return _Traced.apply(heads, scale, *inputs)
    settings: dict[str, Any] = {"num_heads": heads, "scale": scale}
    return torch.onnx.ops.symbolic(
        f"{_DOMAIN}::{_OPERATOR}", inputs, settings, dtype=query.dtype, shape=shape, version=1
    )


def _as_bias(mask: Tensor, queries: int, keys: int) -> Tensor:
    """Finite, so that a query which may see no key gives no NaN."""
    least = torch.finfo(torch.float32).min
    bias = torch.where(mask, 0.0, least) if mask.dtype == torch.bool else mask.clamp_min(least)
    return bias[(None,) * (4 - bias.ndim)].expand(-1, -1, queries, keys)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, heads: int, scale: float, *inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros(*inputs[0].shape[:2], inputs[2].shape[2])

    @staticmethod
    def symbolic(graph: Any, heads: int, scale: float, *inputs: Any) -> Any:
        node = graph.op(f"{_DOMAIN}::{_OPERATOR}", *inputs, num_heads_i=heads, scale_f=scale)
        return node.setType(inputs[0].type().with_sizes([None] * 3))
