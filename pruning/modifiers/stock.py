"""Narrowing as the model's own config can state it. The search sees one dimension for each tie."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pruning.libraries.pretrained.ties import Tie
from pruning.modifiers.base import Chosen, Subject
from pruning.modifiers.narrow import Narrow
from pruning.modifiers.widths import Curve, Dimension
from pruning.ranking.grams import Gram
from pruning.repair.calibration import Calibration
from pruning.structure.analysis import Group
from pruning.structure.shrink import Candidate

_NOT_STATED = "the config has no size for it alone, or one that a locked layer shares, and stock is set"


def within_config(subject: Subject) -> Subject:
    """Without the ties that hold a locked group, and with every group locked that no tie holds."""
    if subject.stock is None:
        return subject
    free = {group.name for group in subject.analysis.groups}
    ties = [tie for tie in subject.stock.ties if tie.groups.keys() <= free]
    untied = free - {name for tie in ties for name in tie.groups}
    analysis = subject.analysis.without(dict.fromkeys(untied, _NOT_STATED))
    return replace(subject, analysis=analysis, stock=replace(subject.stock, ties=ties))


class NarrowAsStock(Narrow):
    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        assert subject.stock
        self._stock, self._ties = subject.stock, {tie.name: tie for tie in subject.stock.ties}
        self._members = {dimension.name: dimension for dimension in self.dimensions}
        self.dimensions = [self._dimension(tie) for tie in self._stock.ties]

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return subject.stock is not None

    def rank(self, dimension: Dimension, grams: Mapping[str, Gram]) -> Curve:
        """Each layer keeps its own best units."""
        tie, rank = self._ties[dimension.name], super().rank
        curves = [(rank(self._members[name], grams), size // tie.width) for name, size in tie.groups.items()]
        # The probe cuts to a set error. Their sum would make it too shallow to tell much, and their mean too deep.
        return lambda widths: np.sum([curve(widths * each) for curve, each in curves], 0) / math.sqrt(len(curves))

    def apply(self, candidate: Candidate, chosen: Chosen, calibration: Calibration | None) -> Candidate:
        config = self._stock.config({name: int(width) for name, width in chosen.items()}, candidate.dropped)
        return super().apply(candidate, chosen, calibration).with_recipe(config=config)

    def group_widths(self, chosen: Chosen) -> dict[str, int]:
        widths = (self._ties[name].group_widths(int(width)) for name, width in chosen.items())
        return {group: width for own in widths for group, width in own.items()}

    def dimension_of(self, group: Group) -> tuple[str, int]:
        return next((tie.name, tie.width) for tie in self._stock.ties if group.name in tie.groups)

    def _dimension(self, tie: Tie) -> Dimension:
        members = [self._members[name] for name in tie.groups]
        least = max(math.ceil(member.least * tie.width / member.width) for member in members)
        return Dimension(
            tie.name,
            tie.width,
            least,
            tuple(layer for member in members for layer in member.layers),
            min(member.outputs_per_unit * member.width // tie.width for member in members),
            allowed=tuple(width for width in tie.allowed if width >= least),
            groups=tuple(tie.groups),
        )
