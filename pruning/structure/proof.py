"""Two checks that the coupling is right, since right shapes prove nothing.

Permuting a group's units in all its tensors must change nothing, and neither must removing units whose outgoing
weights are zero. Both compare the output of every layer as well as the model's, so that a fault early in a deep
network cannot fade before it is seen.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pruning.cuda import without_tf32
from pruning.graph.ledger import Axes, Axis, Ids
from pruning.graph.network import Network, like
from pruning.graph.stepping import Stepper
from pruning.out_of_memory import raise_if_out_of_memory
from pruning.resources import yield_resources
from pruning.structure.analysis import Analysis, Group
from pruning.structure.branches import Branch
from pruning.structure.shrink import shrink, take

_TOLERANCE = {torch.float16: 2e-2, torch.bfloat16: 6e-2}
_FULL_PRECISION_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Proof:
    analysis: Analysis
    """Without the groups and branches that failed."""
    failed: dict[str, str]
    could_fail: bool
    """Whether a deliberate miswiring was noticed. If not, the checks showed nothing."""


def prove(analysis: Analysis, inputs: Sequence[Tensor], seed: int = 0) -> Proof:
    checks = Checks(analysis, inputs, seed)
    failed: dict[str, str] = {}
    for check, reason in (
        (checks.survives_permuting, "it failed the proof: reordering its units changed the outputs"),
        (checks.survives_removing, "it failed the proof: removing units that nothing reads changed the outputs"),
    ):
        for group in culprits(check, [group for group in analysis.groups if group.name not in failed]):
            failed[group.name] = reason
    broken = culprits(checks.survives_dropping, analysis.branches)
    proven = analysis.without(failed).with_branches([branch for branch in analysis.branches if branch not in broken])
    failed |= {f"branch {branch.name}": "the model does not run without it" for branch in broken}
    return Proof(proven, failed, not proven.groups or checks.notices_miswiring(proven.groups))


def culprits(holds: Callable[[list], bool], items: list) -> list:
    """Check everything at once, and halve only on failure."""
    if not items or holds(items):
        return []
    half = len(items) // 2
    return (culprits(holds, items[:half]) + culprits(holds, items[half:]) if half else []) or items


class Checks:
    def __init__(self, analysis: Analysis, inputs: Sequence[Tensor], seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)
        self._analysis = replace(analysis, network=_with_random_constants(analysis, seed))
        self._inputs = inputs
        ledger, axes = analysis.ledger, analysis.coupling.axes
        outputs = [node.name for node in analysis.network.graph.output_node().all_input_nodes]
        inner = [layer.node for layer in ledger.layers] + [consumer.node for consumer in ledger.consumers]
        self._watched = {
            name: axes[name]
            for name in (*inner, *outputs)
            if name in axes and not any(axis.dynamic and analysis.groups_on(axis) for axis in axes[name])
        }
        self._dense = self._observe(self._analysis.network)
        dtypes = {tensor.dtype for tensor in self._dense.values()}
        self._tolerance = max(_TOLERANCE.get(dtype, _FULL_PRECISION_TOLERANCE) for dtype in (*dtypes, torch.float32))

    def survives_permuting(self, groups: list[Group]) -> bool:
        order = self._permutation(groups)
        return self._agrees(self._permuted(order, self._analysis.coupling.tensors), self._dense, order)

    def notices_miswiring(self, groups: list[Group]) -> bool:
        """Whether permuting the first producer of these groups, and nothing else, fails the check."""
        first = {group.layers[0] for group in groups}
        weights = {layer.weight for layer in self._analysis.layers if layer.name in first}
        order = self._permutation(groups)
        miswired = self._permuted(order, {name: self._analysis.coupling.tensors[name] for name in weights})
        return not self._agrees(miswired, self._dense, order)

    def survives_removing(self, groups: list[Group]) -> bool:
        kept = {group.name: self._some(group.width) for group in groups}
        if any(group.mixed for group in groups) and not self._runs(partial(shrink, self._analysis, kept)):
            return False
        kept = {group.name: kept[group.name] for group in groups if not group.mixed}
        if not kept:
            return True
        cut = shrink(self._analysis, kept)
        return self._agrees(cut.network, self._observe(self._analysis.network, cut.alive), cut.kept)

    def survives_dropping(self, branches: list[Branch]) -> bool:
        return self._runs(partial(shrink, self._analysis, {}, {branch.name for branch in branches}))

    def _some(self, width: int) -> Ids:
        return np.sort(self._random.permutation(width)[: self._random.integers((width + 1) // 2, width)])

    def _permutation(self, groups: list[Group]) -> Callable[[Axes], dict[int, Ids]]:
        """A function from a tensor's axes to the new order of their indices."""
        units = self._analysis.units
        source = np.arange(len(units.lock))
        for group in groups:
            cycle = self._random.permutation(group.units)
            source[cycle] = np.roll(cycle, 1)

        def reorder(axis: Axis) -> Ids:
            # A unit may hold several indices of one axis; its nth goes to the place of the other unit's nth.
            here, order = units.of_id[axis.span], np.empty(axis.size, dtype=np.int64)
            order[np.argsort(source[here], kind="stable")] = np.argsort(here, kind="stable")
            return order

        def moves(axis: Axis) -> bool:
            return bool((source[units.of_id[axis.span]] != units.of_id[axis.span]).any())

        return lambda axes: {dim: reorder(axis) for dim, axis in enumerate(axes) if moves(axis)}

    def _permuted(self, order: Callable[[Axes], dict[int, Ids]], which: Mapping[str, Axes]) -> Network:
        network = self._analysis.network
        tensors = network.tensors
        tensors |= {
            name: like(tensors[name], take(tensors[name].detach(), order(axes))) for name, axes in which.items()
        }
        return Network.build(network.copy_graph(), tensors, network.signature, {})

    @torch.no_grad()
    @without_tf32()
    def _observe(self, network: Network, alive: np.ndarray | None = None) -> dict[str, Tensor]:
        """The watched values; with `alive`, as if every other unit had no outgoing weights."""
        yield_resources()
        silenced: dict[str, list[tuple[str, int]]] = {}
        for consumer in self._analysis.ledger.consumers if alive is not None else ():
            silenced.setdefault(consumer.node, []).append((consumer.weight, consumer.weight_dim))

        def silence(node: str, name: str, value: Tensor) -> Tensor:
            for dim in (dim for weight, dim in silenced.get(node, ()) if weight == name and alive is not None):
                removed = np.flatnonzero(~alive[self._analysis.coupling.axes[name][dim].span])  # type: ignore[index]
                value = value.index_fill(dim, torch.as_tensor(removed, device=value.device), 0)
            return value

        seen, stepper = {}, Stepper(network, [[tensor.clone() for tensor in self._inputs]])
        for node in stepper:
            (value,) = stepper.run(node, partial(silence, node.name))
            if node.name in self._watched:
                seen[node.name] = value.clone()
        return seen

    def _agrees(self, network: Network, dense: dict[str, Tensor], pick: Callable[[Axes], dict[int, Ids]]) -> bool:
        try:
            seen = self._observe(network)
        except (RuntimeError, IndexError) as error:
            raise_if_out_of_memory(error)
            return False
        return all(self._close(seen[name], take(dense[name], pick(axes))) for name, axes in self._watched.items())

    def _close(self, got: Tensor, expected: Tensor) -> bool:
        if got.shape != expected.shape:
            return False
        if not got.is_floating_point():
            return got.numel() == 0 or bool((got != expected).float().mean() <= self._tolerance * 10)
        got, expected = (value.double().nan_to_num(0, 0, 0) for value in (got, expected))
        return bool((got - expected).norm() <= self._tolerance * expected.norm())

    @torch.no_grad()
    def _runs(self, make_cut: Callable) -> bool:
        try:
            outputs = make_cut().network(*(tensor.clone() for tensor in self._inputs))
        except (RuntimeError, IndexError) as error:
            raise_if_out_of_memory(error)
            return False
        returned: Any = self._analysis.network.graph.output_node().args[0]
        return [output.shape for output in outputs] == [self._dense[node.name].shape for node in returned]


def _with_random_constants(analysis: Analysis, seed: int) -> Network:
    """A tensor whose values are all alike, as a fresh norm's are, would hide any miswiring."""
    network, generator = analysis.network, torch.Generator().manual_seed(seed)
    tensors = network.tensors
    for name, axes in analysis.coupling.tensors.items():
        tensor = tensors[name].detach()
        if tensor.is_floating_point() and any(map(analysis.groups_on, axes)) and tensor.min() == tensor.max():
            noise = torch.rand(tensor.shape, generator=generator).to(tensor)
            values = noise / 2 + 0.5 if tensor.max() > 0 else (noise - 0.5) / 5
            tensors[name] = like(tensors[name], torch.empty_like(tensor).copy_(values))
    return Network.build(network.copy_graph(), tensors, network.signature, {})
