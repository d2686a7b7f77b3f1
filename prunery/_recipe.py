"""A pruned model's sizes and weights, put back into the user's own module."""

import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from prunery._archive import read_model
from prunery._editing import Changes, apply_edits, find_edits
from prunery._export import unwrapped
from prunery._reference import Reference
from prunery._resizing import find
from prunery.errors import InputError

FORMAT_VERSIONS = (1, 2, 3)
_STALE_CONFIG = (
    "The model's config still states the dense sizes, so what save_pretrained writes will not load. Save its "
    "state_dict and apply the recipe before loading that, or start from the result's pretrained/ folder if it has one."
)

Model = TypeVar("Model", bound=nn.Module)


def apply_recipe(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Resize the dense `model` in place to the result in `folder`, load its weights, and return it.

    The outputs are first checked against the result's `model.pt2`, on a copy: on an error `model` is unchanged.
    Make the optimiser, and wrap the model for parallel training, afterwards. No code in the folder is run.
    """
    own = unwrapped(model)
    changes = read_changes(Path(folder), own)
    edits = find_edits(own, changes, _reference(Path(folder)))
    if (edits.shapes or edits.dropped) and any(hasattr(module, "save_pretrained") for module in own.modules()):
        warnings.warn(_STALE_CONFIG, stacklevel=2)
    apply_edits(own, changes, edits)
    return model


def read_changes(folder: Path, model: nn.Module) -> Changes:
    try:
        recipe = json.loads((folder / "recipe.json").read_text("utf-8"))
        with safe_open(folder / "weights.safetensors", "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            if "stored_as" in recipe:  # model.pt2 computes in float32.
                weights = {name: own.float() if own.is_floating_point() else own for name, own in weights.items()}
            weights |= {alias: weights[name] for alias, name in (file.metadata() or {}).items() if name in weights}
    except (OSError, ValueError, SafetensorError) as error:
        detail = f"Cannot read recipe.json and weights.safetensors in {folder}: {error}."
        raise InputError("recipe_unreadable", detail, "Give the folder that a result went into.") from error
    if (version := recipe.get("format_version")) not in FORMAT_VERSIONS:
        raise InputError("recipe_unreadable", f"The recipe has format version {version}.", "Upgrade Prunery.")

    # The model's own code applies these weights, so it gets each pair as one matrix.
    for name in recipe.get("low_rank", ()):
        weights[name] = weights[name] @ weights.pop(f"{name}_first")
    dense_shapes = {name: tuple(values.shape) for name, values in weights.items()}
    dense_shapes |= {name: tuple(entry["shape"]) for name, entry in recipe["tensors"].items()}
    called, rename = _match_names(model, dense_shapes)
    # The model may have been built for the trimmed vocabulary already.
    for name in recipe.get("vocabulary", ()):
        if isinstance(own := find(model, rename(name)), Tensor) and len(own) == len(weights[name]):
            dense_shapes[name] = (len(own), *dense_shapes[name][1:])
    found = {}
    for name, values in weights.items():
        # The export also holds constants that `forward` makes for itself.
        if not isinstance(own := find(model, rename(name)), Tensor):
            continue
        if own.shape != dense_shapes[name]:
            wanted = list(dense_shapes[name])
            raise _another_model(f"{name} has the shape {list(own.shape)}, and the recipe starts from {wanted}")
        found[rename(name)] = values
    dropped = {rename(name) for branch in recipe["dropped"] for name in branch["tensors"]}
    for name, _ in model.named_parameters():
        if name not in found and name not in dropped:
            raise _another_model(f"the result has no weights for {name}")
    rewrites = [
        {**rewrite, "module": rename(f"{rewrite['module'] or ''}.").strip(".")} for rewrite in recipe["rewrites"]
    ]
    branches = [branch["name"] for branch in recipe["dropped"]]
    halves = {rename(f"{path}.").strip("."): weights[f"{path}.first.weight"] for path in recipe.get("factorised", {})}
    return Changes(found, dropped, branches, rewrites, recipe.get("rescale"), called, halves)


def _reference(folder: Path) -> Reference:
    model = read_model(folder)
    return Reference(model.module(), *model.example(), model.names)


def _match_names(model: nn.Module, shapes: dict[str, tuple[int, ...]]) -> tuple[str, Callable[[str], str]]:
    """The path of the module that was exported, and the model's name for each of the recipe's.

    Either may be inside a wrapper that the other lacks, as a transformer is inside a SentenceTransformer.
    """
    own = {(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()}

    def matches(prefixes: tuple[str, str]) -> int:
        ours, theirs = prefixes
        return len(own & {(ours + name.removeprefix(theirs), shape) for name, shape in shapes.items()})

    pairs = [("", prefix) for prefix in _prefixes(list(shapes))]
    ours, theirs = max([*pairs, *((prefix, "") for prefix in _prefixes([name for name, _ in own]))], key=matches)

    def rename(name: str) -> str:
        # The later steps of such a wrapper are exported under one attribute of the module.
        later = name.partition(".")[2]
        is_later = ours and find(model, ours + name) is None and isinstance(find(model, later), Tensor)
        return later if is_later else ours + name.removeprefix(theirs)

    return ours.rstrip("."), rename


def _prefixes(names: list[str]) -> list[str]:
    return sorted(
        {"".join(f"{step}." for step in name.split(".")[:-1][:depth]) for name in names for depth in range(3)}
    )


def _another_model(cause: str) -> InputError:
    return InputError(
        "recipe_mismatch",
        f"The recipe is for another model: {cause}.",
        "Pass the dense model that was pruned, to which no recipe has been applied yet.",
    )
