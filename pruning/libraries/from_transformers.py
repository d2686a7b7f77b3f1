"""A transformers or sentence-transformers folder. Only transformers' own classes are used, never the folder's code."""

import inspect
import json
import math
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import safe_open
from torch import Tensor

from prunery._export import first_lines
from prunery.errors import InputError
from prunery.libraries.folders import CONFIG, MODULES, TOKENIZER, matching
from pruning.data.preprocessing import TOKENIZER_FILE, Interpolation, Preprocessing
from pruning.data.text.tokens import USUAL_MAX_LENGTH
from pruning.libraries import experts, sentences
from pruning.libraries.encoder_decoders import FeatureExtractor, with_decoder, writes_text
from pruning.libraries.exporting import (
    EXPORT_IT,
    LoadedModel,
    imagenet_ids,
    loading,
    other_images,
    random_images,
    smaller_images,
)
from pruning.libraries.folders import Staged
from pruning.libraries.origin import Dtype, Origin
from pruning.libraries.pretrained.loader import EDITS_SETTING
from pruning.libraries.processors import measure, mismatch

_DTYPES: dict[str, Dtype] = {"F16": "float16", "BF16": "bfloat16", "float16": "float16", "bfloat16": "bfloat16"}
_INTERPOLATIONS: dict[int, Interpolation] = {0: "nearest", 1: "lanczos", 3: "bicubic"}
"""By Pillow's number for each."""
_USUAL_IMAGE_SIZE = 224


def architecture(config: dict[str, Any], title: str) -> Any:
    """The class that a config names."""
    names = config.get("architectures")
    kind = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        detail = f"{title} is not one of transformers' own architectures, and Prunery never runs a repository's code."
        raise InputError("model_unsupported", detail, EXPORT_IT)
    if config.get("quantization_config"):
        raise InputError("model_unsupported", f"{title} is quantised.", "Prune the original, then quantise that.")
    if EDITS_SETTING in config:
        detail = f"{title} is already pruned, to shapes that only the code in its folder can build."
        raise InputError("model_unsupported", detail, "Give the model.pt2 beside it, or a result of --stock.")
    return kind


def load_folder(kind: Any, staged: Staged) -> LoadedModel:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with loading(staged.title):
        steps, warnings = sentences.read_steps(staged) if MODULES in staged.texts else (None, [])
        if steps:
            # sentence-transformers runs the bare encoder, whatever head the config names.
            encoders = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
            kind = (encoders if kind.config_class in encoders else transformers.MODEL_MAPPING)[kind.config_class]
        model = _load_weights(kind, staged, warnings)
        if has_experts := experts.run_every_expert(model):
            warnings.append(experts.WARNING)
        names = [str(label) for _, label in sorted((getattr(model.config, "id2label", None) or {}).items())]
        numbered = all(re.fullmatch(r"LABEL_\d+", label) for label in names)
        labels = {"labels": [] if numbered else names, "label_ids": imagenet_ids(names)}
        if model.main_input_name == "input_ids":
            loaded = _with_text(model, staged)
        elif model.main_input_name == "pixel_values":
            loaded = _with_images(model, staged, warnings)
        elif writes_text(model):
            loaded = _with_speech(model, staged)
        else:
            detail = (
                f"{staged.title} takes {model.main_input_name}; only models of text, images or speech to text load."
            )
            raise InputError("model_unsupported", detail, EXPORT_IT)
        if writes_text(model) and model.main_input_name != "pixel_values":
            loaded = with_decoder(loaded, staged.texts, staged.title)
        _require_one_call(loaded, staged.title)
        if steps:
            loaded = sentences.attach(loaded, steps, staged, warnings)
        origin = Origin(
            library="sentence-transformers" if steps else "transformers",
            class_name=kind.__name__,
            dtype=_stored_dtype(staged),
            files=({TOKENIZER_FILE: loaded.tokenizer} if loaded.tokenizer else {}) | staged.texts,
            weight_folders={"": ""} | (sentences.weight_folders(steps) if steps else {}),
            warnings=warnings,
            alignment=experts.ALIGNMENT if has_experts else None,
        )
        return replace(loaded, preprocessing=loaded.preprocessing.model_copy(update=labels), origin=origin)


def _load_weights(kind: Any, staged: Staged, warnings: list[str]) -> Any:
    model, found = kind.from_pretrained(
        staged.folder,
        trust_remote_code=False,
        weights_only=True,
        attn_implementation="sdpa" if kind._supports_sdpa else "eager",
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    missing, misfits = sorted(found["missing_keys"]), sorted(name for name, *_ in found["mismatched_keys"])
    if misfits or len(missing) > len(model.state_dict()) / 2:
        fault = f"{misfits[0]} has another shape" if misfits else f"{missing[0]} and most others are missing"
        detail = f"The weights of {staged.title} do not fit its config: {fault}."
        raise InputError("model_damaged", detail, "Save the model again with save_pretrained.")
    if missing:
        shown = ", ".join(missing[:4]) + (", ..." if len(missing) > 4 else "")
        warnings.append(f"{staged.title} holds no weights for {shown}, so transformers filled them at random.")
    return model.eval()


def _stored_dtype(staged: Staged) -> Dtype:
    """That of most of the values. A config's own word is often out of date, so it counts only for pickles."""
    values = Counter[str]()
    for path in staged.folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, file.keys()):
                values[tensor.get_dtype()] += math.prod(tensor.get_shape())
    config = json.loads(staged.texts[CONFIG])
    stated = str(config.get("dtype") or config.get("torch_dtype"))
    return _DTYPES.get(values.most_common(1)[0][0] if values else stated, "float32")


