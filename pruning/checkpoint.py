"""The files of a pruned model."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from pruning.archive.writer import write
from pruning.graph.network import Network
from pruning.graph.shrink import Cut
from pruning.libraries.source_dtype import as_stored, source_dtype

MODEL_FILE, WEIGHTS_FILE, RECIPE_FILE, ONNX_FILE = "model.pt2", "weights.safetensors", "recipe.json", "model.onnx"
RECIPE_VERSION = 1
RESCALING_RECIPE_VERSION = 2
"""A reader of version 1 must refuse a recipe that rescales, and not apply half of it."""
_EXTRAS = ("preprocessing.json", "tokenizer.json")


def write_checkpoint(
    cut: Cut, dense: Network, sparsity: str, folder: Path, scale: float = 1, images: Sequence[int] = ()
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write(cut.network, folder / MODEL_FILE)
    write_recipe(cut, dense, sparsity, folder, scale, images)


def write_recipe(
    cut: Cut, dense: Network, sparsity: str, folder: Path, scale: float = 1, images: Sequence[int] = ()
) -> None:
    """All but model.pt2."""
    _write_weights(cut.network, folder / WEIGHTS_FILE, dtype := source_dtype(dense))
    shapes = {name: list(tensor.shape) for name, tensor in dense.tensors.items()}
    recipe: dict[str, Any] = {
        "format_version": RECIPE_VERSION,
        "sparsity": sparsity,
        "tensors": {
            name: {"shape": shapes[name], "keep": {str(dim): index.tolist() for dim, index in kept.items()}}
            for name, kept in cut.indices.items()
        },
        "dropped": [{"name": name, "tensors": tensors} for name, tensors in cut.dropped.items()],
        "rewrites": [asdict(rewrite) for rewrite in cut.rewrites],
    }
    if dtype != torch.float32:
        recipe["stored_as"] = str(dtype).removeprefix("torch.")
    if cut.config:
        recipe["config"] = cut.config
    if scale != 1:
        names = list(dense.signature.inputs)
        rescale = {"scale": scale, "input": names[images[0]], "position": images[0]}
        recipe |= {"format_version": RESCALING_RECIPE_VERSION, "rescale": rescale}
    (folder / RECIPE_FILE).write_text(json.dumps(recipe), encoding="utf-8")
    for name in _EXTRAS:
        if name in cut.network.extras:
            (folder / name).write_text(cut.network.extras[name], encoding="utf-8")


@torch.no_grad()
def load_weights(network: Network, folder: Path) -> None:
    tensors = network.tensors
    for name, values in load_file(folder / WEIGHTS_FILE).items():
        tensors[name].copy_(values)


def compressed_bytes(network: Network) -> int:
    """The size of the parameters under deflate, as in a zip or gzip file."""
    raw = (
        tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy() for tensor in network.module.parameters()
    )
    return sum(len(zlib.compress(values.data)) for values in raw)


def _write_weights(network: Network, path: Path, dtype: torch.dtype) -> None:
    """A tied tensor is stored once; the metadata maps its other names to the first."""
    first: dict[int, str] = {}
    tensors, aliases = {}, {}
    for name, tensor in network.tensors.items():
        if first.setdefault(id(tensor), name) == name:
            tensors[name] = as_stored(tensor, dtype).cpu().contiguous()
        else:
            aliases[name] = first[id(tensor)]
    save_file(tensors, path, aliases)
