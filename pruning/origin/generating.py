"""Generating with a transformers model, whose cache no exported graph has."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pruning.graph.network import Network
from pruning.origin.blueprint import Blueprint, fill
from pruning.origin.record import Origin


def library_model(origin: Origin, dense: Network) -> Any:
    """It holds the network's very tensors."""
    model = Blueprint.of(origin).build()
    fill(model, dense.tensors)
    return model


def generate(model: Any, inputs: Mapping[str, Tensor], **settings: Any) -> Tensor:
    """Greedy, with the cache on. No token ends the text unless `settings` name one. The result holds the prompt."""
    from transformers import GenerationConfig, GenerationMixin

    # The model's own settings may sample or name code to fetch, and its own `generate` may choose another prompt.
    model.generation_config = GenerationConfig(use_cache=True, do_sample=False, **settings)
    return GenerationMixin.generate(model, **inputs)
