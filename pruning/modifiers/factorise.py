"""A k x k convolution becomes k x 1 and 1 x k. A linear layer or a 1 x 1 convolution becomes two at low rank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from prunery._export import first_lines
from pruning.costs import MAC_KINDS, Factor
from pruning.data.batch import Batch
from pruning.graph.network import Network
from pruning.modifiers.base import UNPROBED_HARM, Chosen, Modifier, Probe, Subject
from pruning.modifiers.drop import Drop
from pruning.out_of_memory import raise_if_out_of_memory
from pruning.plan import Choice, choice_key
from pruning.probing import Prober
from pruning.ranking.gradients import covariance_of, gradient_covariances
from pruning.repair.calibration import Calibration, Target, Watcher
from pruning.repair.low_rank import Spectrum, decompose
from pruning.repair.refit import FirstHalf, refit_site, repair
from pruning.repair.sites import Site, SiteView, find_sites
from pruning.skips import note_skip
from pruning.structure.controls import ratio_caps
from pruning.structure.counting import Count, node_macs
from pruning.structure.pairs import Splittable, as_matrix, splittable_layers, with_pairs
from pruning.structure.shrink import Candidate, unchanged

_RECIPE_VERSION = 3
_STEP, _LEAST_STEP, _MOST_OPTIONS = 16, 4, 16
"""Ranks are multiples of the first, or of as little as the second in a narrow layer."""
_MOST_COST = 0.85
"""Of the layer's MACs. A pair that saves less is not worth another call."""
_WIDEST = 8192
"""Inputs or outputs. The covariances grow with their square."""
_PROBES, _PROBED_COST = 8, 0.3
"""The singular values tell layers and ranks apart, so a few probes are enough to turn them into divergence."""
_GRADIENT_MACS, _SPECTRUM_ROWS = 2.5e11, 8192
"""For the gradients, and of a layer's inputs for its singular values. More chooses ranks better, and starts later."""
_KERNEL_HARM, _MATRIX_HARM = 1.4, 0.5
"""What pairs lose together and after repair, as a multiple of their probes. Higher leaves more of a cut to narrowing.
The repair solves for both halves of a matrix, and for only the second half of a wider kernel."""


