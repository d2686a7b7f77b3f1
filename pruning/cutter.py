"""A model with all of the modifiers that its job allows: what they offer together, and how a plan is carried out."""

import inspect
import pkgutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from pruning import modifiers
from pruning.costs import Costs
from pruning.data.dataset import Dataset
from pruning.graph.network import Network
from pruning.graph.stepping import sized_for
from pruning.libraries.pretrained.stock import find_stock, require_config
from pruning.matmul import quick_matmul
from pruning.modifiers.base import Modifier, Subject
from pruning.modifiers.stock import within_config
from pruning.modifiers.widths import WidthModifier
from pruning.options import CutOptions
from pruning.origin.record import origin_of
from pruning.plan import Choice, Plan, plan_of
from pruning.probing import Prober
from pruning.repair.calibration import Calibration
from pruning.resources import yield_resources
from pruning.structure.analysis import Analysis, analyse
from pruning.structure.controls import restrict
from pruning.structure.counting import as_costs, dense_counts
from pruning.structure.proof import prove
from pruning.structure.shrink import Candidate, unchanged

_EMPTY_PROOF = "The proofs showed nothing: on this input the model's layers ignore the order of their units."
_NO_FASTER = "Unstructured zeros make the file compress better. Dense kernels do not get faster."


class Cutter:
    def __init__(self, subject: Subject, only: tuple[type[Modifier], ...] = (Modifier,)) -> None:
        self.subject = subject = within_config(subject)
        self.analysis, self.options = subject.analysis, subject.options
        self.modifiers = [
            kind(subject) for kind in _modifier_kinds() if issubclass(kind, only) and kind.is_wanted(subject)
        ]
        (self.widths,) = (modifier for modifier in self.modifiers if isinstance(modifier, WidthModifier))
        self.unproven: dict[str, str] = {}
        """What failed a proof, and why."""
        self.warnings = [] if self.options.saves_work else [_NO_FASTER]

    def proven(self, inputs: Sequence[Tensor], seed: int = 0) -> "Cutter":
        """A cutter for only those cuts that pass the proofs. Zeroing changes no shape, and needs none."""
        if not self.options.saves_work:
            return self
        proof = prove(self.analysis, inputs, seed)
        cutter = Cutter(replace(self.subject, analysis=proof.analysis)) if proof.failed else self
        cutter.unproven = proof.failed
        cutter.warnings = [f"{name} stays whole, because {reason}." for name, reason in proof.failed.items()]
        cutter.warnings += [] if proof.could_fail else [_EMPTY_PROOF]
        return cutter

    def choices(self) -> list[Choice]:
        return [choice for modifier in self.modifiers for choice in modifier.choices()]

    @cached_property
    def costs(self) -> Costs:
        counts = list(dense_counts(self.analysis))
        for modifier in self.modifiers:
            counts = modifier.price(counts)
        return as_costs(counts, self.choices())

    def smallest(self, name: str) -> Plan:
        """The plan with the fewest `macs` or `params`."""
        return plan_of(choices := self.choices(), self.costs.least(name, choices))

    def least_share(self, name: str) -> float:
        return self.costs.count(name, self.smallest(name)) / max(self.costs.count(name, Plan()), 1)

    @torch.no_grad()
    @quick_matmul()
    def probe(self, prober: Prober, deadline: float, least_seconds: float, seed: int) -> int:
        """Measure the choices' harm, and return how many probes there was no time for. Each modifier gets one.

        The probes get `least_seconds` even if ranking has used up the time until the `deadline`.
        """
        prober.calibrate([watcher for modifier in self.modifiers for watcher in modifier.watchers(prober)])
        random, own = np.random.default_rng(seed), [modifier.probes(prober) for modifier in self.modifiers]
        deadline = max(deadline, time.monotonic() + least_seconds)
        # Shuffled, so that if time runs out the probes made are a fair sample of the rest.
        firsts = [probes.pop(random.integers(len(probes))) for probes in own if probes]
        others = [probe for probes in own for probe in probes]
        for done, probe in enumerate([*firsts, *(others[at] for at in random.permutation(len(others)))]):
            if done >= len(firsts) and time.monotonic() > deadline:
                return len(firsts) + len(others) - done
            yield_resources()
            probe()
        return 0

    def rank_by_weights(self) -> None:
        """In place of `probe`, where there is no data."""
        for dimension in self.widths.dimensions:
            self.widths.rank(dimension, {})

    def cut(self, plan: Plan, calibration: Calibration | None = None) -> Candidate:
        """The result shares no tensor with the dense model. With a calibration it is repaired."""
        return self.finished(self.trainable(plan, calibration), plan)

    def trainable(self, plan: Plan, calibration: Calibration | None = None) -> Candidate:
        """It still takes the dense model's inputs."""
        candidate = unchanged(self.analysis)
        repairing = max(
            (each.order for each in self.modifiers if each.repairs_earlier and plan.of(each.name)), default=0
        )
        for modifier in (modifier for modifier in self.modifiers if not modifier.is_after_training):
            given = calibration if modifier.order >= repairing else None
            candidate = modifier.apply(candidate, plan.of(modifier.name), given)
        return candidate

    def finished(self, candidate: Candidate, plan: Plan) -> Candidate:
        for modifier in (modifier for modifier in self.modifiers if modifier.is_after_training):
            candidate = modifier.apply(candidate, plan.of(modifier.name), None)
        return candidate


def open_cutter(
    network: Network,
    sample: Sequence[Tensor],
    options: CutOptions,
    device: str = "cpu",
    unproven: Mapping[str, str] | None = None,
    train: Dataset | None = None,
) -> Cutter:
    """Call `proven` on the result before cutting, or pass the `unproven` that an earlier call found."""
    analysis, stock = analyse_at(network, sample, device), None
    if options.alignment is None and (origin := origin_of(network.extras)):
        options = options.model_copy(update={"alignment": origin.alignment})
    if options.stock:
        require_config(network)
    # Zeroing weights changes no shape, so any config states it.
    if options.stock and options.saves_work:
        stock, analysis = find_stock(analysis, sample)
    analysis, unproven = restrict(analysis, options), unproven or {}
    branches = [branch for branch in analysis.branches if f"branch {branch.name}" not in unproven]
    analysis, images = analysis.without(unproven).with_branches(branches), train.image_inputs if train else ()
    return Cutter(Subject(analysis, options, sample, images, stock, train))


def analyse_at(network: Network, sample: Sequence[Tensor], device: str = "cpu") -> Analysis:
    """Dynamic sizes are taken from the sample, since MACs depend on them."""
    sized = sized_for(network, sample)
    return analyse(sized if device == "cpu" else sized.to(device))


def _modifier_kinds() -> list[type[Modifier]]:
    files = (import_module(f"{modifiers.__name__}.{file.name}") for file in pkgutil.iter_modules(modifiers.__path__))
    classes = {kind for file in files for _, kind in inspect.getmembers(file, inspect.isclass)}
    kinds = [kind for kind in classes if issubclass(kind, Modifier) and not inspect.isabstract(kind)]
    return sorted(kinds, key=lambda kind: (kind.order, kind.name))
