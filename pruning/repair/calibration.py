"""What the dense model does at each site on a little training data."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.graph.analysis import Analysis
from pruning.graph.network import Network
from pruning.graph.stepping import Stepper
from pruning.repair.sites import Site, SiteView, find_sites
from pruning.resources import yield_resources

_ROWS_PER_COLUMN = 12
_ROWS = (4096, 16384)
_STORED_VALUES = 300_000_000
_IDLE_VALUES = 100_000_000


@dataclass(frozen=True)
class Target:
    """The dense layer's output at some rows, and what it was added to there. Half precision is ample for a fit."""

    rows: list[Tensor]
    outputs: Tensor
    shortcut: Tensor | None


def up_to_last_site(network: Network, sites: Collection[str]) -> set[str]:
    """The nodes that calibrating has to run."""
    names = [node.name for node in network.graph.nodes]
    return set(names[: max((at + 1 for at, name in enumerate(names) if name in sites), default=0)])


def visit(network: Network, sites: dict[str, Site], stepper: Stepper, to_end: bool = False) -> Iterator[SiteView]:
    """Run the network, pausing before each site that it still has. A language model's logits come after the last."""
    nodes, needed = {node.name: node for node in network.graph.nodes}, up_to_last_site(network, sites)
    for node in stepper:
        if node.name not in needed and not to_end:
            return
        if node.name in sites:
            yield_resources()
            yield SiteView(sites[node.name], nodes, stepper)


class Calibration:
    def __init__(self, analysis: Analysis, batches: Sequence[Batch], seed: int) -> None:
        self.analysis, self.batches, self.sites = analysis, batches, find_sites(analysis)
        self._seed = seed
        self._targets: dict[str, Target] = {}

    def stepper(self, network: Network) -> Stepper:
        return Stepper(network, [[tensor.clone() for tensor in batch.inputs] for batch in self.batches])

    @property
    def targets(self) -> dict[str, Target]:
        if not self._targets:
            for _ in self.visit_dense():
                pass
        return self._targets

    def make_room(self) -> None:
        """Forget the targets if they are large. They are measured again when needed."""
        if sum(target.outputs.numel() for target in self._targets.values()) > _IDLE_VALUES:
            self._targets = {}

    @torch.no_grad()
    def visit_dense(self) -> Iterator[tuple[SiteView, list[Tensor]]]:
        """Yields each site with the rows chosen for it, and records the targets on the way."""
        network, generator = self.analysis.network, torch.Generator().manual_seed(self._seed)
        stored = {name: site.outputs.size * (1 + bool(site.join)) for name, site in self.sites.items()}
        most = min(_ROWS[1], _STORED_VALUES // max(sum(stored.values()), 1))
        # Where there is room for few rows, a layer's share follows its inputs: a fit needs more rows than those.
        per_input = _STORED_VALUES / max(sum(n * self.sites[name].consumer.axis.size for name, n in stored.items()), 1)
        stepper, targets = self.stepper(network), {}
        for view in visit(network, self.sites, stepper):
            wanted = min(max(_ROWS_PER_COLUMN * view.matrix.shape[-1], _ROWS[0]), most)
            if most < _ROWS[0]:
                wanted = min(math.ceil(per_input * view.site.consumer.axis.size), _ROWS[1])
            rows = self._choose_rows(view, wanted, generator)
            yield view, rows
            shortcut = view.shortcut()
            targets[view.node.name] = Target(
                rows,
                view.output_rows(stepper.run(view.node), rows).bfloat16(),
                view.output_rows(shortcut, rows).bfloat16() if shortcut else None,
            )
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