class Factorise(Modifier):
    """Each choice is a layer's rank. Its last option, the full rank, leaves the layer as it is."""

    name, order = "factorise", 40
    repairs_earlier = True

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._sites, caps = find_sites(self.analysis), ratio_caps(self.analysis, subject.options)
        self._splits = {
            split.layer.name: split
            for split in splittable_layers(self.analysis)
            if split.layer.node in self._sites and caps.get(split.layer.name, 1) == 1 and len(self._ranks(split)) > 1
            if max(split.inputs * split.rows, split.outputs) <= _WIDEST
        }
        self._errors: dict[str, np.ndarray] = {}
        """By layer, what is lost at each of its ranks."""
        self._scales: list[float] = []
        self._probes: list[Probe] = []

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return subject.options.factorise

    def watchers(self, prober: Prober) -> list[Watcher]:
        every, macs = prober.calibration.batches, node_macs(self.analysis).total()
        step = max(1, round(macs * sum(len(batch.inputs[0]) for batch in every) / _GRADIENT_MACS))
        self._measure_gradients(prober, every[step // 2 :: step] or every[:1])
        return [partial(self._watch, prober, {split.layer.node: split for split in self._splits.values()})]

    def probes(self, prober: Prober) -> list[Probe]:
        probes, self._probes = self._probes, []
        return probes

    def choices(self) -> list[Choice]:
        found, scale = [], float(np.exp(np.mean(np.log(self._scales)))) if self._scales else None
        for name, split in self._splits.items():
            ranks, around = self._ranks(split), (entry for entry in self.analysis.branches if name in entry.layers)
            left = _MATRIX_HARM if split.columns == 1 else _KERNEL_HARM
            harm = (scale * left * self._errors[name]).tolist() if scale else [UNPROBED_HARM] * (len(ranks) - 1) + [0]
            within = [choice_key(Drop.name, branch.name) for branch in around]
            found.append(Choice(modifier=self.name, name=name, options=list(ranks), harm=harm, within=within))
        return found

    def price(self, counts: list[Count]) -> list[Count]:
        tensor_of = {node: self.analysis.coupling.weights.get(node) for count in counts for node in count.nodes}
        weights = {tensor_of[count.nodes[0]]: count for count in counts if count.kind == "params" and count.nodes}
        by_node = {split.layer.node: split for split in self._splits.values()}
        by_node |= {weights[split.layer.weight].nodes[0]: split for split in self._splits.values()}
        priced = []
        for count in counts:
            split = by_node.get(count.nodes[0]) if count.nodes else None
            priced += self._price(count, split, weights[split.layer.weight]) if split else [count]
        return priced

    @torch.no_grad()
    def apply(self, candidate: Candidate, chosen: Chosen, calibration: Calibration | None) -> Candidate:
        ranks = {self._splits[name]: int(rank) for name, rank in chosen.items()}
        if not ranks:
            return candidate
        indices = {**{split.layer.weight: {} for split in ranks}, **candidate.indices}
        paired = replace(candidate, network=with_pairs(candidate.network, ranks), indices=indices)
        if calibration:
            halves = [
                FirstHalf(
                    _first_site(split, self._sites[split.layer.node]),
                    split.layer.node,
                    partial(self._fit, split, rank, candidate, paired.network),
                )
                for split, rank in ranks.items()
            ]
            repair(paired, calibration, halves)
        return paired.with_recipe(
            _RECIPE_VERSION,
            factorised={split.module: rank for split, rank in ranks.items() if split.module},
            low_rank={split.layer.weight: rank for split, rank in ranks.items() if not split.module},
        )

    def _fit(
        self, split: Splittable, rank: int, whole: Candidate, paired: Network, view: SiteView, target: Target
    ) -> bool:
        """Both halves from the layer's SVD. The repair then refits the second."""
        site = self._sites[split.layer.node]
        # The inputs that are left must stand in for those that narrowing took. Fitting a wide kernel whole is dear,
        # so where it has all of its inputs, its second half alone makes up for the earlier layers.
        if split.columns == 1 or not whole.alive[site.consumer.axis.span].all():
            refit_site(view.unsplit(site, whole.network), target, whole)
        weight = whole.network.tensors[split.layer.weight]
        halves = self._decompose(split, weight, _patches(view, target, split), whole).truncated(rank)
        if is_finite := all(half.isfinite().all() for half in halves):
            _write(paired.tensors, split, *halves)
        return is_finite

    def _watch(self, prober: Prober, splits: Mapping[str, Splittable], view: SiteView, target: Target) -> None:
        if (split := splits.get(view.node.name)) is None:
            return
        step, ranks = -(-sum(map(len, target.rows)) // _SPECTRUM_ROWS), self._ranks(split)
        patches = view.input_rows([rows[::step] for rows in target.rows])[0]
        patches = patches.unflatten(1, (-1, split.columns))[..., split.columns // 2]
        weight = self.analysis.network.tensors[split.layer.weight]
        spectrum = self._decompose(split, weight, patches, unchanged(self.analysis))
        lost = spectrum.errors.double().flip(0).cumsum(0).flip(0).cpu().numpy()
        self._errors[split.layer.name] = np.append(lost, 0)[ranks]
        if view.node.name in list(splits)[:: max(1, len(splits) // _PROBES)]:
            at = int(np.argmin([abs(self._cost(split, rank) - _PROBED_COST) for rank in ranks[:-1]]))
            self._probes.append(partial(self._probe, prober, split, at, spectrum.truncated(ranks[at]), patches.mean(0)))

    def _decompose(self, split: Splittable, weight: Tensor, patches: Tensor, candidate: Candidate) -> Spectrum:
        site = self._sites[split.layer.node]
        kept = torch.as_tensor(candidate.alive[site.outputs.span])
        packed = self.subject.state.get(choice_key(self.name, split.layer.name))
        gradients = torch.eye(len(weight)) if packed is None else covariance_of(torch.tensor(packed), kept)
        centred = (patches - patches.mean(0) * site.can_shift).nan_to_num(0, 0, 0)
        return decompose(as_matrix(weight.detach().float()), centred, gradients.to(weight.device))

    def _measure_gradients(self, prober: Prober, batches: Sequence[Batch]) -> None:
        names = {split.layer.node: name for name, split in self._splits.items()}
        channels = {node: 1 if self._sites[node].is_conv else -1 for node in names}
        try:
            found = gradient_covariances(self.analysis.network, prober.task, batches, channels, 0)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            note_skip(f"Ranks were chosen without gradients, which the model does not give: {first_lines(error)}")
            return
        self.subject.state.update({choice_key(self.name, names[node]): x.numpy() for node, x in found.items()})

    def _probe(self, prober: Prober, split: Splittable, at: int, halves: tuple[Tensor, Tensor], mean: Tensor) -> None:
        dense, site = self.analysis.network, self._sites[split.layer.node]
        network = with_pairs(dense, {split: len(halves[0])})
        _write(network.tensors, split, *halves)
        # The repair would put the mean right, so the probe does too.
        shift = (as_matrix(dense.tensors[split.layer.weight]) - halves[1] @ halves[0]).sum(1) @ mean * site.can_shift
        divergence = prober.divergence_of(
            _shifted(network, split.layer.node, shift[:, None, None] if site.is_conv else shift)
        )
        self._scales.append(divergence / max(float(self._errors[split.layer.name][at]), 1e-30))

    def _price(self, count: Count, split: Splittable, weight: Count) -> list[Count]:
        ranks = tuple(self._ranks(split))

        def times(if_split: tuple[int, ...], if_whole: int) -> tuple[Factor, ...]:
            key, factors = choice_key(self.name, split.layer.name), (*if_split, if_whole)
            return (*count.factors, Factor(choice=key, options=ranks, factors=factors))

        by_rank, splits = times(ranks[:-1], 0), len(ranks) - 1
        if count.kind == "calls":
            return [replace(count, factors=times((2,) * splits, 1))]
        if count.kind == "elements":
            return [count, Count("elements", count.nodes, count.total * split.stride / split.outputs, [], {}, by_rank)]
        (outputs, inputs), (first, second) = weight.axes[:2], split.shares
        first *= split.stride if count.kind in MAC_KINDS else 1
        halves = [
            Count(count.kind, count.nodes, count.total * share / axis.size, [axis], weight.sizes, by_rank)
            for share, axis in ((first, inputs), (second, outputs))
        ]
        return [replace(count, factors=times((0,) * splits, 1)), *halves]

    def _ranks(self, split: Splittable) -> list[int]:
        highest, step = _MOST_COST / self._cost(split, 1), self.subject.options.alignment or _STEP
        while highest < 4 * step and step > _LEAST_STEP and not self.subject.options.alignment:
            step //= 2
        steps = np.unique(np.round(np.linspace(0, 1, _MOST_OPTIONS + 1) ** 1.5 * (highest // step)))
        return [*(int(count) * step for count in steps if count), split.full_rank]

    @staticmethod
    def _cost(split: Splittable, rank: int) -> float:
        """As a share of the layer's MACs."""
        return rank * (split.shares[0] * split.stride + split.shares[1])


def _first_site(split: Splittable, site: Site) -> Site:
    consumer = replace(site.consumer, node=split.first_node, weight=f"{split.first_node}_weight", bias=None)
    return Site(consumer, split.first_weight, site.outputs, False, None, None, 0, False)


def _patches(view: SiteView, target: Target, split: Splittable) -> Tensor:
    """What the first half reads, about where the target's rows lie."""
    counts = map(view.count_rows, view.inputs())
    return view.input_rows(
        [(rows * split.stride).clamp_max(n - 1) for rows, n in zip(target.rows, counts, strict=True)]
    )[0]


def _shifted(network: Network, name: str, shift: Tensor) -> Network:
    graph = network.copy_graph()
    node = next(node for node in graph.nodes if node.name == name)
    with graph.inserting_before(node.next):
        graph.call_function(torch.ops.aten.add_.Tensor, (node, graph.create_node("get_attr", "probed_shift")))
    return Network.build(graph, network.tensors | {"probed_shift": shift}, network.signature, {})


def _write(tensors: Mapping[str, Tensor], split: Splittable, first: Tensor, second: Tensor) -> None:
    for name, values in ((split.first_weight, first), (split.layer.weight, second.mT)):
        tensors[name].copy_(values.reshape(tensors[name].shape))
