"""A transformers or sentence-transformers folder. Only transformers' own classes are used, never the folder's code."""

import inspect
import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import safe_open
from torch import Tensor

from prunery._export import first_lines
from prunery.errors import InputError
from prunery.libraries.folders import CONFIG, MODULES
from pruning.data.preprocessing import TOKENIZER_FILE, Interpolation, Preprocessing
from pruning.data.source import listed
from pruning.libraries import experts, sentences
from pruning.libraries.encoder_decoders import with_decoder, writes_text
from pruning.libraries.exporting import (
    EXPORT_IT,
    LoadedModel,
    first_output,
    imagenet_ids,
    loading,
    other_images,
    random_images,
    smaller_images,
)
from pruning.libraries.parity import Probe, Tensors, gather, image_probes
from pruning.libraries.pretrained.loader import EDITS_SETTING
from pruning.libraries.processors import measure
from pruning.libraries.staged import Staged
from pruning.libraries.tokenizing import as_text, load_tokenizer, with_text
from pruning.origin.blueprint import attention_for
from pruning.origin.features import FeatureExtractor
from pruning.origin.record import Dtype, Origin

_DTYPES: dict[str, Dtype] = {"F16": "float16", "BF16": "bfloat16", "float16": "float16", "bfloat16": "bfloat16"}
_INTERPOLATIONS: dict[int, Interpolation] = {0: "nearest", 1: "lanczos", 3: "bicubic"}
"""By Pillow's number for each."""
_USUAL_IMAGE_SIZE = 224
_MODALITIES = {"input_ids": "text", "pixel_values": "images", "input_features": "sound"}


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
        steps, warnings = sentences.read_steps(staged) if MODULES in staged.texts else [], list[str]()
        if steps:
            # sentence-transformers runs the bare encoder, whatever head the config names.
            encoders = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
            kind = (encoders if kind.config_class in encoders else transformers.MODEL_MAPPING)[kind.config_class]
        (model, missing), texts = _load_weights(kind, staged, warnings), dict(staged.texts)
        had_pad_id = getattr(model.config, "pad_token_id", None) is not None
        if model.main_input_name == "input_ids":
            loaded, own_path = with_text(model, load_tokenizer(staged), warnings)
        elif model.main_input_name == "pixel_values":
            loaded, own_path = _with_images(model, staged, warnings)
        elif writes_text(model):
            loaded, own_path = _with_speech(model, staged), ()
        else:
            detail = (
                f"{staged.title} takes {model.main_input_name}; only models of text, images or speech to text load."
            )
            raise InputError("model_unsupported", detail, EXPORT_IT)
        if not had_pad_id and (pad_id := getattr(model.config, "pad_token_id", None)) is not None:
            texts[CONFIG] = json.dumps(json.loads(texts[CONFIG]) | {"pad_token_id": pad_id}, indent=2)
        if writes_text(model) and model.main_input_name != "pixel_values":
            loaded = with_decoder(loaded, staged.texts, staged.title)
        _require_one_call(loaded, staged.title)
        _refuse_random_answers(loaded, missing, staged.title)
        if steps:
            loaded, own_path = sentences.attach(loaded, steps, staged)
        probes = gather(own_path, staged.title, warnings)
        # Only now, so that the probes hold the outputs of the library's own kernel.
        if has_experts := experts.run_every_expert(model):
            warnings.append(experts.WARNING)
        origin = Origin(
            library="sentence-transformers" if steps else "transformers",
            class_name=kind.__name__,
            dtype=_stored_dtype(staged),
            files=({TOKENIZER_FILE: loaded.tokenizer} if loaded.tokenizer else {}) | texts,
            vocabularies=staged.vocabularies(),
            weight_folders={"": ""} | sentences.weight_folders(steps),
            warnings=warnings,
            alignment=experts.ALIGNMENT if has_experts else None,
        )
        preprocessing = loaded.preprocessing.model_copy(update=_labels(model.config))
        return replace(loaded, preprocessing=preprocessing, origin=origin, probes=probes)


