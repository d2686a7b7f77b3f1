"""Which files of a transformers, sentence-transformers or timm folder make up its model. Client and worker both ask."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from prunery.errors import InputError

CONFIG, MODULES, ADAPTER_CONFIG = "config.json", "modules.json", "adapter_config.json"
CHAT_TEMPLATES = "additional_chat_templates"
TOKENIZER = ("tokenizer*.json", "*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "*.model", "*.spm")
BESIDE_TOKENIZER = ("special_tokens_map.json", "added_tokens.json")
SETTINGS = (*TOKENIZER, *BESIDE_TOKENIZER, "*config*.json", MODULES, "normalizer.json", "chat_template.json", "*.jinja")
WEIGHTS = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl")
_PATH = re.compile(rf"(\d+_\w+/|{CHAT_TEMPLATES}/)?\w[\w.-]*", re.ASCII)


def names_in(folder: Path) -> list[str]:
    """The files at the top of a folder and one level down."""
    return [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*")) if path.is_file()]


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """At the top, or in the folder of a sentence-transformers module. That leaves out checkpoint-500/ and onnx/."""
    return [
        name
        for name in names
        if _PATH.fullmatch(name) and any(fnmatchcase(name.rpartition("/")[2], pattern) for pattern in patterns)
    ]


def check_folder(names: Collection[str], title: str) -> None:
    """Refuse a folder whose files, by their names, cannot give a model without running code."""
    if ADAPTER_CONFIG in names:
        remedy = "Give its folder to `prunery run` or the SDK, which merge it, or save model.merge_and_unload()."
        raise InputError("model_unsupported", f"{title} is a PEFT adapter, not a whole model.", remedy)
    if CONFIG not in names:
        inner = sorted(name.rpartition("/")[0] for name in names if name.endswith((f"/{CONFIG}", ADAPTER_CONFIG)))
        remedy = "Give a folder that save_pretrained wrote, or export the model with prunery.export."
        if MODULES in names:
            remedy = "Load it with today's sentence-transformers, and give the folder of model.save(folder)."
        elif inner:
            remedy = f"Did you mean its folder {inner[-1]}?"
        raise InputError("model_unsupported", f"{title} has no {CONFIG}, so it cannot be loaded.", remedy)
    safe = {name.rpartition("/")[0] for name in matching(names, WEIGHTS[:2])}
    if pickled := [
        name for name in matching(names, PICKLES) if name.rpartition("/")[0] not in safe and "model" in name
    ]:
        detail = f"The weights in {title} are a pickle ({pickled[0]}). Prunery never loads one: that can run any code."
        remedy = (
            "If you trust it, load it yourself and save it again as safetensors: model.save_pretrained(folder), "
            "or for timm, timm.models.save_for_hf(model, folder, safe_serialization=True)."
        )
        raise InputError("model_pickled", detail, remedy)
    if "" not in safe:
        raise no_weights(title)


def no_weights(title: str) -> InputError:
    remedy = "Give the original PyTorch model: an ONNX, GGUF or TensorFlow copy cannot be pruned."
    return InputError("model_no_weights", f"{title} has a config, but no PyTorch weights (model.safetensors).", remedy)
