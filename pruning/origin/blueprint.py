"""A transformers class and its config, from which a model is built without memory for its weights."""

import json
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from prunery._export import first_lines
from prunery._resizing import assign, find
from prunery.errors import InputError
from pruning.origin.installed import require
from pruning.origin.record import Origin

CONFIG_FILE = "config.json"
Settings = dict[str, Any]
Field = tuple[str | int, ...]
"""The way to a value in the settings, such as `("text_config", "hidden_size")` or `("depths", 2)`."""


@dataclass(frozen=True)
class Blueprint:
    kind: Any
    settings: Settings
    """The config in full, with its defaults and the values that it derives."""

    @classmethod
    def of(cls, origin: Origin) -> Self:
        require("transformers", "Giving the model back to its library")
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        kind = getattr(transformers, origin.class_name, None)
        try:
            if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
                raise ValueError("it is not one of transformers' own models")
            blueprint = cls(kind, {})
            blueprint = cls(kind, blueprint.completed(json.loads(origin.files[CONFIG_FILE])))
            blueprint.build()
        except Exception as error:  # Configs and models raise nearly every kind on settings that are off.
            detail = f"{origin.class_name} cannot be built from the model's config: {first_lines(error)}"
            raise InputError("bad_origin", detail, "Submit the model's own folder or hub name again.") from error
        return blueprint

    def completed(self, settings: Settings) -> Settings:
        return self.kind.config_class.from_dict(deepcopy(settings)).to_dict()

    def build(self, changes: Mapping[str, Any] | None = None) -> Any:
        """On the meta device."""
        settings = deepcopy({**self.settings, **(changes or {}), "dtype": "float32"})
        with torch.device("meta"):
            kernels = {"attn_implementation": attention_for(self.kind), "experts_implementation": "eager"}
            return self.kind(self.kind.config_class.from_dict(settings, **kernels)).eval()

    def try_build(self, changes: Mapping[str, Any]) -> Any | None:
        try:
            return self.build(changes)
        except Exception:  # Whatever it raises, the architecture does not allow these values.
            return None

    def changes(self, values: Mapping[Field, Any]) -> Settings:
        """The top-level settings that hold these fields, with the fields set."""
        changed = {str(field[0]): deepcopy(self.settings[str(field[0])]) for field in values}
        for (*path, name), value in values.items():
            owner: Any = changed
            for step in path:
                owner = owner[step]
            owner[name] = value
        return changed

    def fields(self) -> dict[Field, Any]:
        """Every value, and every list besides its items. Ids of tokens are no sizes, and are left out."""
        return {field: value for field, value in _walk(self.settings, ()) if not _is_token(field)}


def attention_for(kind: Any) -> str | None:
    """With None, each part of the model has torch's own kernel if it supports that, and else plain attention."""
    return None if kind._supports_sdpa else "eager"


def fill(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Give a model on the meta device these very tensors, where it has a place for them."""
    for name, tensor in tensors.items():
        if isinstance(own := find(model, name), Tensor):
            if own.shape != tensor.shape:
                raise ValueError(f"{name} is {list(tensor.shape)}, where the config makes it {list(own.shape)}")
            assign(model, name, tensor)
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise ValueError(f"there are no weights for {missing[0]}")
    # The graph lacks the buffers that it never reads. One that is not saved either is made anew by whoever loads it.
    saved = model.state_dict()
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in saved:
            assign(model, name, torch.zeros_like(buffer, device="cpu"))


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict(keep_vars=True).items()}


def _walk(value: Any, field: Field) -> Iterator[tuple[Field, Any]]:
    if not isinstance(value, dict):
        yield field, value
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from _walk(inner, (*field, key))


def _is_token(field: Field) -> bool:
    return any(str(step).endswith(("_id", "_ids", "2id")) for step in field)
