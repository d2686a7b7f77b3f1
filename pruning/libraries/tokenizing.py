"""How a transformers model of text is fed: the settings of its tokenizer, and of its config where that decides."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from prunery._export import agree
from prunery.libraries.folders import TOKENIZER, matching
from pruning.data.preprocessing import DECODER_INPUT, Preprocessing
from pruning.data.text.tokens import USUAL_MAX_LENGTH
from pruning.libraries.encoder_decoders import writes_text
from pruning.libraries.exporting import LoadedModel
from pruning.libraries.parity import Probe, Tensors, Texts, text_probes
from pruning.libraries.staged import Staged

_NO_LIMIT = 1_000_000
"""A tokenizer without a limit states a huge one."""


def load_tokenizer(staged: Staged) -> Any:
    # From a folder without these, transformers would silently build an empty tokenizer.
    if matching((path.name for path in staged.folder.iterdir()), TOKENIZER):
        return transformers.AutoTokenizer.from_pretrained(staged.folder, trust_remote_code=False)
    return None


def as_text(tokenizer: Any) -> str | None:
    if not (backend := getattr(tokenizer, "backend_tokenizer", None)):
        return None
    # It remembers the options of its last call.
    backend.no_padding()
    backend.no_truncation()
    return backend.to_str()


def with_text(model: Any, tokenizer: Any, warnings: list[str]) -> tuple[LoadedModel, Iterable[Probe]]:
    """Without a tokenizer the model can still be given token ids."""
    accepted, limit = inspect.signature(model.forward).parameters, token_limit(model, tokenizer)
    pad_id = _settle_pad_id(model, tokenizer, warnings)

    def tokens(words: int) -> list[int]:
        return tokenizer(" ".join(["a"] * words))["input_ids"] if tokenizer else [int(pad_id == 0)] * words

    def call(words: int) -> dict[str, Tensor]:
        """One row is padded, so that tracing cannot conclude that the mask does nothing."""
        full, short = tokens(words), tokens(words // 2)
        ids = torch.tensor([short + [pad_id] * (len(full) - len(short)), full])
        inputs = {
            "input_ids": ids,
            "attention_mask": (torch.arange(len(full)) < torch.tensor([[len(short)], [len(full)]])).long(),
        }
        if tokenizer and "token_type_ids" in tokenizer.model_input_names:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        return {name: tensor for name, tensor in inputs.items() if name in accepted}

    preprocessing = Preprocessing(max_length=limit, pad_id=pad_id, **_settings(model, tokenizer) if tokenizer else {})
    loaded = LoadedModel(model, call(30), call(11), preprocessing, as_text(tokenizer), keywords=True)
    if loaded.tokenizer is None:
        return loaded, ()

    def tokenize(rows: Texts) -> Tensors:
        texts = [row if len(row) > 1 else row[0] for row in rows]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        inputs = {name: tensor for name, tensor in inputs.items() if name in accepted}
        return inputs | ({DECODER_INPUT: torch.arange(3).repeat(len(rows), 1)} if writes_text(model) else {})

    return loaded, text_probes(model, limit, tokenize, lambda rows: model(**tokenize(rows)), not model.can_generate())


def token_limit(model: Any, tokenizer: Any) -> int:
    """The length at which the library cuts a text."""
    stated = getattr(tokenizer, "model_max_length", None) or _NO_LIMIT
    # A language model's logits for its whole context would fill the memory.
    limit = int(stated) if stated < _NO_LIMIT and not model.can_generate() else min(int(stated), USUAL_MAX_LENGTH)
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    for name, module in model.named_modules():
        # RoBERTa and its kind number their positions from after the pad id.
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            positions = min(positions, module.num_embeddings - module.padding_idx - 1)
    return min(limit, positions) if positions > 0 else limit


def _settings(model: Any, tokenizer: Any) -> dict[str, Any]:
    if model.can_generate() and not writes_text(model):
        # Padding on the left is for `generate`, which renumbers the positions. One plain call would shift them.
        tokenizer.padding_side = "right"
    templates = tokenizer.chat_template
    return {
        "pad_type_id": tokenizer.pad_token_type_id,
        "padding_side": tokenizer.padding_side,
        "truncation_side": tokenizer.truncation_side,
        "chat_template": templates.get("default") if isinstance(templates, dict) else templates,
        "special_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    }


def _settle_pad_id(model: Any, tokenizer: Any, warnings: list[str]) -> int:
    """The tokenizer's, unless the model tells padding by another. Whichever of the two lacks one is given it."""
    sources = ((tokenizer, "pad_token_id"), (model.config, "pad_token_id"), (tokenizer, "eos_token_id"))
    own, stated, end = (
        pad if isinstance(pad := getattr(*source, None), int) and pad >= 0 else None for source in sources
    )
    pad_id = next((pad for pad in (own, stated, end) if pad is not None), 0)
    if tokenizer and stated is None and not model.can_generate():
        # A decoder with a classifier's head finds each text's end by it, and takes no batch without.
        model.config.pad_token_id = pad_id
    elif stated not in (None, pad_id) and not model.can_generate() and _reads_pad_id(model, tokenizer, stated):
        warnings.append(
            f"The tokenizer pads with id {pad_id}, but the model finds the padding by its config's id {stated}. "
            f"Prunery pads with {stated}, so that a text gets the answer that it gets alone. Do so too in a batch."
        )
        pad_id = stated
    if tokenizer and own != pad_id:
        tokenizer.pad_token_id = pad_id
    return pad_id


@torch.no_grad()
def _reads_pad_id(model: Any, tokenizer: Any, other: int) -> bool:
    """Whether a padded text's output changes with the id under the mask."""
    inputs = tokenizer(["a", "a a a"], padding=True, return_attention_mask=True, return_tensors="pt")
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    outputs = [model(input_ids=each, attention_mask=mask)[0] for each in (ids, ids.masked_fill(mask == 0, other))]
    return not agree(*(output[mask.bool()] if output.ndim > 2 else output for output in outputs))
