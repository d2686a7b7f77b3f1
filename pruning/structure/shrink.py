"""Remove units and branches: slice the tensors and rewrite the size arguments."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from pruning.graph.edit import Edit, Rewrite
from pruning.graph.ledger import Axes, Axis, Ids
from pruning.graph.network import Network, like
from pruning.structure.analysis import Analysis, Kept
from pruning.structure.branches import drop_branches


@dataclass(frozen=True)
class Candidate:
    """A smaller network, and how it came from the dense one."""

    network: Network
    alive: NDArray[np.bool_]
    """Which ids of the dense analysis remain."""
    indices: dict[str, dict[int, Ids]] = field(default_factory=dict)
    """Per changed tensor and axis, the indices kept."""
    dropped: dict[str, list[str]] = field(default_factory=dict)
    """Per dropped branch, the tensors that went with it."""
    rewrites: list[Rewrite] = field(default_factory=list)
    recipe: dict[str, Any] = field(default_factory=dict)
    """What the modifiers add to recipe.json."""
    masked: tuple[str, ...] = ()
    """The tensors whose zeros must stay zero."""

    def kept(self, axes: Axes) -> dict[int, Ids]:
        """The indices kept on each of these axes that lost some."""
        return _kept_indices(self.alive, axes)

    def with_recipe(self, version: int = 1, **entries: Any) -> "Candidate":
        """A reader of an earlier format `version` refuses the recipe, and so cannot apply half of it."""
        version = max(version, self.recipe.get("format_version", 1))
        return replace(self, recipe=self.recipe | entries | {"format_version": version})


def unchanged(analysis: Analysis) -> Candidate:
    """It holds the dense network itself."""
    return Candidate(analysis.network, analysis.alive({}))


def shrink(analysis: Analysis, kept: Kept, dropped: Collection[str] = ()) -> Candidate:
    return narrowed(analysis, without_branches(analysis, unchanged(analysis), dropped), kept)


def without_branches(analysis: Analysis, candidate: Candidate, dropped: Collection[str]) -> Candidate:
    """The result shares its tensors with `candidate`."""
    if not (branches := [branch for branch in analysis.branches if branch.name in dropped]):
        return candidate
    network, origins = candidate.network, analysis.coupling.weights
    graph, stored = network.copy_graph(), network.tensors
    drop_branches(graph, branches)
    read = {node.target for node in graph.find_nodes(op="get_attr")}
    gone = {id(stored[name]) for name in analysis.coupling.tensors if name not in read}
    tensors = {name: tensor for name, tensor in stored.items() if id(tensor) not in gone}
    lost = {
        branch.name: sorted({origins[node] for node in branch.nodes if node in origins} - set(tensors))
        for branch in branches
    }
    return replace(candidate, network=Network.build(graph, tensors, network.signature, network.extras), dropped=lost)


def narrowed(analysis: Analysis, candidate: Candidate, kept: Kept, shares_matrices: bool = False) -> Candidate:
    """`candidate` must have all of its units. The result has tensors of its own, but may share unchanged matrices."""
    network, alive = candidate.network, analysis.alive(kept)
    graph, stored = network.copy_graph(), network.tensors
    rewrites = _rewrite_sizes(graph, analysis, alive)
    axes = {id(stored[name]): shape for name, shape in analysis.coupling.tensors.items() if name in stored}
    made: dict[int, Tensor] = {}
    tensors, indices = {}, {}
    for name, tensor in stored.items():
        chosen = _kept_indices(alive, axes.get(id(tensor), []))
        if id(tensor) not in made:
            is_shared = shares_matrices and not chosen and tensor.ndim > 1
            made[id(tensor)] = tensor if is_shared else like(tensor, take(tensor.detach(), chosen))
        tensors[name] = made[id(tensor)]
        if chosen:
            indices[name] = chosen
    network = Network.build(graph, tensors, network.signature, network.extras)
    return replace(candidate, network=network, alive=alive, indices=indices, rewrites=rewrites)


def take(tensor: Tensor, indices: Mapping[int, Ids]) -> Tensor:
    """A copy with only these indices, in the same memory format."""
    result = tensor
    for dim, index in indices.items():
        result = result.index_select(dim, torch.as_tensor(index, device=tensor.device))
    if result is tensor:
        return tensor.clone()
    return result.contiguous(memory_format=memory_format(tensor))


def memory_format(tensor: Tensor) -> torch.memory_format:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim)
    is_last = last is not None and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=last)
    return last if last is not None and is_last else torch.contiguous_format


def _kept_indices(alive: NDArray[np.bool_], axes: Axes) -> dict[int, Ids]:
    return {dim: np.flatnonzero(alive[axis.span]) for dim, axis in enumerate(axes) if not alive[axis.span].all()}


def _rewrite_sizes(graph: fx.Graph, analysis: Analysis, alive: NDArray[np.bool_]) -> list[Rewrite]:
    def width(axis: Axis) -> int:
        return int(np.count_nonzero(alive[axis.span]))

    log: list[Rewrite] = []
    for node in list(graph.nodes):
        for axes, change in analysis.ledger.rewrites.get(node.name, ()):
            if any(width(axis) < axis.size for axis in axes):
                change(Edit(node, width, analysis.coupling.axes, log))
    return log
