"""Where a network depends on its vocabulary: the table that ids are looked up in, and the layers that score tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import fx

from prunery.errors import InputError
from pruning.data.text.vocabulary import nodes_with_ids
from pruning.graph.arguments import argument, operator_name, set_argument
from pruning.graph.network import Network, like

_COMPARISONS = ("eq", "ne")


@dataclass(frozen=True)
class Table:
    size: int
    tensors: frozenset[str]
    """Those whose first axis is the vocabulary, under each of their names."""
    heads: frozenset[str]
    """The nodes that score every token."""
    ids: frozenset[str]
    """The nodes that hold the ids."""
    compared: frozenset[int]
    """The ids that the graph itself looks for, such as that of padding."""

    @classmethod
    def of(cls, network: Network, ids_input: str) -> Self:
        ids, tensors = nodes_with_ids(network, ids_input), network.tensors
        users = [user for node in ids for user in node.users]
        reads = [user.args[0] for user in users if operator_name(user) == "embedding"]
        tables = [tensors[str(node.target)] for node in reads if isinstance(node, fx.Node) and node.op == "get_attr"]
        if len({len(table) for table in tables}) != 1:
            detail = f"The model does not look {ids_input} up in a stored table, so its vocabulary cannot be trimmed."
            raise InputError("cannot_trim", detail, "Leave out trim_vocabulary.")
        size, outputs = len(tables[0]), network.graph.output_node().all_input_nodes
        heads = {head for node in outputs if node.meta["info"].sizes[2:] == (size,) for head in _heads(node)}
        read = [source for node in heads for source in node.all_input_nodes if source.op == "get_attr"]
        own = {
            id(tensor)
            for tensor in (*tables, *(tensors[str(node.target)] for node in read))
            if tensor.shape[:1] == (size,)
        }
        compared = (user.args[1] for user in users if operator_name(user) in _COMPARISONS)
        return cls(
            size,
            frozenset(name for name, tensor in tensors.items() if id(tensor) in own),
            frozenset(node.name for node in heads),
            frozenset(node.name for node in ids),
            frozenset(number for number in compared if isinstance(number, int) and 0 <= number < size),
        )

    def trimmed(self, network: Network, kept: Sequence[int]) -> Network:
        """It shares all of the other tensors."""
        new, index = {old: number for number, old in enumerate(kept)}, torch.tensor(kept, device=network.device)
        graph, tensors, made = network.copy_graph(), network.tensors, dict[int, torch.Tensor]()
        for name in self.tensors & tensors.keys():
            if id(dense := tensors[name]) not in made:
                made[id(dense)] = like(dense, dense.detach()[index])
            tensors[name] = made[id(dense)]
        for node in [user for source in graph.nodes if source.name in self.ids for user in source.users]:
            if operator_name(node) in _COMPARISONS and node.args[1] in self.compared:
                node.update_arg(1, new[node.args[1]])
            elif operator_name(node) == "embedding":
                set_argument(node, "padding_idx", new.get(argument(node, "padding_idx"), -1))
        signature = network.signature
        outputs = {
            name: replace(info, shape=(*info.shape[:2], len(kept)))
            if self.heads and info.shape[2:] == (self.size,)
            else info
            for name, info in signature.outputs.items()
        }
        examples = {name: values.clamp_max(len(kept) - 1) for name, values in signature.examples.items()}
        return Network.build(graph, tensors, replace(signature, outputs=outputs, examples=examples), network.extras)


def _heads(node: Any) -> list[fx.Node]:
    """From an output back to its linear layer, with what lies between, such as the addition of a bias."""
    if operator_name(node) == "linear":
        return [node]
    wide = [source for source in node.all_input_nodes if getattr(source.meta.get("info"), "sizes", ())[2:]]
    if len(wide) != 1 or operator_name(node) in ("view", "reshape", "matmul"):
        detail = "The model scores its tokens by other means than a linear layer, so its vocabulary cannot be trimmed."
        raise InputError("cannot_trim", detail, "Leave out trim_vocabulary.")
    return [node, *_heads(wide[0])]
