"""One model's score, broken down into its parts and the rows whose answers changed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pruning.tasks.base import Task
from pruning.tasks.intervals import Comparison
from pruning.tasks.measures import ChangedAnswer
from pruning.tasks.parts import FEW_SAMPLES, PartScore, score_parts


@dataclass(frozen=True)
class Names:
    outputs: Sequence[str] = ("0",)
    classes: Sequence[str] = ()


@dataclass
class Collected:
    """A model's items for each row: the task's, and those of the outputs beside it."""

    own: list[Any] = field(default_factory=list)
    beside: list[Any] = field(default_factory=list)

    def extend(self, more: "Collected") -> None:
        self.own += more.own
        self.beside += more.beside


@dataclass(frozen=True)
class Breakdown:
    task: Task
    names: Names
    ours: Collected
    dense: Collected
    magnitudes: np.ndarray
    """Of each row's input."""
    are_texts: bool

    def parts(self, whole: Comparison) -> list[PartScore]:
        """The worst first, and those with too few samples to tell last."""
        task, others = self.task, self.task.other_outputs
        own, beside = (self.ours.own, self.dense.own), (self.ours.beside, self.dense.beside)
        tallies = task.tallies(*own, self.names.classes)
        headline = [] if any(tally.kind == "output" for tally in tallies) else [self._headline(whole)]
        tallies += others.tallies(*beside)
        by_row = task.row_tallies(*own) + others.row_tallies(*beside)
        for tally in by_row:
            where = f", in {tally.names[0]}" if len(by_row) > 1 and tally.names[0] else ""
            ends = ("shortest texts", "longest texts") if self.are_texts else _ROW_GROUPS
            tallies += tally.by_magnitude(self.magnitudes, *(end + where for end in ends))
        # A metric of the user's own may run from 0 to 1, and `max_drop` is in its unit.
        point = Task.whole_drop(task, whole.dense_metric) / 100
        parts = score_parts(tallies)
        parts = [part if part.metric_name == task.metric_name else part.in_unit(point) for part in parts]
        return sorted(headline + parts, key=lambda part: (part.samples < FEW_SAMPLES, -part.drop))

    def changes(self) -> list[ChangedAnswer]:
        """In the order of the rows. A row has one for each output that changed."""
        found = self.task.changes(self.ours.own, self.dense.own, self.names.classes)
        if len(self.names.outputs) > 1:
            found = [replace(change, output=change.output or self._scored_name) for change in found]
        found += self.task.other_outputs.changes(self.ours.beside, self.dense.beside)
        return sorted(found, key=lambda change: change.index)

    @property
    def _scored_name(self) -> str:
        return " and ".join(
            self.names.outputs[place] for place in self.task.scored_outputs(len(self.names.outputs))[:2]
        )

    def _headline(self, whole: Comparison) -> PartScore:
        figures = whole.dense_metric, whole.metric, whole.drop, whole.drop_interval, whole.rows, whole.drop_error
        return PartScore(f"output {self._scored_name}", "output", self.task.metric_name, *figures)


_ROW_GROUPS = "rows with the smallest inputs", "rows with the largest inputs"
