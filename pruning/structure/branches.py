"""Residual branches that can be dropped whole."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import fx

from pruning.graph.arguments import argument, mutates, operator_name
from pruning.structure.coupling import Coupling


@dataclass(frozen=True)
class Branch:
    name: str
    join: str
    """The addition that ends it."""
    shortcut: int
    """Which of the addition's arguments stays."""
    nodes: frozenset[str]
    layers: tuple[str, ...]
    reader: str | None = None
    """For a whole block, which `join` only ends: the node whose argument `shortcut` is."""


def find_branches(graph: fx.Graph, coupling: Coupling) -> list[Branch]:
    layers = {layer.node: layer.name for layer in coupling.ledger.layers}
    order = {node.name: position for position, node in enumerate(graph.nodes)}
    branches, names = [], Counter[str]()
    for join in filter(_adds_like_tensors, graph.nodes):
        sides = [_only_feeding(side) for side in join.args]
        depths = [sum(node.name in layers for node in side) for side in sides]
        shortcut = int(depths[1] < depths[0])
        dropped, kept = sides[1 - shortcut], sides[shortcut]
        if depths[0] == depths[1] or depths[shortcut] > 1 or join.args[shortcut].name in coupling.weights:
            continue
        forks = _sources(dropped) & (_sources(kept) | {join.args[shortcut]})
        # Two embeddings that are added both start from the token ids, but neither is a shortcut.
        streams = (fork.name for fork in forks if _holds_floats(fork))
        if not any(name in coupling.axes and name not in coupling.weights for name in streams):
            continue
        if any(mutates(node) and node.args[0] not in dropped for node in dropped):
            continue
        nodes = sorted((node.name for node in dropped), key=order.__getitem__)
        inside = tuple(dict.fromkeys(layers[name] for name in nodes if name in layers))
        name = _common_path(inside)
        names[name] += 1
        name += f"#{names[name]}" if names[name] > 1 else ""
        branches.append(Branch(name, join.name, shortcut, frozenset([*nodes, join.name]), inside))
    return branches


def drop_branches(graph: fx.Graph, branches: Iterable[Branch]) -> None:
    nodes, gone = {node.name: node for node in graph.nodes}, set[str]()
    for branch in branches:
        join = nodes[branch.join]
        for user in join.users:
            # The shortcut may have other readers, so what changed the sum in place must not change it.
            if mutates(user) and user.args[0] is join:
                user.target = _out_of_place(user)
        join.replace_all_uses_with(nodes[branch.reader or branch.join].args[branch.shortcut])
        gone |= branch.nodes
    # Two branches may share a node, such as an attention mask, that neither holds alone.
    for node in reversed(graph.nodes):
        if node.name in gone and not node.users:
            gone.update(source.name for source in node.all_input_nodes if source.op != "placeholder")
            graph.erase_node(node)


def _adds_like_tensors(node: fx.Node) -> bool:
    if operator_name(node) not in ("add", "add_") or len(node.args) != 2 or argument(node, "alpha") != 1:
        return False
    alike = all(isinstance(side, fx.Node) and side.meta.get("info") == node.meta.get("info") for side in node.args)
    can_copy = all(_out_of_place(user) for user in node.users if mutates(user) and user.args[0] is node)
    return alike and can_copy and node.args[0] is not node.args[1]


def _holds_floats(node: fx.Node) -> bool:
    return getattr(node.meta.get("info"), "dtype", torch.long).is_floating_point


def _out_of_place(node: fx.Node) -> object:
    overload = node.target.__name__.partition(".")[2]  # type: ignore[union-attr]
    return getattr(getattr(torch.ops.aten, operator_name(node).removesuffix("_"), None), overload, None)


def _only_feeding(side: fx.Node) -> set[fx.Node]:
    """The nodes that nothing would read if the addition stopped reading `side`."""
    dead, lost, reached = set(), Counter[fx.Node](), [side]
    while reached:
        node = reached.pop()
        lost[node] += 1
        if node.op != "placeholder" and lost[node] == sum(map(_is_read, node.users)):
            dead.add(node)
            dead.update(user for user in node.users if not _is_read(user))
            reached.extend(node.all_input_nodes)
    return dead


def _is_read(node: fx.Node) -> bool:
    return bool(node.users) or node.op == "output" or mutates(node)


def _sources(nodes: set[fx.Node]) -> set[fx.Node]:
    return {source for node in nodes for source in node.all_input_nodes} - nodes


def _common_path(layers: tuple[str, ...]) -> str:
    steps = zip(*(layer.split(".") for layer in layers), strict=False)
    return ".".join(step[0] for step in takewhile(lambda step: len(set(step)) == 1, steps)) or layers[0]
