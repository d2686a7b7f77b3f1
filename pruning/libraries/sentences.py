"""The steps that sentence-transformers runs after the transformer, rebuilt from its folder.

That library imports whatever class modules.json and a step's config name, so it is never given an upload.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, normalizers
from torch import Tensor, nn

from prunery.libraries.folders import CONFIG, MODULES, WEIGHTS
from pruning.libraries.exporting import LoadedModel
from pruning.libraries.folders import Staged
from pruning.libraries.origin import SENTENCE_MODULES

SENTENCE_EMBEDDING = "sentence_embedding"
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU)}


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: _mean(tokens, mask * (mask.cumsum(1) == 1)),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: _mean(tokens, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda tokens, mask: _mean(tokens, mask * torch.ones_like(mask).cumsum(1)),
    "lasttoken": lambda tokens, mask: _mean(tokens, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))),
}
_OLD_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
"""Older configs have a `pooling_mode_` flag for each pooling, in the same order."""


class Pooling(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        flagged = [mode for mode, flag in zip(_POOLINGS, _OLD_FLAGS, strict=True) if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        self.poolings = [_POOLINGS[mode] for mode in ([modes] if isinstance(modes, str) else modes)]

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return torch.cat([pool(tokens, mask[..., None].to(tokens.dtype)) for pool in self.poolings], 1)


class Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        self.activation = _ACTIVATIONS[config.get("activation_function", "Tanh").rpartition(".")[2]]()

    def forward(self, embedding: Tensor) -> Tensor:
        return self.activation(self.linear(embedding))


class LayerNorm(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, embedding: Tensor) -> Tensor:
        return self.norm(embedding)


class Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return nn.functional.normalize(embedding, dim=-1)


_AFTER_POOLING: dict[str, Callable[[dict[str, Any]], nn.Module]] = {
    "Dense": Dense,
    "LayerNorm": LayerNorm,
    "Normalize": lambda _: Normalize(),
    "Dropout": nn.Identity,
}


@dataclass(frozen=True)
class Step:
    place: int
    """In modules.json."""
    folder: str
    module: nn.Module


def read_steps(staged: Staged) -> tuple[list[Step], list[str]]:
    """The steps after the transformer; or none, with a warning if there are some that cannot be rebuilt."""
    entries = json.loads(staged.texts[MODULES])
    kinds = [entry["type"].rpartition(".")[2] for entry in entries]
    own = all(entry["type"].startswith("sentence_transformers.") for entry in entries)
    try:
        if not own or kinds[:2] != ["Transformer", "Pooling"]:
            raise KeyError(", ".join(kinds))
        return [_build(staged, place, kinds[place], entries[place]["path"]) for place in range(1, len(kinds))], []
    except KeyError as unknown:
        warning = (
            f"Prunery cannot rebuild the sentence-transformers modules of {staged.title} ({str(unknown)[:200]}), "
            "so it prunes and scores the transformer alone."
        )
        return [], [warning] if len(kinds) > 1 else []


def _build(staged: Staged, place: int, kind: str, folder: str) -> Step:
    config = json.loads(staged.texts.get(f"{folder}/{CONFIG}", "{}"))
    reads_and_writes = {config.get(f"module_{side}_name") or SENTENCE_EMBEDDING for side in ("input", "output")}
    if reads_and_writes != {SENTENCE_EMBEDDING} or config.get("use_residual"):
        raise KeyError(f"the options of {kind}")
    module = Pooling(config) if place == 1 else _AFTER_POOLING[kind](config)
    if module.state_dict():
        # Only a folder that was staged has a config, so this path is inside.
        if not (weights := staged.folder / folder / WEIGHTS[0]).exists():
            raise KeyError(f"{kind} without safetensors")
        module.load_state_dict(load_file(weights))
    return Step(place, folder, module)


def weight_folders(steps: list[Step]) -> dict[str, str]:
    return {f"{SENTENCE_MODULES}.{step.place}.": step.folder for step in steps if step.module.state_dict()}


def attach(loaded: LoadedModel, steps: list[Step], staged: Staged, warnings: list[str]) -> LoadedModel:
    """The model gains an output. Its tensors keep their names, so that a recipe fits the plain transformer too."""
    loaded.model.add_module(SENTENCE_MODULES, nn.ModuleDict({str(step.place): step.module for step in steps}))
    loaded.model.register_forward_hook(_add_embedding, with_kwargs=True)
    own, shared = (
        json.loads(staged.texts.get(name, "{}"))
        for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    if prompt := shared.get("prompts", {}).get(shared.get("default_prompt_name")):
        warnings.append(f"{staged.title} puts {prompt[:200]!r} before each text. Prunery does not: add it to the data.")
    if own.get("do_lower_case") and loaded.tokenizer:
        tokenizer = Tokenizer.from_str(loaded.tokenizer)
        tokenizer.normalizer = normalizers.Sequence(list(filter(None, [normalizers.Lowercase(), tokenizer.normalizer])))
        loaded = replace(loaded, tokenizer=tokenizer.to_str())
    limits = filter(None, (own.get("max_seq_length"), loaded.preprocessing.max_length))
    return replace(loaded, preprocessing=loaded.preprocessing.model_copy(update={"max_length": min(limits)}))


def _add_embedding(model: nn.Module, _: Any, inputs: dict[str, Tensor], outputs: Any) -> dict[str, Tensor]:
    pooling, *rest = model.get_submodule(SENTENCE_MODULES).children()
    embedding = pooling(outputs["last_hidden_state"], inputs["attention_mask"])
    for module in rest:
        embedding = module(embedding)
    return {**outputs, SENTENCE_EMBEDDING: embedding}
