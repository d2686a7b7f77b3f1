"""The steps that sentence-transformers runs after the transformer, rebuilt from its folder.

That library imports and calls whatever the settings name, so it sees an upload only after they have been vetted here.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from prunery.errors import InputError
from prunery.libraries.folders import CONFIG, MODULES, WEIGHTS, matching
from pruning.libraries.exporting import EXPORT_IT, LoadedModel
from pruning.libraries.parity import Probe, text_probes
from pruning.libraries.staged import Staged
from pruning.libraries.tokenizing import as_text, token_limit
from pruning.origin.installed import require
from pruning.origin.record import SENTENCE_MODULES

SENTENCE_EMBEDDING = "sentence_embedding"
_ACTIVATIONS = {
    f"{module}.{kind.__name__}": kind
    for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU)
    for module in (kind.__module__, "torch.nn")
}
_SHARED_CONFIG = "config_sentence_transformers.json"
_LOADING_OPTIONS = ("model_args", "model_kwargs", "config_args", "config_kwargs")
"""In the first module's config. They can name kernels, folders and unsafe ways to read weights."""


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: _mean(tokens, mask * (mask.cumsum(1) == 1)),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: _mean(tokens, mask) * mask.sum(1).sqrt(),
    "weightedmean": _mean,
    "lasttoken": lambda tokens, mask: _mean(tokens, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))),
}
_OLD_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
"""Older configs have a `pooling_mode_` flag for each pooling, in the same order."""


class Pooling(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        flagged = [mode for mode, flag in zip(_POOLINGS, _OLD_FLAGS, strict=True) if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        self.poolings = [(mode, _POOLINGS[mode]) for mode in ([modes] if isinstance(modes, str) else modes)]
        self.includes_prompt: bool = config.get("include_prompt", True)
        self.skipped = 0
        """The first tokens of each text, which are left out."""

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        mask = mask[..., None].to(tokens.dtype)
        places = mask.cumsum(1)
        mask = mask * (places > self.skipped) if self.skipped else mask
        pooled = [pool(tokens, mask * places if mode == "weightedmean" else mask) for mode, pool in self.poolings]
        return torch.cat(pooled, 1)


class Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        self.activation = _ACTIVATIONS[config.get("activation_function", "torch.nn.Tanh")]()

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
    kind: str
    folder: str
    module: nn.Module


def read_steps(staged: Staged) -> list[Step]:
    """The steps after the transformer, of which a cross-encoder has none."""
    entries = json.loads(staged.texts[MODULES])
    kinds = [entry["type"].rpartition(".")[2] for entry in entries]
    own = all(entry["type"].startswith("sentence_transformers.") for entry in entries)
    try:
        if len(kinds) > 1 and (not own or kinds[:2] != ["Transformer", "Pooling"]):
            raise KeyError(", ".join(entry["type"] for entry in entries))
        return [_build(staged, place, kinds[place], entries[place]["path"]) for place in range(1, len(kinds))]
    except KeyError as unknown:
        detail = f"Prunery cannot rebuild the sentence-transformers modules of {staged.title} ({str(unknown)[:500]})."
        remedy = f"{EXPORT_IT} Or give its folder without {MODULES}, to prune and score the transformer alone."
        raise InputError("model_unsupported", detail, remedy) from unknown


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
    return Step(place, kind, folder, module)


def weight_folders(steps: list[Step]) -> dict[str, str]:
    return {f"{SENTENCE_MODULES}.{step.place}.": step.folder for step in steps if step.module.state_dict()}


def attach(loaded: LoadedModel, steps: list[Step], staged: Staged) -> tuple[LoadedModel, Iterable[Probe]]:
    """The model gains an output. Its tensors keep their names, so that a recipe fits the plain transformer too."""
    library = _open_in_library(staged, steps)
    tokenizer, prompt = library.tokenizer, library.prompts.get(library.default_prompt_name) or None
    if prompt and isinstance(pooling := steps[0].module, Pooling) and not pooling.includes_prompt:
        pooling.skipped = library.preprocess([prompt], prompt=prompt)["prompt_length"]
    loaded.model.add_module(SENTENCE_MODULES, nn.ModuleDict({str(step.place): step.module for step in steps}))
    loaded.model.register_forward_hook(partial(_add_embedding, library.truncate_dim), with_kwargs=True)
    library.max_seq_length = limit = token_limit(loaded.model, tokenizer)
    settings = {"max_length": limit, "prompt": prompt, "padding_side": tokenizer.padding_side}
    own_path = text_probes(
        loaded.model,
        limit,
        lambda rows: library.preprocess([text for (text,) in rows], prompt=prompt),
        lambda rows: {SENTENCE_EMBEDDING: library.encode([text for (text,) in rows], convert_to_tensor=True)},
    )
    preprocessing = loaded.preprocessing.model_copy(update=settings)
    return replace(loaded, preprocessing=preprocessing, tokenizer=as_text(tokenizer)), own_path


def _open_in_library(staged: Staged, steps: list[Step]) -> Any:
    """The staged settings are first rewritten, so that they name only the classes and folders that were read here."""
    require("sentence_transformers", staged.title)
    from sentence_transformers import SentenceTransformer

    kinds = ["Transformer", *(step.kind for step in steps)]
    folders = ["", *(step.folder if f"{step.folder}/{CONFIG}" in staged.texts else "none" for step in steps)]
    entries = [
        {"name": str(place), "path": folder, "type": f"sentence_transformers.models.{kind}"}
        for place, (kind, folder) in enumerate(zip(kinds, folders, strict=True))
    ]
    (staged.folder / MODULES).write_text(json.dumps(entries))
    for name in matching(staged.texts, ["sentence_*config.json"]):
        settings = {key: value for key, value in json.loads(staged.texts[name]).items() if key not in _LOADING_OPTIONS}
        if any(call["method"] != "forward" for call in settings.get("modality_config", {}).values()):
            detail = f"{staged.title} calls another method of its transformer than forward."
            raise InputError("model_unsupported", detail, EXPORT_IT)
        (staged.folder / name).write_text(json.dumps(settings))
    shared = json.loads(staged.texts.get(_SHARED_CONFIG, "{}"))
    if (model_type := shared.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        detail = f"{staged.title} is a {str(model_type)[:100]} with pooling, which Prunery cannot rebuild."
        raise InputError("model_unsupported", detail, EXPORT_IT)
    options = {"dtype": torch.float32}
    return SentenceTransformer(str(staged.folder), device="cpu", local_files_only=True, model_kwargs=options)


def _add_embedding(
    width: int | None, model: nn.Module, _: Any, inputs: dict[str, Tensor], outputs: Any
) -> dict[str, Tensor]:
    pooling, *rest = model.get_submodule(SENTENCE_MODULES).children()
    embedding = pooling(outputs["last_hidden_state"], inputs["attention_mask"])
    for module in rest:
        embedding = module(embedding)
    return {**outputs, SENTENCE_EMBEDDING: embedding[:, :width] if width else embedding}
