"""Whole modules as things to drop: what reads a block's output reads its input instead."""

from collections.abc import Iterable

import numpy as np
from torch import fx

from pruning.structure.analysis import Analysis
from pruning.structure.branches import Branch


def find_blocks(analysis: Analysis, paths: Iterable[str]) -> list[Branch]:
    """The modules among these that hold a residual branch, and turn one tensor into another like it."""
    return [block for path in paths if (block := _as_block(analysis, path))]


def _as_block(analysis: Analysis, path: str) -> Branch | None:
    coupling = analysis.coupling
    nodes = [node for node in analysis.network.graph.nodes if f"{node.meta.get('module')}.".startswith(f"{path}.")]
    inside = set(nodes)
    exits = [node for node in nodes if node.name in coupling.axes and not inside.issuperset(node.users)]
    if len(exits) != 1 or not {branch.join for branch in analysis.branches} & {node.name for node in nodes}:
        return None
    for reader in nodes:
        for position, source in enumerate(reader.args):
            if isinstance(source, fx.Node) and source not in inside and _is_like(analysis, source, exits[0]):
                read = {entry for node in nodes for entry in node.all_input_nodes if entry.op == "get_attr"}
                names = {node.name for node in (*nodes, *(entry for entry in read if inside.issuperset(entry.users)))}
                layers = dict.fromkeys(layer.name for layer in analysis.ledger.layers if layer.node in names)
                return Branch(path, exits[0].name, position, frozenset(names), tuple(layers), reader.name)
    return None


def _is_like(analysis: Analysis, source: fx.Node, result: fx.Node) -> bool:
    """Whether it can take the result's place, now and after any cut."""
    coupling = analysis.coupling
    if source.name in coupling.weights or source.meta.get("info") != result.meta["info"]:
        return False
    pairs = zip(coupling.axes[source.name], coupling.axes[result.name], strict=True)
    return all(np.array_equal(analysis.locate(ours), analysis.locate(theirs)) for ours, theirs in pairs)
