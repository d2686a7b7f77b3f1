"""Mixtures of experts as a graph of fixed shapes. transformers' own kernels group the tokens by their values."""

from typing import Any

import torch
from torch import Tensor

_NAME = "every_expert"
ALIGNMENT = 8
"""The grouped kernel wants rows that are multiples of 16 bytes, also in half precision."""
WARNING = (
    "In model.pt2 and model.onnx every expert runs on every token, and the router only weighs them, so MACs and "
    "latency are those of that form. pretrained/ routes as the original did."
)


def run_every_expert(model: Any) -> bool:
    """Returns whether the model has experts."""
    if found := any(hasattr(module, "has_gate") and hasattr(module, "is_transposed") for module in model.modules()):
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)
        model.set_experts_implementation(_NAME)
    return found


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Between the projections, values are [experts, tokens, features]."""

    def project(values: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        values = values @ (weight if experts.is_transposed else weight.transpose(1, 2))
        return values + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else values

    if experts.has_gate:
        inner = experts._apply_gate(project(hidden_states[None], "gate_up_proj"))
    else:
        inner = experts.act_fn(project(hidden_states[None], "up_proj"))
    numbers = torch.arange(len(experts.down_proj), device=top_k_index.device)
    shares = (top_k_weights * (top_k_index == numbers[:, None, None])).sum(-1, keepdim=True)
    outputs = project(inner, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        owners = numbers.repeat_interleave(outputs.shape[1])
        outputs = experts._apply_post_expert_norm(outputs.flatten(0, 1), owners).view_as(outputs)
    return (outputs * shares).sum(0)
