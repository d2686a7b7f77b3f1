"""PEFT adapters. One names a base model that only the user can reach, so it is merged here, before the upload."""

import re
import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from prunery.errors import InputError
from prunery.libraries.folders import (
    BESIDE_TOKENIZER,
    CONFIG,
    MODULES,
    SETTINGS,
    TOKENIZER,
    WEIGHTS,
    matching,
    names_in,
)

_MERGE_IT = "Merge it in your own code, and give that folder: model.merge_and_unload().save_pretrained(folder)."
_HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
"""By PEFT's `task_type`."""
_CLASSIFIER = re.compile(r"(score|classifier|classification_head)(\.out_proj|\.\d+)?(\.base_layer)?\.weight")
_PROBE_TOKENS = 8


def merge_adapter(adapter: Path, target: Path) -> None:
    """Write the base model with the adapter merged into it. The adapter's own tokenizer and processor come first."""
    if find_spec("peft") is None:
        raise InputError("needs_peft", f"{adapter} is a PEFT adapter, and peft is not installed.", "pip install peft")
    from prunery._export import first_lines

    try:
        _merge(adapter, target)
    except InputError:
        raise
    except Exception as error:  # peft, transformers and the hub's client each have their own.
        raise InputError("adapter_failed", f"{adapter} could not be merged: {first_lines(error)}", _MERGE_IT) from error


def _merge(adapter: Path, target: Path) -> None:
    import peft
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    from prunery._export import agree

    settings = peft.PeftConfig.from_pretrained(str(adapter))
    base = Path(name := settings.base_model_name_or_path)
    if not base.is_dir():
        wanted = [*SETTINGS, f"[0-9]*_*/{WEIGHTS[0]}"]
        base = Path(snapshot_download(name, revision=settings.revision, allow_patterns=wanted))
    _copy_settings(adapter, base, target, has_head=settings.task_type not in (None, "FEATURE_EXTRACTION"))
    config = transformers.AutoConfig.from_pretrained(adapter if (adapter / CONFIG).exists() else base)
    source_dtype = config.dtype or torch.float32
    model = _base_model(adapter, settings, config)
    inputs, tuned = _probe(model, target), peft.PeftModel.from_pretrained(model, adapter).eval()
    with torch.no_grad():
        expected = tuned(**inputs)[0]
    merged = _merged(tuned)
    # Half precision can round a small update away, and then the weights stay in float32.
    for dtype in dict.fromkeys([source_dtype, torch.float32]):
        _save(merged, dtype, target)
        with torch.no_grad():
            got = type(merged).from_pretrained(target, dtype=torch.float32)(**inputs)[0]
        if agree(expected.to(dtype), got.to(dtype)):
            return
    detail = (
        f"Merged into its base model, {adapter} does not give PEFT's own outputs: they differ by up to "
        f"{float((got - expected).abs().max()):.3g}, where the largest is {float(expected.abs().max()):.3g}."
    )
    raise InputError("library_mismatch", detail, "Load the PeftModel in your own code, and use prunery.export.")


def _base_model(adapter: Path, settings: Any, config: Any) -> Any:
    """As it was when the adapter was trained, which PEFT does not record: with its classes, tokens and pad id."""
    import peft
    import torch
    import transformers

    stored = peft.load_peft_weights(str(adapter), device="cpu")
    rows = {key.removeprefix("base_model.model."): len(values) for key, values in stored.items() if values.ndim}
    if heads := [count for key, count in sorted(rows.items()) if _CLASSIFIER.fullmatch(key)]:
        config.num_labels = heads[-1]
    has_tokenizer = matching(names_in(adapter), TOKENIZER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter) if has_tokenizer else None
    stated = (settings.auto_mapping or {}).get("base_model_class") or config.architectures[0]
    model = getattr(transformers, _HEADS.get(settings.task_type, stated)).from_pretrained(
        settings.base_model_name_or_path,
        revision=settings.revision,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
    )
    if model.main_input_name == "input_ids":
        tokens = model.get_input_embeddings().num_embeddings
        model.resize_token_embeddings(_stored_tokens(model, rows) or max(tokens, len(tokenizer or ())))
    if tokenizer and tokenizer.pad_token_id is not None and not (adapter / CONFIG).exists():
        model.config.pad_token_id = tokenizer.pad_token_id
    return model


def _stored_tokens(model: Any, rows: Mapping[str, int]) -> int | None:
    """The size of the vocabulary, if the adapter holds a whole table of it."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if module in tables]
    whole = (re.sub(r"(\.token_adapter)?(\.base_layer)?\.weight$", "", key) for key in rows)
    return next((count for key, count in zip(whole, rows.values(), strict=True) if key in names), None)


def _merged(tuned: Any) -> Any:
    """An update is merged in place, so each user of a tied weight first gets a copy of its own."""
    import torch

    seen = set[int]()
    for module in tuned.modules():
        for name, weight in module.named_parameters(recurse=False):
            if id(weight) in seen:
                setattr(module, name, torch.nn.Parameter(weight.detach().clone()))
            seen.add(id(weight))
    config = tuned.get_base_model().config
    if was_tied := getattr(config, "tie_word_embeddings", False):
        config.tie_word_embeddings = False
    model = tuned.merge_and_unload()
    head = model.get_output_embeddings()
    if was_tied and (head is None or torch.equal(head.weight, model.get_input_embeddings().weight)):
        config.tie_word_embeddings = True
        model.tie_weights()
    return model


def _save(model: Any, dtype: Any, target: Path) -> None:
    from copy import deepcopy

    for name in matching(names_in(target), WEIGHTS):
        if "/" not in name:
            (target / name).unlink()
    (model if dtype == model.dtype else deepcopy(model).to(dtype)).save_pretrained(target)


def _probe(model: Any, folder: Path) -> dict[str, Any]:
    """One call, with the last tokens of the vocabulary, since those are the added ones."""
    import torch
    import transformers

    noise = torch.Generator().manual_seed(0)
    if model.main_input_name == "input_ids":
        last = model.get_input_embeddings().num_embeddings - 1
        inputs = {"input_ids": torch.tensor([[*torch.randint(last, (_PROBE_TOKENS,), generator=noise), last]])}
    elif model.main_input_name == "pixel_values":
        side = getattr(model.config, "image_size", None) or 224
        size = (side, side) if isinstance(side, int) else side
        inputs = {"pixel_values": torch.randn(1, getattr(model.config, "num_channels", 3), *size, generator=noise)}
    else:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        sound = 0.1 * torch.randn(extractor.sampling_rate, generator=noise).numpy()
        inputs = dict(extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt"))
    writes = getattr(model.config, "is_encoder_decoder", False) and model.can_generate()
    return inputs | ({"decoder_input_ids": torch.arange(3)[None]} if writes else {})


def _copy_settings(adapter: Path, base: Path, target: Path, has_head: bool) -> None:
    """With the modules of a sentence-transformers folder, unless the adapter's head takes their place."""
    own, inherited = names_in(adapter), [name for name in names_in(base) if not (has_head and name == MODULES)]
    if matching(own, TOKENIZER):
        inherited = sorted(set(inherited) - set(matching(inherited, TOKENIZER + BESIDE_TOKENIZER)))
    for folder, names in ((adapter, own), (base, inherited)):
        for name in matching(names, SETTINGS) + [name for name in matching(names, WEIGHTS) if "/" in name]:
            if not name.startswith("adapter_") and not (target / name).exists():
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, target / name)
