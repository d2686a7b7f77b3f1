"""Write a result's pretrained.zip, which transformers or sentence-transformers loads without Prunery."""

import json
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from prunery._editing import apply_edits, find_edits
from prunery._export import first_lines
from prunery._pretrained import PRETRAINED_ZIP
from prunery._recipe import read_changes
from prunery._resizing import Edits
from prunery.errors import PruneryError
from prunery.libraries.folders import ADAPTER_CONFIG
from pruning.checkpoint import RECIPE_FILE
from pruning.data.preprocessing import TOKENIZER_FILE
from pruning.graph.network import Network
from pruning.libraries.pretrained.checking import CachedReference, check_folder
from pruning.libraries.pretrained.loader import LOADER_MODULE, loader_settings, loader_source
from pruning.libraries.pretrained.stock import LIBRARIES, assemble
from pruning.libraries.pretrained.vocabulary import with_vocabulary
from pruning.origin.blueprint import CONFIG_FILE, Blueprint, Settings, fill
from pruning.origin.record import Origin, origin_of
from pruning.origin.source_dtype import as_stored

_WEIGHTS_FILE = "model.safetensors"
_GENERATION_FILE = "generation_config.json"
_TRY_STOCK = " With --stock, the search keeps to what the library's own code can hold."
_NO_ALIGNMENT = "pretrained/ gives no timestamps for single words, since the cut changed the heads that aligned them."


class Written(NamedTuple):
    kind: Literal["stock", "loader"] | None
    warnings: list[str]


def write_pretrained(dense: Network, pruned: Network, inputs: Sequence[Tensor], out: Path) -> Written:
    """`pruned` is read from the result in `out`. A model from no such library gets nothing."""
    origin = origin_of(dense.extras)
    if origin is None or origin.library not in LIBRARIES:
        return Written(None, [])
    recipe = json.loads((out / RECIPE_FILE).read_bytes())
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        folder = Path(scratch)
        try:
            if "vocabulary" in recipe:
                origin, dense = with_vocabulary(origin, dense, pruned.extras[TOKENIZER_FILE], recipe)
            blueprint = Blueprint.of(origin)
            _write_folder(origin, blueprint, recipe.get("config"), dense, pruned, inputs, out, folder)
            warnings = _forget_alignment_heads(folder) if recipe["dropped"] or recipe["rewrites"] else []
            check_folder(folder, blueprint.kind, pruned, inputs)
        except Exception as error:  # The library may raise anything, and that must not cost the other files.
            if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno):
                raise
            reason = error.detail if isinstance(error, PruneryError) else first_lines(error)
            remedy = "" if "config" in recipe else _TRY_STOCK
            return Written(None, [f"There is no pretrained/ folder: {' '.join(reason.split()).rstrip('.')}.{remedy}"])
        with zipfile.ZipFile(out / PRETRAINED_ZIP, "w") as archive:
            for path in sorted(path for path in folder.rglob("*") if path.is_file()):
                archive.write(path, path.relative_to(folder))
        return Written("loader" if (folder / f"{LOADER_MODULE}.py").exists() else "stock", warnings)


def _write_folder(
    origin: Origin,
    blueprint: Blueprint,
    stock: Settings | None,
    dense: Network,
    pruned: Network,
    inputs: Sequence[Tensor],
    result: Path,
    folder: Path,
) -> None:
    edits = Edits()
    if stock:
        model = assemble(blueprint, stock, pruned.tensors)
    else:
        model = blueprint.build()
        fill(model, dense.tensors if dense.device.type == "cpu" else dense.to("cpu").tensors)
        changes = read_changes(result, model)
        edits = find_edits(model, changes, CachedReference(pruned, inputs))
        apply_edits(model, changes, edits, persistent=True)
    config = _config(origin, blueprint, stock["settings"] if stock else {})
    if needs_loader := edits != Edits():
        config |= loader_settings(blueprint.kind, edits)
        if origin.library == "sentence-transformers" and "AutoModel" not in config["auto_map"]:
            raise ValueError(f"sentence-transformers builds {origin.class_name} itself, and would ignore a loader")
        (folder / f"{LOADER_MODULE}.py").write_text(loader_source(blueprint.kind), encoding="utf-8")

    # transformers renames some tensors as it loads them, but not for a class of ours.
    _save_weights(model, getattr(torch, origin.dtype), not needs_loader, folder)
    origin.write_files(folder)
    # These would send from_pretrained to other weights than ours.
    for name in (name for name in origin.files if name == ADAPTER_CONFIG or name.endswith(".index.json")):
        (folder / name).unlink()
    _write_json(folder / CONFIG_FILE, config)
    _write_later_steps(origin, pruned, folder)


def _config(origin: Origin, blueprint: Blueprint, changes: Settings) -> Settings:
    """The source's own file with the fewest changes, so that it opens in every program and version that did."""
    config = json.loads(origin.files[CONFIG_FILE]) | changes
    wanted, derived = blueprint.completed(blueprint.settings | changes), blueprint.completed(config)
    config |= {name: value for name, value in wanted.items() if derived.get(name) != value}
    dtypes = {name: origin.dtype for name in ("dtype", "torch_dtype") if name in config}
    return config | (dtypes or {"dtype": origin.dtype}) | {"architectures": [origin.class_name]}


def _save_weights(model: Any, dtype: torch.dtype, original_names: bool, folder: Path) -> None:
    tensors = model.state_dict(keep_vars=True)
    # Tied names must go on sharing one tensor, or it is written twice.
    stored = {id(tensor): as_stored(tensor, dtype) for tensor in tensors.values()}
    state = {name: stored[id(tensor)] for name, tensor in tensors.items()}
    model.save_pretrained(folder, state_dict=state, save_original_format=original_names)
    # One that is made from the config would hide the generation settings that older configs hold themselves.
    (folder / _GENERATION_FILE).unlink(missing_ok=True)


def _forget_alignment_heads(folder: Path) -> list[str]:
    """A speech model's settings name heads by number, which now belongs to another head or to none."""
    path = folder / _GENERATION_FILE
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    if settings.pop("alignment_heads", None) is None:
        return []
    _write_json(path, settings)
    return [_NO_ALIGNMENT]


def _write_later_steps(origin: Origin, pruned: Network, folder: Path) -> None:
    """The modules of a sentence-transformers model that have weights of their own."""
    steps: dict[str, dict[str, Tensor]] = {}
    for name, tensor in pruned.tensors.items():
        step, inner = origin.locate(name)
        if step:
            steps.setdefault(step, {})[inner] = as_stored(tensor, getattr(torch, origin.dtype)).contiguous()
    for step, tensors in steps.items():
        save_file(tensors, folder / step / _WEIGHTS_FILE)
        shape = max((tensor.shape for tensor in tensors.values()), key=len)
        sizes = {"out_features": shape[0], "in_features": shape[1]} if len(shape) > 1 else {"dimension": shape[0]}
        _write_json(folder / step / CONFIG_FILE, json.loads(origin.files[f"{step}/{CONFIG_FILE}"]) | sizes)


def _write_json(path: Path, settings: Settings) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
