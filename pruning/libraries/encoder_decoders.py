"""An encoder-decoder that writes text. It is exported with teacher forcing: the tokens so far are one more input."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from prunery.errors import InputError
from prunery.libraries.folders import CONFIG
from pruning.data.preprocessing import DECODER_INPUT, Decoding
from pruning.libraries.exporting import EXPORT_IT, LoadedModel

_GENERATION_CONFIG = "generation_config.json"
_MOST_TOKENS = 256
"""A decoder that repeats itself is stopped here, unless the user sets max_length."""
_EXAMPLE_TOKENS, _OTHER_TOKENS = 7, 5
"""Unlike the source's lengths, so that tracing cannot take the two for one size."""


def writes_text(model: Any) -> bool:
    return bool(getattr(model.config, "is_encoder_decoder", False) and model.can_generate())


def with_decoder(loaded: LoadedModel, texts: Mapping[str, str], title: str) -> LoadedModel:
    """`loaded` has the encoder's inputs only. `texts` are the folder's settings."""
    if loaded.tokenizer is None:
        detail = f"{title} writes text, but has no tokenizer that the tokenizers library can load."
        raise InputError("no_tokenizer", detail, "Save one with it, so that the folder holds tokenizer.json.")
    config: Any = loaded.model.config
    # Older configs hold the settings for generating themselves.
    settings = config.to_dict() | json.loads(texts[CONFIG]) | json.loads(texts.get(_GENERATION_CONFIG, "{}"))
    positions = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    decoding = _decoding(settings, positions, title)

    def call(inputs: dict[str, Tensor], count: int) -> dict[str, Tensor]:
        return inputs | {DECODER_INPUT: torch.tensor([[decoding.opening[0][0], *range(2, count + 1)]] * 2)}

    example, other = call(loaded.example, _EXAMPLE_TOKENS), call(loaded.other_size, _OTHER_TOKENS)
    varying = {
        name: [axis for axis in range(1, tensor.ndim) if tensor.shape[axis] != other[name].shape[axis]]
        for name, tensor in example.items()
    }
    preprocessing = loaded.preprocessing.model_copy(update={"decoding": decoding})
    return replace(loaded, example=example, other_size=other, preprocessing=preprocessing, varying=varying)


def _decoding(settings: Mapping[str, Any], positions: int | None, title: str) -> Decoding:
    start, end = (_ids(settings.get(name)) for name in ("decoder_start_token_id", "eos_token_id"))
    if not (start := start or _ids(settings.get("bos_token_id"))) or not end:
        detail = f"The config of {title} does not say which tokens start and end its decoder's text."
        raise InputError("model_unsupported", detail, f"Set decoder_start_token_id and eos_token_id. Or: {EXPORT_IT}")
    return Decoding(
        opening=[start[:1], *_forced(settings)],
        end=end,
        suppressed=_ids(settings.get("suppress_tokens")),
        suppressed_first=_ids(settings.get("begin_suppress_tokens")),
        max_length=min(_MOST_TOKENS, positions or _MOST_TOKENS),
        positions=positions,
    )


def _forced(settings: Mapping[str, Any]) -> list[list[int]]:
    """What `generate` puts after the start: for a speech model, a language, a task, and "no timestamps"."""
    languages, tasks = settings.get("lang_to_id") or {}, settings.get("task_to_id") or {}
    language, task = settings.get("language"), settings.get("task")
    listed = [] if language or task else settings.get("forced_decoder_ids") or []
    forced = [_ids(token) for _, token in listed] or [_ids(settings.get("forced_bos_token_id"))]
    if language:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        code = TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>"))
        forced[0] = [languages[f"<|{code}|>"]]
    forced[0] = forced[0] or sorted(languages.values())
    if tasks and (language or task):
        forced.append([tasks[task or "transcribe"]])
    if (plain := _ids(settings.get("no_timestamps_token_id"))) not in forced:
        forced.append(plain)
    return [choices for choices in forced if choices]


def _ids(setting: int | list[int] | None) -> list[int]:
    return [] if setting is None else [setting] if isinstance(setting, int) else list(setting)
