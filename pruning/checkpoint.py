"""The files of a pruned model."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from pruning.archive.writer import write
from pruning.graph.network import Network
from pruning.origin.source_dtype import as_stored, source_dtype
from pruning.structure.shrink import Candidate

MODEL_FILE, WEIGHTS_FILE, RECIPE_FILE, ONNX_FILE = "model.pt2", "weights.safetensors", "recipe.json", "model.onnx"
_EXTRAS = ("preprocessing.json", "tokenizer.json")


def write_checkpoint(candidate: Candidate, dense: Network, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write(candidate.network, folder / MODEL_FILE)
    write_recipe(candidate, dense, folder)


def write_recipe(candidate: Candidate, dense: Network, folder: Path) -> None:
    """All but model.pt2."""
    _write_weights(candidate.network, folder / WEIGHTS_FILE, dtype := source_dtype(dense))
    shapes = {name: list(tensor.shape) for name, tensor in dense.tensors.items()}
    recipe: dict[str, Any] = {
        "format_version": 1,
        "tensors": {
            name: {"shape": shapes[name], "keep": {str(dim): index.tolist() for dim, index in kept.items()}}
            for name, kept in candidate.indices.items()
        },
        "dropped": [{"name": name, "tensors": tensors} for name, tensors in candidate.dropped.items()],
        "rewrites": [asdict(rewrite) for rewrite in candidate.rewrites],
        **candidate.recipe,
    }
    if dtype != torch.float32:
        recipe["stored_as"] = str(dtype).removeprefix("torch.")
    (folder / RECIPE_FILE).write_text(json.dumps(recipe), encoding="utf-8")
    for name in _EXTRAS:
        if name in candidate.network.extras:
            (folder / name).write_text(candidate.network.extras[name], encoding="utf-8")


@torch.no_grad()
def load_weights(network: Network, folder: Path) -> None:
    """A network whose vocabulary is still whole gets the rows that were kept of it."""
    tensors = network.tensors
    for name, values in load_file(folder / WEIGHTS_FILE).items():
        if tensors[name].shape == values.shape:
            tensors[name].copy_(values)
        else:
            kept = json.loads((folder / RECIPE_FILE).read_bytes())["tensors"][name]["keep"]["0"]
            tensors[name][kept] = values.to(tensors[name])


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
