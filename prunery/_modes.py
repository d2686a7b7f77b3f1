"""Train and eval mode for an exported graph, where the mode is baked into the operators' arguments."""

from typing import Any

import torch
from torch import fx

from prunery._torch_internals import schema_of

aten = torch.ops.aten

_NORM_FLAGS = {
    aten.batch_norm.default: "training",
    aten.native_batch_norm.default: "training",
    aten._native_batch_norm_legit.default: "training",
    aten.instance_norm.default: "use_input_stats",
}
# Decomposition swaps in operators that have no flag. This one takes the same arguments, and a flag.
_EVAL_ONLY_NORM = aten._native_batch_norm_legit_no_training.default
_DROPOUT_FLAGS = {
    aten.native_dropout.default: "train",
    aten.rrelu.default: "training",
    **{
        getattr(aten, name + suffix).default: "train"
        for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
        for suffix in ("", "_")
    },
}
_RECURRENT = {aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input}


def set_training(graph: fx.Graph, training: bool, *, dropout: bool = True, norms: bool = True) -> None:
    """In place. Dropout, or norms, stay as in eval mode if their flag is false. The caller recompiles the module."""
    drops, uses_batch = training and dropout, training and norms
    for node in graph.nodes:
        if node.target is _EVAL_ONLY_NORM and uses_batch:
            node.target = aten._native_batch_norm_legit.default
            node.insert_arg(5, True)
            node.meta["eval_only"] = True
        elif node.meta.get("eval_only") and not uses_batch:
            node.target, node.args = _EVAL_ONLY_NORM, (*node.args[:5], *node.args[6:])
            del node.meta["eval_only"]
        elif node.target in _NORM_FLAGS:
            # A norm without running statistics uses the batch's in both modes.
            if _get(node, "running_mean") is not None:
                _set(node, _NORM_FLAGS[node.target], uses_batch)
        elif node.target in _DROPOUT_FLAGS:
            _set(node, _DROPOUT_FLAGS[node.target], drops)
        elif node.target in _RECURRENT:
            # cuDNN has no backward pass without the flag, so dropout is turned off by its rate instead.
            _set(node, "train", training)
            _set_rate(node, "dropout", drops or not training)
        elif node.target is aten.scaled_dot_product_attention.default:
            _set_rate(node, "dropout_p", drops)


def _set_rate(node: fx.Node, name: str, on: bool) -> None:
    if rate := _get(node, name) or node.meta.get("dropout_rate"):
        node.meta["dropout_rate"] = rate
        _set(node, name, rate if on else 0.0)


def _position(node: fx.Node, name: str) -> int:
    return [argument.name for argument in schema_of(node.target).arguments].index(name)


def _get(node: fx.Node, name: str) -> Any:
    position = _position(node, name)
    return node.args[position] if position < len(node.args) else node.kwargs.get(name)


def _set(node: fx.Node, name: str, value: Any) -> None:
    position = _position(node, name)
    if position < len(node.args):
        node.update_arg(position, value)
    elif value or name in node.kwargs:
        node.update_kwarg(name, value)
