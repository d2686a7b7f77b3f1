"""Work out the edits that make a module compute what a pruned graph does. Every trial runs on a copy."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from torch import Tensor, nn

from prunery._attributes import AttributeSearch, Resized, sizes_of
from prunery._export import eval_copy, first_lines, refresh_caches
from prunery._layer_sizes import refresh_sizes, rewrite_layer, sizes_in
from prunery._reference import Reference
from prunery._resizing import Edits, find, replace_tensors, resize
from prunery._stand_ins import DenseRun
from prunery.errors import InputError


@dataclass(frozen=True)
class Changes:
    """A recipe, under the names of the user's model."""

    weights: dict[str, Tensor]
    dropped: set[str]
    """The tensors of the dropped branches."""
    branches: list[str]
    rewrites: list[dict[str, Any]]
    rescale: dict[str, Any] | None
    called: str
    """The path of the module that was exported, if the model is a wrapper around it."""
    first_halves: dict[str, Tensor]
    """By factorised layer, the weights that the dense model has no place for."""


def find_edits(model: nn.Module, changes: Changes, reference: Reference) -> Edits:
    try:
        run = DenseRun(_copy(model, changes), changes.called, changes.dropped, reference)
    except Exception as error:
        detail = f"The model fails on the example inputs of model.pt2: {first_lines(error)}"
        raise InputError("recipe_mismatch", detail, "Pass the module that was exported.") from error
    shapes = {name: list(new.shape) for name, new in changes.weights.items() if find(model, name).shape != new.shape}
    factorised = {path: list(weight.shape) for path, weight in changes.first_halves.items()}
    resized, failures = _resized(model, changes), []

    def failure_of(edits: Edits) -> str | None:
        return reference.compare(find(_edited_copy(model, changes, edits), changes.called))

    for whole, every in product((True, False) if changes.dropped else (True,), (False, True)):
        edits, widths = run.stand_ins(model, whole)
        edits = replace(edits, shapes=shapes, rescale=changes.rescale, factorised=factorised)
        search = AttributeSearch(reference, resized, run.inputs, widths)
        edits.attributes |= _new_attributes(model, changes, edits, search, every)
        if (failure := failure_of(edits)) is None:
            return _without_needless(model, edits, failure_of) if every else edits
        failures.append((failure, edits))
    failure, edits = failures[0]
    raise _cannot_apply(find(_edited_copy(model, changes, edits), changes.called), changes, reference, failure)


def apply_edits(model: nn.Module, changes: Changes, edits: Edits, persistent: bool = False) -> None:
    resize(model, replace(edits, rescale=None), persistent)
    resize(find(model, changes.called), Edits(rescale=edits.rescale))
    # A batch norm's counter stays in the result even when the norm was dropped.
    replace_tensors(model, {name: new for name, new in changes.weights.items() if find(model, name) is not None})
    replace_tensors(model, {f"{path}.first.weight": weight for path, weight in changes.first_halves.items()})
    refresh_caches(model)


def _without_needless(model: nn.Module, edits: Edits, failure_of: Callable[[Edits], str | None]) -> Edits:
    """An attribute that the outputs do not need may have equalled a size by chance. torch's own were not guessed."""
    guessed = defaultdict(set)
    for path in edits.attributes:
        owner, _, name = path.rpartition(".")
        if not type(find(model, owner)).__module__.startswith("torch."):
            guessed[name].add(path)
    for paths in guessed.values():
        fewer = replace(edits, attributes={path: new for path, new in edits.attributes.items() if path not in paths})
        edits = edits if failure_of(fewer) else fewer
    return edits


def _copy(model: nn.Module, changes: Changes) -> nn.Module:
    """In the result's precision, in which alone the two can be compared closely."""
    copy = eval_copy(model)
    for name, values in changes.weights.items():
        tensor = find(copy, name)
        tensor.data = tensor.data.to(values.dtype)
    dtype = next((values.dtype for values in changes.weights.values() if values.is_floating_point()), None)
    for name, parameter in copy.named_parameters():
        parameter.data = parameter.data.to(dtype if name in changes.dropped else parameter.dtype)
    return copy


def _edited_copy(model: nn.Module, changes: Changes, edits: Edits) -> nn.Module:
    copy = _copy(model, changes)
    apply_edits(copy, changes, edits)
    return copy


def _new_attributes(
    model: nn.Module, changes: Changes, edits: Edits, search: AttributeSearch, every: bool
) -> dict[str, Any]:
    """With `every`, also those that this call does not need, and that another path, such as a cache's, may."""
    copy = _edited_copy(model, changes, edits)
    before = _sizes(copy)
    for rewrite in changes.rewrites:
        rewrite_layer(find(copy, rewrite["module"]), rewrite)
    copy.apply(refresh_sizes)
    if every:
        search.follow_tensors(copy)
    with suppress(Exception):  # The comparison that follows reports it.
        search.run(copy, find(copy, changes.called))
    # A weight that a hook computes, as under a pruning mask, has its new shape only after a call.
    copy.apply(refresh_sizes)
    return {path: value for path, value in _sizes(copy).items() if before.get(path) != value}


def _sizes(model: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in sizes_of(module).items()
    }


def _resized(model: nn.Module, changes: Changes) -> dict[str, Resized]:
    """By module: how the sizes in its calls changed, and those of its tensors."""
    found: dict[str, Resized] = defaultdict(list)
    for rewrite in changes.rewrites:
        found[rewrite["module"]] += zip(sizes_in(rewrite["before"]), sizes_in(rewrite["after"]), strict=False)
    for name, values in changes.weights.items():
        owner, shape = name.rpartition(".")[0], list(values.shape)
        if owner in changes.first_halves and values.ndim > 1:
            shape[1:3] = changes.first_halves[owner].shape[1:3]
        found[owner] += zip(find(model, name).shape, shape, strict=True)
    return found


def _cannot_apply(model: nn.Module, changes: Changes, reference: Reference, failure: str) -> InputError:
    # By text, since the code may have moved since the export.
    rewrites = {(rewrite["source"] or "").partition(": ")[2]: rewrite for rewrite in reversed(changes.rewrites)}
    lines = [f"After resizing, the model {failure}"]
    if line := reference.line_at_fault(model, rewrites.keys() - {""}):
        place = f"{line.filename}:{line.lineno}: {line.line}"
        if line.line and (rewrite := rewrites.get(line.line)):
            place += f" ({rewrite['argument']} of {rewrite['operator']}: {rewrite['before']} -> {rewrite['after']})"
        lines += ["This line does not hold at the new sizes:", f"  {place}"]
    if changes.branches:
        lines.append(f"The result leaves out these branches: {', '.join(changes.branches)}")
    return InputError(
        "recipe_needs_code",
        "\n".join(lines),
        "Compute sizes from the tensors, or search again with keep_code (--keep-code) or an alignment (--alignment) "
        "that the code accepts, or use prunery.load.",
    )
