"""What the dense model does at each site on a little training data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from pruning.data.batch import Batch
from pruning.graph.network import Network
from pruning.graph.stepping import Stepper
from pruning.repair.sites import Site, SiteView, find_sites
from pruning.resources import yield_resources
from pruning.structure.analysis import Analysis
from pruning.structure.counting import activation_sizes

_ROWS_PER_COLUMN = 12
_ROWS = (4096, 16384)
_STORED_VALUES = 600_000_000
"""With more than this, each repair runs the dense model beside the cut one and holds one target at a time."""
_ENOUGH_ROWS_PER_COLUMN = 8
_IDLE_VALUES = 120_000_000


@dataclass(frozen=True)
class Target:
    """The dense layer's output at some rows, and what it was added to there. Half precision is ample for a fit."""

    rows: list[Tensor]
    outputs: Tensor
    shortcut: Tensor | None

    @property
    def values(self) -> int:
        return self.outputs.numel() * (1 if self.shortcut is None else 2)


Watcher = Callable[[SiteView, Target], None]


def widest_input(network: Network, sites: Mapping[str, Site], sizes: Mapping[str, int]) -> int:
    """The largest tensor that calibrating holds for all of its samples at once, per sample."""

    def size(node: fx.Node) -> int:
        """A view has the size of what it views."""
        return sizes.get(node.name) or max(map(size, node.all_input_nodes[:1]), default=1)

    read = {site.consumer.input for site in sites.values()}
    return max((size(node) for node in network.graph.nodes if node.name in read), default=1)


def samples_to_fit(sites: Mapping[str, Site], sizes: Mapping[str, int]) -> int:
    """How many samples give enough rows to the site that reads most. `sizes` counts each node's outputs per sample."""
    widths = {name: site.consumer.axis.size for name, site in sites.items() if sizes.get(name)}
    positions = {name: sizes[name] / sites[name].outputs.size for name in widths}
    if (name := max(widths, key=lambda name: widths[name] * positions[name], default=None)) is None:
        return 0
    return round(min(_ENOUGH_ROWS_PER_COLUMN * widths[name], _ROWS[1]) / positions[name])


def visit(network: Network, sites: dict[str, Site], stepper: Stepper, to_end: bool = False) -> Iterator[SiteView]:
    """Run the network, pausing before each site that it still has. A language model's logits come after the last."""
    nodes = {node.name: node for node in network.graph.nodes}
    for node in stepper.pausing_at(sites, to_end):
        yield_resources()
        yield SiteView(sites[node.name], nodes, stepper)


class Calibration:
    def __init__(self, analysis: Analysis, batches: Sequence[Batch], seed: int) -> None:
        self.analysis, self.batches, self.sites = analysis, batches, find_sites(analysis)
        self._seed = seed
        self._targets: dict[str, Target] = {}
        self._is_too_large = False

    def stepper(self, network: Network) -> Stepper:
        return Stepper(network, [[tensor.clone() for tensor in batch.inputs] for batch in self.batches])

    def targets(self) -> Iterator[tuple[str, Target]]:
        """By site, in the graph's order."""
        return iter(self._targets.items()) if self._targets else ((at.node.name, to) for at, to in self.visit_dense())

    def make_room(self) -> None:
        """Forget the targets if they are large. They are measured again when needed."""
        if sum(target.values for target in self._targets.values()) > _IDLE_VALUES:
            self._targets = {}

    @torch.no_grad()
    def visit_dense(self) -> Iterator[tuple[SiteView, Target]]:
        """Yields each site with its target, and keeps the targets if they all fit."""
        network, generator = self.analysis.network, torch.Generator().manual_seed(self._seed)
        stepper, targets, values = self.stepper(network), dict[str, Target](), 0
        widest = widest_input(network, self.sites, sizes := activation_sizes(self.analysis))
        for view in visit(network, self.sites, stepper):
            wanted = min(max(_ROWS_PER_COLUMN * view.matrix.shape[-1], _ROWS[0]), _ROWS[1])
            rows, shortcut = self._choose_rows(view, wanted, generator), view.shortcut()
            # Outputs that no site reads whole, such as a stem's before its pooling, are computed again, and not held.
            outputs = stepper.peek if sizes.get(view.node.name, 0) > widest else stepper.run
            targets[view.node.name] = target = Target(
                rows,
                view.output_rows(outputs(view.node), rows).bfloat16(),
                view.output_rows(shortcut, rows).bfloat16() if shortcut else None,
            )
            values += target.values
            self._is_too_large |= values > _STORED_VALUES
            if self._is_too_large:
                targets.clear()
            yield view, target
        self._targets = targets

    def _choose_rows(self, view: SiteView, wanted: int, generator: torch.Generator) -> list[Tensor]:
        candidates = []
        for x, batch in zip(view.inputs(), self.batches, strict=True):
            count, mask = view.count_rows(x), batch.mask
            if mask is not None and not view.site.is_conv and count == mask.numel():
                is_time_first = x.ndim == 3 and x.shape[:2] != mask.shape
                candidates.append((mask.T if is_time_first else mask).flatten().nonzero()[:, 0].cpu())
            else:
                candidates.append(torch.arange(count))
        share = min(1.0, wanted / sum(map(len, candidates)))
        chosen = (
            rows[torch.randperm(len(rows), generator=generator)[: max(1, int(len(rows) * share))]]
            for rows in candidates
        )
        return [rows.sort().values.to(view.inputs()[0].device) for rows in chosen]
