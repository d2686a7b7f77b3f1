"""From a network to its cutter: analyse the graph, apply the user's limits, and prove what is left."""

import pkgutil
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from pruning.cutters.base import Cutter
from pruning.cutters.kinds import KINDS
from pruning.cutters.stock import StockCutter
from pruning.graph.analysis import Analysis, analyse
from pruning.graph.controls import restrict
from pruning.graph.network import Network
from pruning.graph.stepping import sized_for
from pruning.libraries.origin import origin_of
from pruning.libraries.pretrained.stock import find_stock, require_config
from pruning.options import CutOptions


def open_cutter(
    network: Network,
    sample: Sequence[Tensor],
    options: CutOptions,
    device: str = "cpu",
    unproven: Mapping[str, str] | None = None,
) -> Cutter:
    """Call `proven` on the result before cutting, or pass the `unproven` that an earlier call found."""
    analysis, kind = analyse_at(network, sample, device), pkgutil.resolve_name(KINDS[options.sparsity].cutter)
    if options.alignment is None and (origin := origin_of(network.extras)):
        options = options.model_copy(update={"alignment": origin.alignment})
    if options.stock:
        require_config(network)
    # Zeroing weights changes no shape, so any config states it.
    if options.stock and options.saves_work:
        stock, analysis = find_stock(analysis, sample)
        kind = partial(StockCutter, stock=stock)
    analysis, unproven = restrict(analysis, options), unproven or {}
    branches = [branch for branch in analysis.branches if f"branch {branch.name}" not in unproven]
    return kind(analysis.without(unproven).with_branches(branches), options)


def analyse_at(network: Network, sample: Sequence[Tensor], device: str = "cpu") -> Analysis:
    """Dynamic sizes are taken from the sample, since MACs depend on them."""
    sized = sized_for(network, sample)
    return analyse(sized if device == "cpu" else sized.to(device))
