"""Swap a module's tensors for smaller ones, and bring what its layers believe about their sizes up to date."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CHANNEL_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
# Heads are cut whole, so a head's size never changes, even when it happens to equal their number.
_HEAD_SIZES = ("head_dim", "head_size", "dim_head", "d_head", "d_kv", "dim_per_head")


@dataclass(frozen=True)
class Rescale:
    """A forward pre-hook that shrinks the images, whether they are passed by name or by position."""

    scale: float
    input: str
    position: int

    def __call__(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if self.input in kwargs:
            return args, {**kwargs, self.input: self._shrink(kwargs[self.input])}
        return (*args[: self.position], self._shrink(args[self.position]), *args[self.position + 1 :]), kwargs

    def _shrink(self, images: Tensor) -> Tensor:
        return nn.functional.interpolate(images, scale_factor=self.scale, mode="bilinear")


@dataclass(frozen=True)
class Changes:
    """A recipe, under the names of the user's model."""

    weights: dict[str, Tensor]
    dropped: set[str]
    """The tensors of the dropped branches."""
    branches: list[str]
    rewrites: list[dict[str, Any]]
    rescale: Rescale | None


class Way(NamedTuple):
    """What a recipe does not say about the user's code. The caller tries each way and checks the outputs."""

    set_attributes: bool
    """Whether integer attributes that equal a rewritten size, such as `num_heads`, take its new value."""
    drop_blocks: bool
    """Whether a dropped branch is replaced by whole blocks, not layer by layer."""


class Dropped(nn.Module):
    """Stands in for a layer of a residual branch that was removed."""

    def forward(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return torch.zeros_like(tensor)


def resize(model: nn.Module, changes: Changes, way: Way) -> None:
    _drop_branches(model, "", changes.dropped, way.drop_blocks)
    _replace_tensors(model, changes.weights)
    if way.set_attributes:
        for module, attribute, value in [found for rewrite in changes.rewrites for found in _holders(model, rewrite)]:
            setattr(module, attribute, value)
    for rewrite in changes.rewrites:
        _rewrite_layer(_find(model, rewrite["module"]), rewrite)
    for module in model.modules():
        _refresh_sizes(module)
    if changes.rescale:
        model.register_forward_pre_hook(changes.rescale, with_kwargs=True)


def find_tensor(model: nn.Module, name: str) -> Tensor | None:
    found = _find(model, name)
    return found if isinstance(found, Tensor) else None


def literal_places(model: nn.Module, changes: Changes) -> list[str]:
    """The lines whose sizes changed, beginning with those that no attribute accounts for."""
    places: dict[str, str] = {}
    for rewrite in sorted(changes.rewrites, key=lambda rewrite: any(_holders(model, rewrite))):
        if not isinstance(_find(model, rewrite["module"]), (*_CONVOLUTIONS, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)):
            place = rewrite["source"] or rewrite["module"] or "forward"
            change = f"{rewrite['argument']} of {rewrite['operator']}: {rewrite['before']} -> {rewrite['after']}"
            places.setdefault(place, f"{place} ({change})")
    return list(places.values())


def _find(model: nn.Module, path: str) -> Any:
    found: Any = model
    for step in filter(None, path.split(".")):
        found = getattr(found, step, None)
    return found


def _drop_branches(module: nn.Module, prefix: str, dropped: set[str], blocks: bool) -> None:
    for name, parameter in list(module.named_parameters(recurse=False)):
        # A branch's own scale, such as ConvNeXt's, now multiplies zeros.
        if prefix + name in dropped:
            setattr(module, name, nn.Parameter(parameter.new_zeros([1] * parameter.ndim), requires_grad=False))
    for name, child in list(module.named_children()):
        parameters = {f"{prefix}{name}.{inner}" for inner, _ in child.named_parameters()}
        is_layer = not any(True for inner in child.children() for _ in inner.parameters())
        if parameters and parameters <= dropped and (is_layer or blocks):
            setattr(module, name, Dropped())
        elif parameters & dropped:
            _drop_branches(child, f"{prefix}{name}.", dropped, blocks)


def _replace_tensors(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Each keeps its device, type, memory format and ties."""
    originals = {name: find_tensor(model, name) for name in weights}
    replacements: dict[int, Tensor] = {}
    for name, old in originals.items():
        if old is None:
            continue
        if id(old) not in replacements:
            new = weights[name].to(old.device, old.dtype, copy=True, memory_format=_memory_format(old))
            replacements[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        owner, _, leaf = name.rpartition(".")
        setattr(_find(model, owner), leaf, replacements[id(old)])


def _memory_format(tensor: Tensor) -> torch.memory_format:
    if tensor.ndim in (4, 5) and not tensor.is_contiguous() and tensor.stride(1) == 1:
        return torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    return torch.contiguous_format


def _holders(model: nn.Module, rewrite: dict[str, Any]) -> Iterator[tuple[nn.Module, str, int]]:
    """The attributes of the calling module that hold a rewritten size, each with its new value."""
    module = _find(model, rewrite["module"])
    if not isinstance(module, nn.Module) or isinstance(module, (*_CONVOLUTIONS, nn.GroupNorm)):
        return
    for old, new in zip(_sizes(rewrite["before"]), _sizes(rewrite["after"]), strict=False):
        for attribute, value in vars(module).items():
            if type(value) is int and value == old != new and new > 0 and not attribute.endswith(_HEAD_SIZES):
                yield module, attribute, new


def _sizes(text: str) -> list[int]:
    """The sizes in text such as `[batch, 12, 64]`, with -1 for one that is computed."""
    return [int(size) if size.isdecimal() else -1 for size in re.findall(r"[-\w]+", text)]


def _rewrite_layer(module: Any, rewrite: dict[str, Any]) -> None:
    """The arguments of torch's own layers that their tensors do not show."""
    argument, after = rewrite["argument"], _sizes(rewrite["after"])
    if argument == "groups" and isinstance(module, _CONVOLUTIONS):
        module.groups = after[0]
    elif argument == "num_groups" and isinstance(module, nn.GroupNorm):
        module.num_groups = after[0]
    elif argument == "normalized_shape" and isinstance(module, nn.LayerNorm | nn.RMSNorm):
        module.normalized_shape = tuple(after)
    elif argument == "sizes" and isinstance(module, nn.Unflatten):
        module.unflattened_size = tuple(after)


def _refresh_sizes(module: Any) -> None:
    if isinstance(module, _CONVOLUTIONS):
        sizes = module.weight.shape[1] * module.groups, module.weight.shape[0]
        module.in_channels, module.out_channels = sizes[::-1] if module.transposed else sizes
    elif isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
        module.num_embeddings, module.embedding_dim = module.weight.shape
    elif isinstance(module, _CHANNEL_NORMS):
        sized = module.weight if module.running_mean is None else module.running_mean
        module.num_features = module.num_features if sized is None else len(sized)
    elif isinstance(module, nn.GroupNorm) and module.weight is not None:
        module.num_channels = len(module.weight)
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(module.weight)
    elif isinstance(module, nn.RNNBase):
        module.input_size = module.get_parameter("weight_ih_l0").shape[1]
        if module.proj_size:
            module.proj_size, module.hidden_size = module.get_parameter("weight_hr_l0").shape
        else:
            module.hidden_size = module.get_parameter("weight_hh_l0").shape[1]
    elif isinstance(module, nn.RNNCellBase):
        module.input_size, module.hidden_size = module.weight_ih.shape[1], module.weight_hh.shape[1]
