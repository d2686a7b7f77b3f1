"""What a model's own config can state: widths that are tied across layers, and whole blocks left out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from prunery.errors import InputError
from pruning.graph.network import Network
from pruning.libraries.pretrained.checking import GraphReference
from pruning.libraries.pretrained.stacks import Stack, find_stacks, removable_blocks, renumbered
from pruning.libraries.pretrained.ties import Tie, possible_ties
from pruning.origin.blueprint import Blueprint, fill
from pruning.origin.record import Origin, origin_of
from pruning.structure.analysis import Analysis
from pruning.structure.blocks import find_blocks
from pruning.structure.proof import culprits
from pruning.structure.shrink import shrink

LIBRARIES = ("transformers", "sentence-transformers")


@dataclass(frozen=True)
class Stock:
    blueprint: Blueprint
    ties: list[Tie]
    stacks: list[Stack]

    def config(self, widths: Mapping[str, int], dropped: Collection[str]) -> dict[str, Any]:
        """A plan as the recipe stores it: the settings that change, and the blocks that each stack keeps."""
        values: dict = {}
        for tie in self.ties:
            values |= tie.values(widths[tie.name]) if widths.get(tie.name, tie.width) < tie.width else {}
        shortened = [stack for stack in self.stacks if len(stack.kept(dropped)) < stack.length]
        for stack in shortened:
            values |= stack.values(dropped)
        return {
            "settings": self.blueprint.changes(values),
            "blocks": {stack.path: stack.kept(dropped) for stack in shortened},
        }


def require_config(network: Network) -> Origin:
    origin = origin_of(network.extras)
    if origin is None or origin.library not in LIBRARIES:
        raise InputError(
            "stock_unsupported",
            "The stock option keeps to shapes that a transformers config can state, and this model came without one.",
            "Give a transformers or sentence-transformers model as hf:NAME or as its folder, or leave out --stock.",
        )
    return origin


def find_stock(analysis: Analysis, sample: Sequence[Tensor]) -> tuple[Stock, Analysis]:
    """Also the analysis with blocks for its branches. Only what the library's own model reproduces is kept."""
    blueprint = Blueprint.of(require_config(analysis.network))
    stock = Stock(blueprint, [], find_stacks(blueprint))
    paths = [path for stack in stock.stacks for path in removable_blocks(blueprint, stack)]
    analysis = analysis.with_branches(find_blocks(analysis, paths))
    inputs = [tensor.to(analysis.network.device) for tensor in sample]

    def holds(ties: list[Tie], dropped: Collection[str]) -> bool:
        widths = {tie.name: tie.allowed[-2] if tie.allowed else (tie.width + 1) // 2 for tie in ties}
        kept = {name: np.arange(n) for tie in ties for name, n in tie.group_widths(widths[tie.name]).items()}
        try:
            network = shrink(analysis, kept, dropped).network
            model = assemble(blueprint, replace(stock, ties=ties).config(widths, dropped), network.tensors)
            return GraphReference(network, inputs).compare(model) is None
        except (ValueError, RuntimeError, IndexError):
            return False

    for tie in possible_ties(blueprint, analysis):
        if not any(tie.groups.keys() & other.groups.keys() for other in stock.ties) and holds([tie], ()):
            stock.ties.append(tie)
    # Every other block, since a block that computes with its own number shows only when it moves.
    names = [block.name for block in analysis.branches]
    broken = [name for half in (names[::2], names[1::2]) for name in culprits(lambda some: holds([], some), half)]
    return stock, analysis.with_branches([block for block in analysis.branches if block.name not in broken])


def assemble(blueprint: Blueprint, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Any:
    """The library's own model, holding the very tensors of a cut network."""
    model = blueprint.build(config["settings"])
    fill(model, renumbered(tensors, config["blocks"]))
    return model
