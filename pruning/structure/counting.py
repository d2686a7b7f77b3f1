"""Counting an analysed network's work and size."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import fx, nn

from pruning.costs import Costs, Factor, Kind, Size, Term
from pruning.graph.ledger import Axes, Axis
from pruning.plan import Choice
from pruning.structure.analysis import Analysis


@dataclass(frozen=True)
class Count:
    """One thing to count: a constant times the lengths of some axes. Modifiers add how their choices change it."""

    kind: Kind
    nodes: tuple[str, ...]
    """Those that need it."""
    constant: float
    axes: Axes
    sizes: Mapping[Axis, Size] = field(default_factory=dict)
    """For each axis that a choice shortens."""
    factors: tuple[Factor, ...] = ()

    @property
    def total(self) -> float:
        """In the dense model."""
        return self.constant * math.prod(map(_length, self.axes))


def as_costs(counts: Iterable[Count], choices: Iterable[Choice]) -> Costs:
    sizes: dict[Size, int] = {}
    factors: dict[Factor, int] = {}
    merged: dict[tuple[Kind, tuple[int, ...], tuple[int, ...]], float] = defaultdict(float)
    for count in counts:
        varying = [axis for axis in count.axes if axis in count.sizes]
        own_sizes = sorted(sizes.setdefault(count.sizes[axis], len(sizes)) for axis in varying)
        own_factors = sorted(factors.setdefault(factor, len(factors)) for factor in count.factors)
        merged[count.kind, tuple(own_sizes), tuple(own_factors)] += count.total / math.prod(a.size for a in varying)
    return Costs(
        dense={choice.key: choice.options[-1] for choice in choices},
        sizes=list(sizes),
        factors=list(factors),
        terms=[Term(kind=kind, constant=n, sizes=of, factors=by) for (kind, of, by), n in merged.items()],
    )


def node_macs(analysis: Analysis) -> Counter[str]:
    """Per sample, for each node that has any."""
    counts, batch = Counter[str](), _batch(analysis)
    for node, _, axes in analysis.ledger.macs:
        counts[node] += round(math.prod(map(_length, axes)) / batch)
    return counts


def activation_sizes(analysis: Analysis) -> dict[str, int]:
    """The elements, per sample, of each new tensor that a call makes, by node."""
    return {count.nodes[0]: round(count.total) for count in dense_counts(analysis) if count.kind == "elements"}


def dense_counts(analysis: Analysis) -> Iterator[Count]:
    coupling, graph, share = analysis.coupling, analysis.network.graph, 1 / _batch(analysis)
    weighted = {
        node.name for node in graph.nodes if any(source.name in coupling.weights for source in node.all_input_nodes)
    }
    for name, work, axes in analysis.ledger.macs:
        yield Count("attention" if work == "matmul" and name not in weighted else work, (name,), share, axes)
    readers, tensors = defaultdict(list), analysis.network.tensors
    for node in graph.nodes:
        if node.op == "get_attr":
            readers[id(tensors[node.target])].append(node.name)
        elif node.op == "call_function" and node.name in coupling.axes:
            yield Count("calls", (node.name,), 1, [])
            if not _is_view(node) and node.name not in coupling.weights:
                yield Count("elements", (node.name,), share, coupling.axes[node.name])
    for key, tensor in {id(tensor): tensor for tensor in tensors.values() if isinstance(tensor, nn.Parameter)}.items():
        if nodes := readers[key]:
            yield Count("params", tuple(nodes), 1, coupling.axes[nodes[0]])
        else:
            yield Count("params", (), tensor.numel(), [])


def _is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", True))


def _length(axis: Axis) -> int:
    return axis.dynamic.hint if axis.dynamic else axis.size


def _batch(analysis: Analysis) -> int:
    first = analysis.network.graph.find_nodes(op="placeholder")[0].meta["info"].sizes
    return max(first[0], 1) if first else 1
