"""From an `nn.Module` to a `.pt2` file that is known to match it."""

import copy
import dataclasses
import inspect
import json
import os
import uuid
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from prunery._batch_axes import BATCH_AXES_FILE, Axes, find_batch_axes, second_batches, with_rows
from prunery._other_sizes import Place, at_other_sizes, distinct_axes, resized
from prunery._state import held_values, keeps_state
from prunery._torch_internals import any_recurrent_length, drop_guards, drop_loop_symbols, line_that_fixed, pytree
from prunery.errors import InputError

# A model that caches by input shape is pinned to the batch it last saw, so it warms up at another than it is traced at.
WARM_UP_BATCH = 3
TRACED_BATCH = 2
CHECKED_BATCHES = (1, 2, 5)

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def export(
    model: nn.Module,
    args: Tensor | Sequence[Any],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic: Mapping[str, Sequence[int]] | None = None,
    extras: Mapping[str, str] | None = None,
) -> Path:
    """Write `model` to `path` as a `.pt2` file, and check it against the model at several batch sizes.

    `args` and `kwargs` are an example call; one row is enough. Each input's batch axis is found, and is dynamic where
    the model allows it. `dynamic` names further axes that vary, by argument: `{"input_ids": [1]}`. Each is checked
    at a second size. `extras` are text files to carry inside the archive. The model itself is left as it is.
    """
    model = eval_copy(model)
    example = pytree.tree_map_only(
        Tensor,
        lambda tensor: tensor.detach().cpu(),
        ((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {})),
    )
    varying = _check_axes(model, example, dynamic or {})
    _check_stateless(model, example)
    axes = find_batch_axes(tensors_in(example), partial(_outputs, model, example), agree)
    try:
        program = _export_any_batch(model, example, varying, axes)
        extras = {**(extras or {}), BATCH_AXES_FILE: json.dumps(axes)}
    except InputError as reason:
        program = _export_fixed_batch(model, example, varying)
        if 0 not in varying.get(next(iter(_by_name(model, example)), ""), ()):
            warnings.warn(f"The export is fixed to the example's batch size. {reason.detail}", stacklevel=2)
    _compare_at_other_sizes(model, program, example, varying)
    if numbers := [f"{name}={value!r}" for name, value in _by_name(model, example).items() if _has_number(value)]:
        warnings.warn(
            f"The export is fixed to {', '.join(numbers)}, since a Python number becomes a constant. "
            "Pass a tensor for a value that varies.",
            stacklevel=2,
        )
    save_program(program, Path(path), extras or {})
    return Path(path)


