"""Dropping residual branches whole (Veit, Wilber and Belongie 2016, "Residual networks behave like ensembles")."""

from dataclasses import replace
from functools import partial

from pruning.costs import Factor
from pruning.modifiers.base import UNPROBED_HARM, Chosen, Modifier, Probe, Subject
from pruning.plan import Choice, choice_key
from pruning.probing import Prober
from pruning.repair.calibration import Calibration
from pruning.structure.counting import Count
from pruning.structure.shrink import Candidate, unchanged, without_branches


class Drop(Modifier):
    """Each branch is a choice between 0 and 1."""

    name, order = "drop", 10

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._harm: dict[str, float] = {}

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return bool(subject.analysis.branches)

    def probes(self, prober: Prober) -> list[Probe]:
        def probe(name: str) -> None:
            self._harm[name] = prober.divergence_of(self.apply(unchanged(self.analysis), {name: 0}, None).network)

        return [partial(probe, branch.name) for branch in self.analysis.branches]

    def choices(self) -> list[Choice]:
        worst = max(self._harm.values(), default=UNPROBED_HARM)
        return [
            Choice(modifier=self.name, name=branch.name, options=[0, 1], harm=[self._harm.get(branch.name, worst), 0])
            for branch in self.analysis.branches
        ]

    def price(self, counts: list[Count]) -> list[Count]:
        branches = {
            Factor(choice=choice_key(self.name, branch.name), options=(0, 1), factors=(0, 1)): branch.nodes
            for branch in self.analysis.branches
        }

        def around(count: Count) -> list[Factor]:
            return [factor for factor, nodes in branches.items() if count.nodes and nodes.issuperset(count.nodes)]

        return [replace(count, factors=(*count.factors, *around(count))) for count in counts]

    def apply(self, candidate: Candidate, chosen: Chosen, calibration: Calibration | None) -> Candidate:
        return without_branches(self.analysis, candidate, [name for name, stays in chosen.items() if not stays])
