"""A model that keeps state between calls cannot be scored on rows drawn at random, nor its export be trusted."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunery._torch_internals import pytree
from prunery.errors import InputError


def keeps_state(names: Sequence[str]) -> InputError:
    shown = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return InputError(
        "model_keeps_state",
        f"The model keeps state between calls in {shown}, so its outputs depend on the rows that came before.",
        "Pass the state in and out: take it as an argument of forward, return its new value, and save it with each "
        "row of the data.",
    )


def held_values(model: nn.Module) -> dict[str, list[Any]]:
    """A fingerprint of the buffers, and of the tensors and numbers in plain attributes, by name."""
    found = {}
    for path, module in model.named_modules():
        for name, value in {**vars(module), **dict(module.named_buffers(recurse=False))}.items():
            if name not in ("_parameters", "_buffers", "_modules"):
                found[f"{path}.{name}".lstrip(".")] = list(map(_fingerprint, pytree.tree_leaves(value)))
    return found


def _fingerprint(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter) and leaf.layout == torch.strided:
        return zlib.crc32(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return repr(leaf) if isinstance(leaf, int | float) else None