def save_program(program: ExportedProgram, path: Path, extras: Mapping[str, str]) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with unfinished.open("wb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.export.save(program, file, extra_files=dict(extras))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DataParallel, DistributedDataParallel or torch.compile."""
    parallel = nn.DataParallel | nn.parallel.DistributedDataParallel
    while isinstance(model, parallel) or "_orig_mod" in dict(model.named_children()):
        model = next(model.children())
    return model


def eval_copy(model: nn.Module) -> nn.Module:
    if isinstance(model, torch.jit.ScriptModule) or not isinstance(model, nn.Module):
        raise InputError(
            "not_a_module",
            f"The model is a {type(model).__name__}, not an ordinary torch.nn.Module.",
            "Build the model in Python, load its weights into it, and pass that.",
        )
    model = unwrapped(model)
    # Old-style weight norm and pruning masks leave computed tensors as attributes, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    model = copy.deepcopy(model, computed).cpu()
    model.eval()
    for module in model.modules():
        if getattr(getattr(module, "config", None), "use_cache", False):
            module.config.use_cache = False  # type: ignore[union-attr]
    return model


def refresh_caches(model: nn.Module) -> None:
    """A layer that keeps what it computed from its weights, as LeViT's attention does, renews that with its mode."""
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        if module._parameters and type(module).train is not nn.Module.train:
            module.train(True)
            module.train(modes[module])
    for module, is_training in modes.items():
        module.training = is_training


def _check_axes(model: nn.Module, example: Inputs, dynamic: Mapping[str, Sequence[int]]) -> Mapping[str, Sequence[int]]:
    named = _by_name(model, example)
    if not tensors_in(example):
        raise InputError("bad_example", "The example call holds no tensor.", "Pass the model's inputs as tensors.")
    for name, axes in dynamic.items():
        if name not in named or any(not 0 <= axis < t.ndim for t in tensors_in(named[name]) for axis in axes):
            raise InputError(
                "bad_example",
                f"dynamic names the axes {list(axes)} of {name!r}, which the example does not have.",
                f"Use axes of these arguments: {', '.join(named)}.",
            )
    return dynamic


def _check_stateless(model: nn.Module, example: Inputs) -> None:
    """Calls the example before and after other values. A cache or a counter changes too, but not the outputs."""
    tensors = tensors_in(example)
    first, before = tensors_in(_run(model, example)), held_values(model)
    others = [0.9 * x + 0.1 if x.is_floating_point() else x.flatten().flip(0).view_as(x) for x in tensors]
    _outputs(model, example, others)
    changed = [name for name, values in held_values(model).items() if values != before.get(name)]
    if changed and not all(map(agree, first, tensors_in(_run(model, example)))):
        raise keeps_state(changed)


def _export_any_batch(
    model: nn.Module, example: Inputs, varying: Mapping[str, Sequence[int]], axes: Axes
) -> ExportedProgram:
    tensors = tensors_in(example)
    second = second_batches(tensors, axes, partial(_outputs, model, example))

    def call(batch: int, second_batch: int | None = None) -> Inputs:
        inputs = with_rows(tensors, axes, range(batch))
        for at in second:
            inputs[at] = resized(inputs[at], 0, second_batch or max(len(inputs[at]), TRACED_BATCH))
        return _with_tensors(example, inputs)

    _run(model, call(WARM_UP_BATCH))
    batches = [(at, axis) for at, axis in enumerate(axes) if axis is not None] + [(at, 0) for at in second]
    program = _trace(model, call(TRACED_BATCH), varying, batches)
    # Guards such as "the batch is not 1" come from tracing, not from the model: the comparison below decides.
    drop_guards(program, lambda guard: guard.endswith("!= 1") or (guard.endswith("!= 0") and "size()[0]" in guard))
    _compare(model, program, list(map(call, CHECKED_BATCHES, reversed(CHECKED_BATCHES))))
    return program


def _export_fixed_batch(model: nn.Module, example: Inputs, varying: Mapping[str, Sequence[int]]) -> ExportedProgram:
    example = pytree.tree_map_only(Tensor, torch.clone, example)
    _run(model, example)
    program = _trace(model, example, varying, batches=[])
    _compare(model, program, [example])
    return program


def _trace(
    model: nn.Module, inputs: Inputs, varying: Mapping[str, Sequence[int]], batches: Collection[Place]
) -> ExportedProgram:
    axes = {
        id(tensor): {axis for owner, axis in batches if owner == at} for at, tensor in enumerate(tensors_in(inputs))
    }
    for name, value in _by_name(model, inputs).items():
        for tensor in tensors_in(value):
            axes[id(tensor)].update(varying.get(name, ()))
    shapes = torch.export.ShapesCollection()
    for tensor in tensors_in(inputs):
        shapes[tensor] = dict.fromkeys(axes[id(tensor)], Dim.DYNAMIC)
    # A cache that an earlier call filled would become a constant, in place of the weights that it came from.
    refresh_caches(model)
    traced: list[Tensor] = []
    hooks = [
        model.register_forward_pre_hook(lambda _module, *call: traced.extend(tensors_in(call)), with_kwargs=True),
        model.register_forward_hook(lambda _module, _args, result: plain(result)),
    ]
    try:
        with warnings.catch_warnings(), any_recurrent_length():
            warnings.simplefilter("ignore")
            program = torch.export.export(model, *inputs, dynamic_shapes=shapes)
    except Exception as error:
        if line := next(filter(None, map(line_that_fixed, traced)), None):
            raise InputError(
                "export_failed",
                f"A size that should vary becomes a constant at {line.filename}:{line.lineno}: {line.line}",
                "Compute sizes from the tensors with // and without int(), or take the axis out of dynamic.",
            ) from error
        raise InputError(
            "export_failed",
            f"torch.export cannot trace the model: {first_lines(error)}",
            "Leave steps that branch on tensor values, such as NMS or generation, outside the model.",
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    drop_loop_symbols(program)
    return program


def _compare(model: nn.Module, program: ExportedProgram, calls: list[Inputs]) -> None:
    exported = program.module()
    for inputs in calls:
        expected, got = tensors_in(_run(model, inputs)), tensors_in(_run(exported, inputs))
        if len(expected) != len(got) or not all(map(agree, expected, got)):
            raise InputError(
                "export_differs",
                f"The exported graph and the model give different outputs for inputs of shape "
                f"{[tuple(tensor.shape) for tensor in tensors_in(inputs)]}.",
                "Make sure that the model in eval mode draws no random numbers and keeps no state between calls.",
            )


def _compare_at_other_sizes(
    model: nn.Module, program: ExportedProgram, example: Inputs, varying: Mapping[str, Sequence[int]]
) -> None:
    tensors, named = tensors_in(example), _by_name(model, example)
    owners = {id(tensor): name for name in varying for tensor in tensors_in(named[name])}
    dynamic = [(at, axis) for at, tensor in enumerate(tensors) for axis in varying.get(owners.get(id(tensor), ""), ())]
    for at, axis in distinct_axes(tensors, dynamic):
        where = f"axis {axis} of {owners[id(tensors[at])]}"
        trials = at_other_sizes(tensors, dynamic, (at, axis))
        calls = (_with_tensors(example, others) for others in trials if _outputs(model, example, others) is not None)
        if (call := next(calls, None)) is None:
            warnings.warn(f"The model ran at no other size of {where}, so that axis is unchecked.", stacklevel=3)
            continue
        try:
            _compare(model, program, [call])
        except InputError as error:
            raise InputError(
                "export_differs",
                f"The model runs with {tensors_in(call)[at].shape[axis]} on {where}, but its export does not match it "
                f"there, so tracing fixed that size. {error.detail}",
                "Compute sizes from the tensors with // and without branches, or take the axis out of dynamic.",
            ) from error


def _outputs(model: nn.Module, example: Inputs, tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """With these tensors in place of the example's. None if the model fails."""
    try:
        return tensors_in(_run(model, _with_tensors(example, tensors)))
    except InputError:
        return None


def _has_number(argument: Any) -> bool:
    return any(type(leaf) in (int, float) for leaf in pytree.tree_leaves(argument))


def _with_tensors(example: Inputs, tensors: Sequence[Tensor]) -> Inputs:
    remaining = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(remaining), example)


def agree(expected: Tensor, got: Tensor) -> bool:
    """Equal but for rounding, at the scale of the whole tensor."""
    if expected.shape != got.shape or expected.dtype != got.dtype:
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(expected, got)
    tolerance = max(1e-3, 4 * torch.finfo(expected.dtype).eps)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(expected, got, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _run(model: nn.Module, inputs: Inputs) -> Any:
    args, kwargs = pytree.tree_map_only(Tensor, torch.clone, inputs)
    try:
        with torch.no_grad():
            return plain(model(*args, **kwargs))
    except Exception as error:
        shapes = [tuple(tensor.shape) for tensor in tensors_in(inputs)]
        raise InputError(
            "bad_example",
            f"The model fails on inputs of shape {shapes}: {first_lines(error)}",
            "Pass an example that the model accepts.",
        ) from error


def plain(result: Any) -> Any:
    """Output classes as dicts and named tuples as tuples, so that the file loads without their library."""
    if isinstance(result, Mapping):
        return {key: plain(value) for key, value in result.items()}
    if dataclasses.is_dataclass(result):
        return {field.name: plain(getattr(result, field.name)) for field in dataclasses.fields(result)}
    if isinstance(result, tuple | list):
        return (list if isinstance(result, list) else tuple)(map(plain, result))
    return result


def tensors_in(nesting: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nesting) if isinstance(leaf, Tensor)]


def _by_name(model: nn.Module, inputs: Inputs) -> dict[str, Any]:
    args, kwargs = inputs
    return {**dict(zip(inspect.signature(model.forward).parameters, args, strict=False)), **kwargs}


def first_lines(error: Exception) -> str:
    return " ".join(str(error).strip().splitlines()[:2])[:500] or type(error).__name__