def _require_one_call(loaded: LoadedModel, title: str) -> None:
    """An encoder-decoder that is given no decoder's input must make it itself, as DETR does."""
    if getattr(loaded.model.config, "is_encoder_decoder", False):
        try:
            with torch.no_grad():
                loaded.model(
                    **loaded.other_size if "pixel_values" not in loaded.example else loaded.smaller or loaded.example
                )
        except ValueError as error:
            detail = (
                f"{title} is an encoder-decoder, whose decoder needs the target text as a second input. "
                f"Prunery has tasks for those that turn text or speech into text. It said: {first_lines(error)}"
            )
            remedy = "Export its encoder, or a module that takes both inputs, with prunery.export, and give arrays."
            raise InputError("model_unsupported", detail, remedy) from error


def _with_text(model: Any, staged: Staged) -> LoadedModel:
    """Without a tokenizer the model can still be given token ids."""
    tokenizer, accepted = _tokenizer(staged), inspect.signature(model.forward).parameters
    sources = ((model.config, "pad_token_id"), (tokenizer, "pad_token_id"), (tokenizer, "eos_token_id"))
    pad_id = next((pad for source in sources if isinstance(pad := getattr(*source, None), int) and pad >= 0), 0)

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

    limits = (getattr(tokenizer, "model_max_length", 0), getattr(model.config, "max_position_embeddings", 0))
    longest = min([USUAL_MAX_LENGTH, *(limit for limit in limits if limit and limit > 0)])
    preprocessing = Preprocessing(max_length=longest, pad_id=pad_id)
    return LoadedModel(model, call(30), call(11), preprocessing, _as_text(tokenizer), keywords=True)


def _with_speech(model: Any, staged: Staged) -> LoadedModel:
    extractor, accepted = FeatureExtractor(staged.folder), inspect.signature(model.forward).parameters

    def call(seconds: float) -> dict[str, Tensor]:
        noise = np.random.default_rng(0).normal(0, 0.1, (2, round(seconds * extractor.sampling_rate)))
        rows = [extractor(clip) for clip in noise.astype(np.float32)]
        inputs = {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0] if name in accepted}
        if (mask := inputs.get("attention_mask")) is not None:
            mask[0, mask.shape[1] // 2 :] = 0
        return inputs

    preprocessing = Preprocessing(sampling_rate=extractor.sampling_rate)
    return LoadedModel(model, call(1), call(0.6), preprocessing, _as_text(_tokenizer(staged)), keywords=True)


def _tokenizer(staged: Staged) -> Any:
    # From a folder without these, transformers would silently build an empty tokenizer.
    if matching((path.name for path in staged.folder.iterdir()), TOKENIZER):
        return transformers.AutoTokenizer.from_pretrained(staged.folder, trust_remote_code=False)
    return None


def _as_text(tokenizer: Any) -> str | None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend.to_str() if backend else None


def _with_images(model: Any, staged: Staged, warnings: list[str]) -> LoadedModel:
    channels = getattr(model.config, "num_channels", 3)
    if {"preprocessor_config.json", "processor_config.json"} & staged.texts.keys():
        processor = transformers.AutoImageProcessor.from_pretrained(staged.folder, trust_remote_code=False)
        preprocessing, differences = preprocessing_for(processor, channels, staged.title)
        warnings += differences
    else:
        side = getattr(model.config, "image_size", None) or _USUAL_IMAGE_SIZE
        preprocessing = Preprocessing(size=(side, side) if isinstance(side, int) else side)
        warnings.append(f"{staged.title} has no image processor. Save it there too, or set size, mean and std.")
    assert preprocessing.size is not None
    height, width = preprocessing.size
    shape = (channels, height, height + 64 if preprocessing.resize == "shortest" else width)

    def call(pixels: Tensor) -> dict[str, Tensor]:
        if "pixel_mask" not in inspect.signature(model.forward).parameters or preprocessing.resize != "shortest":
            return {"pixel_values": pixels}
        mask = torch.ones_like(pixels[:, 0], dtype=torch.long)
        mask[0, :, -mask.shape[2] // 4 :] = 0
        return {"pixel_values": pixels, "pixel_mask": mask}

    example, other, smaller = (call(images(*shape)) for images in (random_images, other_images, smaller_images))
    return LoadedModel(model, example, other, preprocessing, keywords=True, smaller=smaller)


def preprocessing_for(processor: Any, channels: int, title: str) -> tuple[Preprocessing, list[str]]:
    """For one of transformers' image processors, with a warning if it cannot be followed."""

    def process(image: Image.Image) -> Any:
        image = image.convert("L") if channels == 1 else image
        return processor(image, return_tensors="pt")["pixel_values"][0].float().numpy()

    interpolation = _INTERPOLATIONS.get(getattr(processor, "resample", 2), "bilinear")
    preprocessing = measure(process, interpolation, dict(getattr(processor, "size", None) or {}).get("longest_edge"))
    return preprocessing, mismatch(preprocessing, process, title)
