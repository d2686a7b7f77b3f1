"""Counting an analysed network's work and size."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from torch import fx, nn

from pruning.costs import Costs, Kind, Size, Term
from pruning.graph.analysis import Analysis
from pruning.graph.ledger import Axes, Axis


def count_costs(analysis: Analysis) -> Costs:
    holders: dict[str, list[int]] = defaultdict(list)
    for position, branch in enumerate(analysis.branches):
        for node in branch.nodes:
            holders[node].append(position)
    sizes: dict[Size, int] = {}
    merged: dict[tuple[Kind, tuple[int, ...], tuple[int, ...]], float] = defaultdict(float)
    for kind, nodes, constant, axes in _entries(analysis):
        varying = []
        for axis in axes:
            size = _size(analysis, axis)
            constant *= _length(axis) / max(axis.size, 1) * (1 if size.per_unit else axis.size)
            varying += [sizes.setdefault(size, len(sizes))] if size.per_unit else []
        branches = set.intersection(*(set(holders[node]) for node in nodes)) if nodes else set()
        merged[kind, tuple(sorted(varying)), tuple(sorted(branches))] += constant
    return Costs(
        widths=[group.width for group in analysis.groups],
        branch_count=len(analysis.branches),
        sizes=list(sizes),
        terms=[Term(kind=kind, constant=n, sizes=of, branches=within) for (kind, of, within), n in merged.items()],
    )


def node_macs(analysis: Analysis) -> Counter[str]:
    """Per sample, for each node that has any."""
    counts, batch = Counter[str](), _batch(analysis)
    for node, _, axes in analysis.ledger.macs:
        counts[node] += round(math.prod(map(_length, axes)) / batch)
    return counts


def activation_sizes(analysis: Analysis) -> dict[str, int]:
    """The elements, per sample, of each new tensor that a call makes, by node."""
    entries = (entry for entry in _entries(analysis) if entry[0] == "elements")
    return {name: round(share * math.prod(map(_length, axes))) for _, (name,), share, axes in entries}


def _entries(analysis: Analysis) -> Iterator[tuple[Kind, list[str], float, Axes]]:
    """Each thing to count: its kind, the nodes that need it, a constant and the axes that multiply it."""
    coupling, graph, share = analysis.coupling, analysis.network.graph, 1 / _batch(analysis)
    for name, work, axes in analysis.ledger.macs:
        yield work, [name], share, axes
    readers, tensors = defaultdict(list), analysis.network.tensors
    for node in graph.nodes:
        if node.op == "get_attr":
            readers[id(tensors[node.target])].append(node)
        elif node.op == "call_function" and node.name in coupling.axes:
            yield "calls", [node.name], 1, []
            if not _is_view(node) and node.name not in coupling.weights:
                yield "elements", [node.name], share, coupling.axes[node.name]
    for key, tensor in {id(tensor): tensor for tensor in tensors.values() if isinstance(tensor, nn.Parameter)}.items():
        if nodes := readers[key]:
            yield "params", [node.name for node in nodes], 1, coupling.axes[nodes[0].name]
        else:
            yield "params", [], tensor.numel(), []


def _is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", True))


def _size(analysis: Analysis, axis: Axis) -> Size:
    owners, counts = np.unique(analysis.locate(axis)[0], return_counts=True)
    held = dict(zip(owners.tolist(), counts.tolist(), strict=True))
    locked = held.pop(-1, 0)
    return Size(locked=locked, per_unit=tuple((group, n // analysis.groups[group].width) for group, n in held.items()))


def _length(axis: Axis) -> int:
    return axis.dynamic.hint if axis.dynamic else axis.size


def _batch(analysis: Analysis) -> int:
    first = analysis.network.graph.find_nodes(op="placeholder")[0].meta["info"].sizes
    return max(first[0], 1) if first else 1
