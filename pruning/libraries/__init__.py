"""Models by hub name. Importing this does not import torch."""

import os
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from prunery.errors import InputError

__all__ = ["fetch", "is_hub_name"]

_LIBRARIES = {"timm": "timm", "hf": "transformers", "torchvision": "torchvision"}
_WORD = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"


def is_hub_name(text: str) -> bool:
    hub, colon, _ = text.partition(":")
    return bool(colon) and hub in _LIBRARIES


def fetch(name: str, path: Path) -> None:
    """Export the named model to `path`, with its preprocessing, tokenizer and class names inside."""
    hub, _, model = name.partition(":")
    if (
        not is_hub_name(name)
        or not re.fullmatch(f"{_WORD}(/{_WORD})?" if hub == "hf" else _WORD, model)
        or ".." in model
    ):
        remedy = "Write it like timm:resnet18.a1_in1k, hf:distilbert/distilgpt2 or torchvision:resnet18."
        raise InputError("bad_model_name", f"{name[:200]!r} is not the name of a hub model.", remedy)
    if find_spec(_LIBRARIES[hub]) is None:
        detail = f"A {hub}: model needs {_LIBRARIES[hub]}, which is not installed where the worker runs."
        raise InputError("needs_hub_extra", detail, "Install Prunery with its hub extra: pip install '.[hub]'.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from pruning.libraries.exporting import export_loaded

    export_loaded(import_module(f"pruning.libraries.from_{_LIBRARIES[hub]}").load(model), path)
