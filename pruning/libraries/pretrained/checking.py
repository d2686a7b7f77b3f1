"""Compare the library's model with model.pt2: while it is being resized, and as its user will open it."""

import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prunery._export import agree, first_lines
from prunery._reference import Reference
from pruning.graph.batch_axes import as_original, original_inputs
from pruning.graph.network import Network
from pruning.libraries.pretrained.loader import LOADER_MODULE

_PROMPT_TOKENS, _GENERATED_TOKENS = 8, 3


class GraphReference(Reference):
    def __init__(self, network: Network, inputs: Sequence[Tensor]) -> None:
        network, inputs = as_original(network), original_inputs(network.signature, inputs)
        super().__init__(network, tuple(inputs), {}, list(network.signature.inputs))
        self._inputs = dict(zip(network.signature.inputs, inputs, strict=True))


class CachedReference(GraphReference):
    """Also has a model generate with and without its cache, which model.pt2 lacks and a stand-in can break."""

    def compare(self, model: Any) -> str | None:
        if (failure := super().compare(model)) or not model.can_generate() or model.main_input_name not in self._inputs:
            return failure
        prompt = self._inputs[model.main_input_name][-1:]
        prompt = prompt if prompt.is_floating_point() else prompt[:, :_PROMPT_TOKENS]
        try:
            plain = _generated_logits(model, prompt, use_cache=False)
        except Exception:  # It needs more than a prompt, or does not generate token by token.
            return None
        try:
            cached = _generated_logits(model, prompt, use_cache=True)
        except Exception as error:
            return f"fails to generate with its cache: {first_lines(error)}"
        return None if all(map(agree, plain, cached)) else "generates other text with its cache than without"


def open_folder(folder: Path, kind: Any) -> Any:
    """A folder that `write_pretrained` wrote, in float32. Never give it an upload."""
    if (loader := folder / f"{LOADER_MODULE}.py").exists():
        # This is our own file. trust_remote_code would leave a copy in the worker's cache, and trust the rest too.
        kind = runpy.run_path(str(loader))[kind.__name__]
    model, found = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if found["missing_keys"]:
        raise ValueError(f"it would load without {min(found['missing_keys'])}")
    return model


def check_folder(folder: Path, kind: Any, pruned: Network, inputs: Sequence[Tensor]) -> None:
    """Raises `ValueError` if it differs."""
    if failure := GraphReference(pruned, inputs).compare(open_folder(folder, kind)):
        raise ValueError(f"the library's model {failure}")


def _generated_logits(model: Any, prompt: Tensor, use_cache: bool) -> tuple[Tensor, ...]:
    """By the plain loop: a model's own `generate` may want settings, such as a language, or stop early."""
    from transformers import GenerationConfig, GenerationMixin

    # Whatever a call leaves open is taken from the model's own settings.
    model.generation_config = GenerationConfig()
    settings = GenerationConfig(max_new_tokens=_GENERATED_TOKENS, decoder_start_token_id=0, use_cache=use_cache)
    settings.update(output_logits=True, return_dict_in_generate=True)
    return GenerationMixin.generate(model, prompt, settings).logits