def _labels(config: Any) -> dict[str, list[str]]:
    names = [str(label) for _, label in sorted((getattr(config, "id2label", None) or {}).items())]
    numbered = all(re.fullmatch(r"LABEL_\d+", label) for label in names)
    return {"labels": [] if numbered else names, "label_ids": imagenet_ids(names)}


def _load_weights(kind: Any, staged: Staged, warnings: list[str]) -> tuple[Any, dict[str, Tensor]]:
    """The model, and the parameters that the folder lacks."""
    model, found = kind.from_pretrained(
        staged.folder,
        trust_remote_code=False,
        weights_only=True,
        attn_implementation=attention_for(kind),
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
    return model.eval(), {name: weight for name, weight in model.named_parameters() if name in missing}


@torch.no_grad()
def _refuse_random_answers(loaded: LoadedModel, missing: dict[str, Tensor], title: str) -> None:
    """Checkpoints often lack a pooler or a part for training. Only a weight that the answer depends on matters."""
    if not missing:
        return
    drawn = [weight.clone() for weight in missing.values()]
    for weight in missing.values():
        weight.fill_(torch.nan)
    is_random = bool(first_output(loaded, loaded.smaller or loaded.example).isnan().any())
    for weight, values in zip(missing.values(), drawn, strict=True):
        weight.copy_(values)
    if is_random:
        detail = f"{title} holds no weights for {listed(missing, 4)}, so its answers would be random."
        remedy = "Train those layers and save the model again, or name the class that it was saved from in config.json."
        raise InputError("model_damaged", detail, remedy)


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
    """A model that accepts more than it is given must run without, as DETR does without a decoder's input."""
    taken = [word for name, word in _MODALITIES.items() if name in inspect.signature(loaded.model.forward).parameters]
    if len(taken) < 2 and not getattr(loaded.model.config, "is_encoder_decoder", False):
        return
    try:
        with torch.no_grad():
            loaded.model(**loaded.smaller or loaded.example)
    except (AttributeError, TypeError, ValueError) as error:
        if len(taken) > 1:
            detail = f"{title} needs {' and '.join(taken)} in one call, and a library's model is fed only one kind."
            remedy = (
                "Prune one tower at a time: load it alone, as CLIPVisionModelWithProjection.from_pretrained(folder) "
                "does, and give the folder of its save_pretrained. Or export a module with prunery.export."
            )
        else:
            detail = (
                f"{title} is an encoder-decoder, whose decoder needs the target text as a second input. "
                f"Prunery has tasks for those that turn text or speech into text. It said: {first_lines(error)}"
            )
            remedy = "Export its encoder, or a module that takes both inputs, with prunery.export, and give arrays."
        raise InputError("model_unsupported", detail, remedy) from error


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
    return LoadedModel(model, call(1), call(0.6), preprocessing, as_text(load_tokenizer(staged)), keywords=True)


def _with_images(model: Any, staged: Staged, warnings: list[str]) -> tuple[LoadedModel, Iterable[Probe]]:
    channels = getattr(model.config, "num_channels", 3)
    own_path: Iterable[Probe] = ()
    if {"preprocessor_config.json", "processor_config.json"} & staged.texts.keys():
        processor = transformers.AutoImageProcessor.from_pretrained(staged.folder, trust_remote_code=False)
        preprocessing = preprocessing_for(processor, channels)
        own_path = image_probes(partial(_process, processor, channels), lambda inputs: model(**inputs))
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
    return LoadedModel(model, example, other, preprocessing, keywords=True, smaller=smaller), own_path


def preprocessing_for(processor: Any, channels: int) -> Preprocessing:
    """For one of transformers' image processors."""
    interpolation = _INTERPOLATIONS.get(getattr(processor, "resample", 2), "bilinear")
    longest = dict(getattr(processor, "size", None) or {}).get("longest_edge")
    return measure(
        lambda image: _process(processor, channels, image)["pixel_values"][0].float().numpy(), interpolation, longest
    )


def _process(processor: Any, channels: int, image: Image.Image) -> Tensors:
    return processor(image.convert("L") if channels == 1 else image, return_tensors="pt")
