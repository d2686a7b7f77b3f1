"""What a trial does to the dense model. Importing this does not import torch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict

Dtype = Literal["float32", "float16", "bfloat16"]
Value = int | float


class Scheme(BaseModel):
    """A precision: how weights are stored, how activations are quantised, and in which layers."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    weights: Literal["float", "int8"] = "float"
    activations: Literal["float", "static", "dynamic"] = "float"
    """Static takes their ranges from calibration data. Dynamic measures them in every call."""
    float_layers: tuple[str, ...] = ()
    """Layers that are left out, because quantising them was slower or harmful."""

    def __str__(self) -> str:
        return f"{self.activations} {self.weights}" if self.rounds else "float"

    @property
    def rounds(self) -> bool:
        """Whether its file computes something other than the network does, and so has to be scored itself."""
        return self.weights != "float"

    @property
    def needs_calibration(self) -> bool:
        return self.activations == "static"

    @property
    def mixes_rows(self) -> bool:
        """Whether a row's answer depends on the rows beside it in the batch."""
        return self.activations == "dynamic"

    @property
    def bytes_per_weight(self) -> int:
        return {"float": 4, "int8": 1}[self.weights]


FLOAT = Scheme()
STATIC_INT8, DYNAMIC_INT8 = Scheme(weights="int8", activations="static"), Scheme(weights="int8", activations="dynamic")


class Choice(BaseModel):
    """One number that a modifier lets the search set, such as a group's width or the scale of the images."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    modifier: str
    name: str
    options: list[Value]
    """Ascending. The last leaves the model as it is."""
    harm: list[float]
    """The expected divergence from the dense model at each option."""
    is_width: bool = False
    """It counts the units or weights that a layer keeps, so users see it as a ratio."""
    is_shared: bool = False
    """Several layers produce it, as they do a residual stream."""
    is_global: bool = False
    """It changes the cost of every layer, so each of its options gets an allocation of its own."""
    within: list[str] = []
    """The keys of the choices that take it away when they are set to 0, as dropping a branch does its widths."""

    @property
    def key(self) -> str:
        return choice_key(self.modifier, self.name)


def choice_key(modifier: str, name: str) -> str:
    return f"{modifier} {name}"


class Plan(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    choices: dict[str, dict[str, Value]] = {}
    """By modifier, and then by name. What is not named stays as it is."""
    scheme: Scheme = FLOAT

    def of(self, modifier: str) -> dict[str, Value]:
        return self.choices.get(modifier, {})

    @property
    def image_scale(self) -> float:
        """For reports."""
        return self.of("rescale").get("images", 1)

    def with_choices(self, modifier: str, chosen: Mapping[str, Value]) -> "Plan":
        return Plan(choices=self.choices | {modifier: dict(chosen)}, scheme=self.scheme)

    def with_scheme(self, scheme: Scheme) -> "Plan":
        return Plan(choices=self.choices, scheme=scheme)


def plan_of(choices: Sequence[Choice], values: Iterable[float]) -> Plan:
    """It names only what changes and is still there, so that equal networks have equal plans."""
    chosen = {choice.key: value for choice, value in zip(choices, values, strict=True)}
    changed: dict[str, dict[str, Value]] = {}
    for choice in choices:
        if (value := chosen[choice.key]) != choice.options[-1] and all(chosen[key] for key in choice.within):
            changed.setdefault(choice.modifier, {})[choice.name] = int(value) if value == int(value) else float(value)
    return Plan(choices=changed)
