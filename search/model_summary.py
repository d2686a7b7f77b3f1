"""What a model is made of, and what of it can be cut. Importing this does not import torch."""

from search.record import Record


class TensorSummary(Record):
    name: str
    dtype: str
    shape: list[int | str]
    """A dynamic size is `any`."""


class GroupSummary(Record):
    name: str
    width: int
    layers: list[str]
    macs: int
    """Of the layers whose size depends on this group."""
    params: int
    time_ms: float | None


class BranchSummary(Record):
    """A residual branch that can be dropped whole."""

    name: str
    layers: list[str]
    groups: list[str]
    """The groups that go with it."""
    macs: int


class LockSummary(Record):
    layer: str
    axis: str
    """`inputs` or `outputs`."""
    width: int
    reason: str


class LayerSummary(Record):
    name: str
    operator: str
    width: int
    macs: int
    params: int
    time_ms: float | None
    groups: dict[str, int]
    """How many of its outputs each group holds."""


class ModelSummary(Record):
    """Lists are in model order. MACs are per sample."""

    inputs: list[TensorSummary]
    outputs: list[TensorSummary]
    macs: int
    params: int
    least_macs: int
    """What is left when everything that can be cut is."""
    least_params: int
    groups: list[GroupSummary]
    branches: list[BranchSummary]
    locks: list[LockSummary]
    layers: list[LayerSummary]
    unknown_operators: list[str]
    warnings: list[str]
