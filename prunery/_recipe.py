"""A pruned model's sizes and weights, put back into the user's own module."""

import inspect
import json
import os
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from prunery._export import agree, eval_copy, first_lines, plain, tensors_in, unwrapped
from prunery._load import load_program
from prunery._resizing import Changes, Rescale, Way, find_tensor, literal_places, resize
from prunery.errors import InputError

FORMAT_VERSIONS = (1, 2)
MAX_PLACES_NAMED = 5

Model = TypeVar("Model", bound=nn.Module)


def apply_recipe(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Resize the dense `model` in place to the result in `folder`, load its weights, and return it.

    The outputs are first checked against the result's `model.pt2`, on a copy: on an error `model` is unchanged.
    Make the optimiser, and wrap the model for parallel training, afterwards. The caution at `load` applies here too.
    """
    own = unwrapped(model)
    changes = _read_changes(Path(folder), own)
    reference = _Reference.run(Path(folder))
    failures = []
    for way in _ways(changes):
        candidate = eval_copy(own)
        resize(candidate, changes, way)
        if (failure := reference.compare(candidate)) is None:
            resize(own, changes, way)
            return model
        failures.append(failure)
    raise _cannot_apply(own, changes, failures[-1])


@dataclass(frozen=True)
class _Reference:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: list[str]
    outputs: list[Tensor]

    @classmethod
    def run(cls, folder: Path) -> "_Reference":
        program = load_program(folder)
        args, kwargs = program.example_inputs
        signature = program.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or []
        with torch.no_grad():
            return cls(args, kwargs, names, tensors_in(program.module()(*args, **kwargs)))

    def compare(self, model: nn.Module) -> str | None:
        """What went wrong, if anything. The model may return more than the export kept."""
        # Arguments go by name where they can, since an export of a wrapper may have had them in another order.
        by_name = set(self.names) <= inspect.signature(model.forward).parameters.keys()
        named = dict(zip(self.names, self.args, strict=False)) if by_name else {}
        try:
            with torch.no_grad():
                outputs = tensors_in(plain(model(*self.args[len(named) :], **named, **self.kwargs)))
        except Exception as error:
            return f"fails with {type(error).__name__}: {first_lines(error)}"
        if all(any(agree(wanted, got.to(wanted.dtype)) for got in outputs) for wanted in self.outputs):
            return None
        return "gives other outputs than model.pt2"


def _read_changes(folder: Path, model: nn.Module) -> Changes:
    try:
        recipe = json.loads((folder / "recipe.json").read_text("utf-8"))
        with safe_open(folder / "weights.safetensors", "pt") as file:
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            weights |= {alias: weights[name] for alias, name in (file.metadata() or {}).items() if name in weights}
    except (OSError, ValueError, SafetensorError) as error:
        detail = f"Cannot read recipe.json and weights.safetensors in {folder}: {error}."
        raise InputError("recipe_unreadable", detail, "Give the folder that a result went into.") from error
    if (version := recipe.get("format_version")) not in FORMAT_VERSIONS:
        raise InputError("recipe_unreadable", f"The recipe has format version {version}.", "Upgrade Prunery.")

    prefix = _wrapper_prefix(model, list(weights))
    dense_shapes = {name: tuple(entry["shape"]) for name, entry in recipe["tensors"].items()}
    found = {}
    for name, values in weights.items():
        own, wanted = find_tensor(model, name.removeprefix(prefix)), dense_shapes.get(name, tuple(values.shape))
        # The export also holds constants that `forward` makes for itself.
        if own is not None and own.shape != wanted:
            raise _another_model(f"{name} has the shape {list(own.shape)}, and the recipe starts from {list(wanted)}")
        if own is not None:
            found[name.removeprefix(prefix)] = values
    dropped = {name.removeprefix(prefix) for branch in recipe["dropped"] for name in branch["tensors"]}
    for name, _ in model.named_parameters():
        if name not in found and name not in dropped:
            raise _another_model(f"the result has no weights for {name}")
    rewrites = [
        {**rewrite, "module": f"{rewrite['module'] or ''}.".removeprefix(prefix).rstrip(".")}
        for rewrite in recipe["rewrites"]
    ]
    rescale = Rescale(**recipe["rescale"]) if "rescale" in recipe else None
    return Changes(found, dropped, [branch["name"] for branch in recipe["dropped"]], rewrites, rescale)


def _wrapper_prefix(model: nn.Module, names: list[str]) -> str:
    """What the names gained if the model was exported inside a wrapper."""
    own = dict(model.named_parameters()).keys()
    prefixes = {"".join(f"{step}." for step in name.split(".")[:depth]) for name in names for depth in range(3)}
    return max(sorted(prefixes), key=lambda prefix: len(own & {name.removeprefix(prefix) for name in names}))


def _ways(changes: Changes) -> list[Way]:
    """The least intrusive first."""
    attributes = (False, True) if changes.rewrites else (False,)
    blocks = (False, True) if changes.dropped else (False,)
    return [Way(*choice) for choice in product(attributes, blocks)]


def _another_model(cause: str) -> InputError:
    return InputError(
        "recipe_mismatch",
        f"The recipe is for another model: {cause}.",
        "Pass the dense model that was pruned, to which no recipe has been applied yet.",
    )


def _cannot_apply(model: nn.Module, changes: Changes, failure: str) -> InputError:
    places = literal_places(model, changes)
    lines = [f"After resizing, the model {failure}"]
    if places:
        lines += ["These sizes in its code no longer hold:", *(f"  {place}" for place in places[:MAX_PLACES_NAMED])]
    if changes.branches:
        lines.append(f"The result leaves out these branches: {', '.join(changes.branches)}")
    return InputError(
        "recipe_needs_code",
        "\n".join(lines),
        "Compute such sizes from the tensors, or search again with keep_code (--keep-code), or use prunery.load.",
    )
