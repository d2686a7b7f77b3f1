"""Which rule speaks for which operator."""

from collections.abc import Callable

import torch
from torch import fx

from pruning.graph.arguments import operator_name
from pruning.operators.op import Op

Rule = Callable[[Op], None]
RULES: dict[str, Rule] = {}


def couples(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the ATen operators in `names`, their overloads and their in-place and copying forms."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def rule_for(node: fx.Node) -> Rule | None:
    if getattr(node.target, "namespace", None) != "aten":
        return None
    name = operator_name(node)
    # One name can cover both kinds: `max.other` is pointwise and `max.dim` a reduction.
    if torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return RULES["add"]
    spellings = (name, name.removesuffix("_"), name.removesuffix("_copy"))
    return next((RULES[spelling] for spelling in spellings if spelling in RULES), None)
