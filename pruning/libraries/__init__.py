"""Models by hub name, or as a library's folder. Importing this does not import torch."""

import logging
import re
from pathlib import Path

from prunery.errors import InputError
from pruning.origin.installed import require

__all__ = ["as_archive", "fetch", "is_hub_name"]

_WORD = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"
_REPOSITORY = rf"{_WORD}(/{_WORD})?(@{_WORD}(/{_WORD})*)?"
_NAME = re.compile(rf"(hf|timm:hf[-_]hub):(?P<repository>{_REPOSITORY})|(?P<library>timm|torchvision):{_WORD}")
# transformers imports torchao where it finds it, as beside ExecuTorch, and torch then warns of torchao's own code.
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "Enum subclass" not in record.getMessage())


def is_hub_name(text: str) -> bool:
    return text.startswith(("timm:", "hf:", "torchvision:"))


def as_archive(source: str | Path, target: Path) -> Path:
    """The `.pt2` file of a model: the source itself, or `target`, to which a hub name or a folder is exported."""
    if isinstance(source, str) and is_hub_name(source):
        fetch(source, target)
        return target
    from pruning.libraries.folders import export_folder

    return target if export_folder(Path(source), target) else Path(source)


def fetch(name: str, path: Path) -> None:
    """Export the named model to `path`, with its preprocessing, tokenizer and class names inside."""
    if not (parts := _NAME.fullmatch(name)) or ".." in name:
        remedy = "Write it like timm:resnet18.a1_in1k, hf:distilbert/distilgpt2@main or torchvision:resnet18."
        raise InputError("bad_model_name", f"{name[:200]!r} is not the name of a hub model.", remedy)
    require(parts["library"] or "huggingface_hub", name)
    if parts["repository"]:
        from pruning.libraries.hub import export_repository

        export_repository(parts["repository"], name, path)
        return
    from pruning.libraries.exporting import export_loaded

    if parts["library"] == "timm":
        from pruning.libraries.from_timm import load
    else:
        from pruning.libraries.from_torchvision import load
    export_loaded(load(name.partition(":")[2]), path)
