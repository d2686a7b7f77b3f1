"""Give a module the shapes of a pruned model. This needs only torch: a result's pretrained/ folder carries a copy."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn


@dataclass
class Edits:
    """All that differs from the dense module, but for the values of its weights. It can be stored as JSON."""

    dropped: list[str] = field(default_factory=list)
    """The modules, and the lone parameters, of the residual branches that were removed."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    """New values by path, such as `blocks.0.attention.num_heads`."""
    rescale: dict[str, Any] | None = None
    factorised: dict[str, list[int]] = field(default_factory=dict)
    """By layer, the shape of the weights of its new first half."""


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


class Dropped(nn.Module):
    """Stands in for a part of a residual branch that was removed, and gives zeros.

    Other code may look at the part, as in `self.proj.weight.dtype`. So this keeps its settings and its children's
    names, and a single zero for each parameter.
    """

    weight: Tensor
    dropped_path = "This module"
    tuple_length = 0
    """Of the part's result, or 0 if that was a tensor."""
    zeros_axis, zeros_width, zeros_stride = -1, 0, 1
    """Where the zeros are not shaped like the input: the axis of features, its size, and a convolution's stride."""

    def __init__(self, part: nn.Module | None = None, persistent: bool = False, path: str = "") -> None:
        super().__init__()
        if part is None:
            return
        self.dropped_path = path
        for name, value in vars(part).items():
            if not name.startswith("_") and isinstance(value, int | float | str | tuple | None):
                setattr(self, name, value)
        for name, parameter in part._parameters.items():
            self.register_buffer(name, None if parameter is None else _zero(parameter), persistent)
        for name, child in part.named_children():
            self.add_module(name, Dropped(child, persistent, f"{path}.{name}"))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(self._lacks(repr(name))) from None

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(self._lacks("layers to index"))

    def _lacks(self, what: str) -> str:
        return (
            f"{self.dropped_path} is part of a branch that pruning dropped, so it has no {what}. Code that reads it, "
            "such as a fuse(), must skip it or run before pruning. To keep every branch, prune with --keep-code."
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        tensor = next(value for value in given if isinstance(value, Tensor))
        shape = [*tensor.shape[:2], *((size - 1) // self.zeros_stride + 1 for size in tensor.shape[2:])]
        if self.zeros_axis == len(shape):  # An embedding adds the axis of features to its indices.
            return self.weight.new_zeros(*shape, self.zeros_width or 1)
        shape[self.zeros_axis] = self.zeros_width or shape[self.zeros_axis]
        for cache in given if self.tuple_length and hasattr(self, "layer_idx") else ():
            if hasattr(cache, "cross_attention_cache"):
                # Cross-attention is given the encoder's states beside its own.
                is_cross = sum(isinstance(value, Tensor) and value.ndim == tensor.ndim for value in given) > 1
                cache = cache.cross_attention_cache if is_cross else cache.self_attention_cache
            # transformers counts the tokens so far by the length of a layer's keys, so these must go on growing.
            if hasattr(cache, "get_seq_length"):
                keys = tensor.new_zeros(shape[0], 1, shape[1], 1)
                cache.update(keys, keys, self.layer_idx)
        zeros = tensor.new_zeros(shape)
        return (zeros, *[None] * (self.tuple_length - 1)) if self.tuple_length else zeros


def resize(model: nn.Module, edits: Edits, persistent: bool = False) -> None:
    """Resized tensors are left without values. `persistent` puts them and the stand-ins' in the state dict."""
    for path in edits.dropped:
        part = find(model, path)
        is_module = isinstance(part, nn.Module)
        assign(model, path, Dropped(part, persistent, path) if is_module else nn.Parameter(_zero(part), False))
    replace_tensors(model, {name: find(model, name).new_empty(shape) for name, shape in edits.shapes.items()})
    for owner, _, name in (path.rpartition(".") for path in edits.shapes if persistent):
        find(model, owner)._non_persistent_buffers_set.discard(name)
    for path, value in edits.attributes.items():
        assign(model, path, tuple(value) if isinstance(find(model, path), tuple) else value)
    for path, shape in edits.factorised.items():
        factorise(find(model, path), shape)
    if edits.rescale:
        model.register_forward_pre_hook(Rescale(**edits.rescale), with_kwargs=True)


def factorise(layer: Any, shape: list[int]) -> None:
    """The layer becomes the second of a pair, and runs its new child `first` before itself.

    It keeps its class, its name and its `weight` and `bias`, so code that reads those, or folds a norm in, still works.
    """
    settings = {"bias": False, "device": layer.weight.device, "dtype": layer.weight.dtype}
    if isinstance(layer, nn.Conv2d):
        has_columns, layer.kernel_size = layer.kernel_size[1] > 1, (1, layer.kernel_size[1])
        for name, neutral in (("stride", 1), ("padding", 0), ("dilation", 1)):
            settings[name] = value = getattr(layer, name)
            if not isinstance(value, str):
                settings[name] = (value[0], neutral if has_columns else value[1])
                setattr(layer, name, (neutral, value[1] if has_columns else neutral))
        # What a padding mode other than zeros goes by: left, right, top and bottom.
        layer._reversed_padding_repeated_twice = [
            *(n * has_columns for n in layer._reversed_padding_repeated_twice[:2]),
            0,
            0,
        ]
        layer.first = nn.Conv2d(shape[1], shape[0], (shape[2], 1), padding_mode=layer.padding_mode, **settings)
    else:
        layer.first = nn.Linear(shape[1], shape[0], **settings)
    layer.register_forward_pre_hook(run_first_half)


def run_first_half(layer: Any, args: tuple) -> tuple:
    return (layer.first(*args),)


def replace_tensors(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Each keeps its device, type, memory format and ties."""
    originals = {name: find(model, name) for name in tensors}
    replacements: dict[int, Tensor] = {}
    for name, old in originals.items():
        if id(old) not in replacements:
            new = tensors[name].to(old.device, old.dtype, copy=True, memory_format=_memory_format(old))
            replacements[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        assign(model, name, replacements[id(old)])


def find(model: nn.Module, path: str) -> Any:
    found: Any = model
    for step in filter(None, path.split(".")):
        found = getattr(found, step, None)
    return found


def assign(model: nn.Module, path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    if not isinstance(settings := find(model, owner), nn.Module):
        # Layers share one config, and each may now have its own sizes.
        assign(model, owner, copy(settings))
    setattr(find(model, owner), name, value)


def _zero(like: Tensor) -> Tensor:
    return like.detach().new_zeros([1] * like.ndim)


def _memory_format(tensor: Tensor) -> torch.memory_format:
    if tensor.ndim in (4, 5) and not tensor.is_contiguous() and tensor.stride(1) == 1:
        return torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    return torch.contiguous_format
