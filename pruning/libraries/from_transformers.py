"""`hf:OWNER/NAME`: weights and settings only. No code of the repository is downloaded, let alone run."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from torch import Tensor

from prunery.errors import InputError
from pruning.data.preprocessing import Preprocessing
from pruning.data.text.tokens import USUAL_MAX_LENGTH
from pruning.libraries.exporting import (
    LoadedModel,
    downloading,
    imagenet_ids,
    other_images,
    random_images,
    smaller_images,
)

_SETTINGS = ["*.json", "*.txt", "*.model"]
_EXPORT_IT = "Load the model in your own code and export it with prunery.export."


def load(name: str) -> LoadedModel:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with downloading(f"hf:{name}"):
        folder = Path(snapshot_download(name, allow_patterns=_SETTINGS, ignore_patterns=["*/*"]))
        _architecture(folder, name)
        snapshot_download(name, revision=folder.name, allow_patterns=["model*.safetensors"], ignore_patterns=["*/*"])
        if not any(folder.glob("model*.safetensors")):
            # transformers opens these with torch's weights-only loader.
            snapshot_download(name, revision=folder.name, allow_patterns=["pytorch_model*.bin"])
        return load_folder(folder, name)


def load_folder(folder: Path, name: str) -> LoadedModel:
    kind = _architecture(folder, name)
    # Naming the attention keeps a config from asking for a kernel, which transformers would fetch from the hub.
    attention = "sdpa" if kind._supports_sdpa else "eager"
    model = kind.from_pretrained(
        folder, trust_remote_code=False, weights_only=True, attn_implementation=attention, dtype=torch.float32
    )
    names = [str(label) for _, label in sorted(getattr(model.config, "id2label", {}).items())]
    numbered = all(re.fullmatch(r"LABEL_\d+", label) for label in names)
    labels = Preprocessing(labels=[] if numbered else names, label_ids=imagenet_ids(names))
    if model.main_input_name == "input_ids":
        return _with_text(model, folder, labels)
    if model.main_input_name == "pixel_values":
        return _with_images(model, folder, labels)
    detail = f"hf:{name} takes {model.main_input_name}; only models of text or images load by name."
    raise InputError("model_unsupported", detail, _EXPORT_IT)


def _architecture(folder: Path, name: str) -> Any:
    if not (folder / "config.json").is_file():
        raise InputError("model_unsupported", f"hf:{name} is not a transformers model: it has no config.", _EXPORT_IT)
    config = json.loads((folder / "config.json").read_bytes())
    kind = getattr(transformers, str((config.get("architectures") or ["?"])[0]), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        detail = f"hf:{name} is not one of transformers' own architectures, and Prunery never runs a repository's code."
        raise InputError("model_unsupported", detail, _EXPORT_IT + " For one of timm's, write timm:NAME.")
    if config.get("quantization_config"):
        raise InputError("model_unsupported", f"hf:{name} is quantised.", "Prune the original, then quantise that.")
    return kind


def _with_text(model: Any, folder: Path, labels: Preprocessing) -> LoadedModel:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    accepted = inspect.signature(model.forward).parameters
    pads = (getattr(model.config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    pad_id = next(pad for pad in pads if isinstance(pad, int))

    def call(words: int) -> dict[str, Tensor]:
        """One row is padded, so that tracing cannot conclude that the mask does nothing."""
        full, short = (tokenizer(" ".join(["a"] * count))["input_ids"] for count in (words, words // 2))
        ids = torch.tensor([short + [pad_id] * (len(full) - len(short)), full])
        inputs = {
            "input_ids": ids,
            "attention_mask": (torch.arange(len(full)) < torch.tensor([[len(short)], [len(full)]])).long(),
        }
        if "token_type_ids" in tokenizer.model_input_names:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        return {name: tensor for name, tensor in inputs.items() if name in accepted}

    limits = (tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", None), USUAL_MAX_LENGTH)
    preprocessing = labels.model_copy(update={"max_length": min(filter(None, limits)), "pad_id": pad_id})
    backend = getattr(tokenizer, "backend_tokenizer", None)
    example, other = call(30), call(11)
    return LoadedModel(model, example, other, preprocessing, backend.to_str() if backend else None, keywords=True)


def _with_images(model: Any, folder: Path, labels: Preprocessing) -> LoadedModel:
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    normalises = getattr(processor, "do_normalize", False)
    resample = getattr(processor, "resample", None)
    preprocessing = Preprocessing.model_validate(
        labels.model_dump()
        | _resize_settings(processor)
        | {
            "interpolation": "bicubic" if resample == Image.Resampling.BICUBIC else "bilinear",
            "mean": _per_channel(processor.image_mean) if normalises else [0],
            "std": _per_channel(processor.image_std) if normalises else [1],
        }
    )
    assert preprocessing.size is not None
    height, width = preprocessing.size
    shape = (
        getattr(model.config, "num_channels", 3),
        height,
        height + 64 if preprocessing.resize == "shortest" else width,
    )

    def call(pixels: Tensor) -> dict[str, Tensor]:
        if "pixel_mask" not in inspect.signature(model.forward).parameters or preprocessing.resize != "shortest":
            return {"pixel_values": pixels}
        mask = torch.ones_like(pixels[:, 0], dtype=torch.long)
        mask[0, :, -mask.shape[2] // 4 :] = 0
        return {"pixel_values": pixels, "pixel_mask": mask}

    example, other, smaller = (call(images(*shape)) for images in (random_images, other_images, smaller_images))
    return LoadedModel(model, example, other, preprocessing, keywords=True, smaller=smaller)


def _resize_settings(processor: Any) -> dict[str, Any]:
    size = {key: value for key, value in dict(processor.size).items() if value}
    side = size.get("shortest_edge") or size["height"]
    if "longest_edge" in size:
        return {"size": (side, size["longest_edge"]), "resize": "shortest"}
    if getattr(processor, "do_center_crop", False):
        crop = dict(processor.crop_size)
        return {"size": (crop["height"], crop["width"]), "resize": "crop", "crop_share": min(crop["height"] / side, 1)}
    if "height" in size:
        return {"size": (size["height"], size["width"]), "resize": "stretch"}
    return {"size": (side, side), "resize": "crop", "crop_share": getattr(processor, "crop_pct", None) or 1}


def _per_channel(values: Any) -> list[float]:
    return [values] if isinstance(values, int | float) else list(values)
