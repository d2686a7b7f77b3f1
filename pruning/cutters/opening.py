"""From a network to its cutter: analyse the graph, apply the user's limits, and prove what is left."""

import pkgutil
from collections.abc import Mapping, Sequence

from torch import Tensor

from pruning.cutters.base import Cutter
from pruning.cutters.kinds import KINDS
from pruning.graph.analysis import Analysis, analyse
from pruning.graph.controls import restrict
from pruning.graph.network import Network
from pruning.graph.stepping import sized_for
from pruning.options import CutOptions


def open_cutter(
    network: Network,
    sample: Sequence[Tensor],
    options: CutOptions,
    device: str = "cpu",
    unproven: Mapping[str, str] | None = None,
) -> Cutter:
    """Call `proven` on the result before cutting, or pass the `unproven` that an earlier call found."""
    analysis, unproven = restrict(analyse_at(network, sample, device), options), unproven or {}
    branches = [branch for branch in analysis.branches if f"branch {branch.name}" not in unproven]
    kind = pkgutil.resolve_name(KINDS[options.sparsity].cutter)
    return kind(analysis.without(unproven).with_branches(branches), options)


def analyse_at(network: Network, sample: Sequence[Tensor], device: str = "cpu") -> Analysis:
    """Dynamic sizes are taken from the sample, since MACs depend on them."""
    sized = sized_for(network, sample)
    return analyse(sized if device == "cpu" else sized.to(device))
