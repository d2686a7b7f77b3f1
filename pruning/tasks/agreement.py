"""Scoring without labels: how closely a candidate agrees with the dense model."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor

from pruning.data.batch import Batch
from pruning.tasks.base import Evidence, Items, SummedTask, Task
from pruning.tasks.classification import ClassScores, class_count
from pruning.tasks.losses import are_probabilities
from pruning.tasks.measure_choice import measures_of, outputs_beside
from pruning.tasks.measures import ChangedAnswer, Measures
from pruning.tasks.output_kinds import are_class_scores, could_be_class_scores
from pruning.tasks.parts import Tally
from pruning.tasks.registry import task, task_named
from pruning.tasks.sequences import sequence_agreement


@task(rank=80)
@dataclass(frozen=True)
class Agreement(ClassScores):
    """The share of samples that get the dense model's class."""

    name = "agreement"
    metric_name = "agreement"
    scores_against_dense = True

    @classmethod
    def configure(cls, evidence: Evidence) -> Task | None:  # type: ignore[override]
        if evidence.labels and evidence.options.task is None:
            return None
        if for_generated_text := sequence_agreement(evidence):
            return for_generated_text
        for special in ("detection-agreement", "next-token-agreement"):
            if found := task_named(special).configure(evidence):
                return found
        width, name = class_count(evidence.prediction), list(evidence.outputs)[evidence.output]
        alone = len(evidence.outputs) == 1 or name == "logits" or evidence.options.output is not None
        if width is None or not alone or not could_be_class_scores(evidence):
            return OutputAgreement.of(evidence)
        if evidence.options.task is None and not are_class_scores(evidence, width):
            evidence.warn(
                f"Nothing shows that the model's {width:,} outputs are class scores, so they are compared as numbers. "
                "If they are, set the task to agreement."
            )
            return OutputAgreement.of(evidence)
        return cls(evidence.output, are_probabilities(evidence.prediction.reshape(-1, width)))

    def targets(self, labels: np.ndarray, names: list[str] | None) -> None:
        return None

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        return list(self.predictions(outputs))

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        return np.stack([np.equal(items, dense_items), np.ones(len(items))], 1)

    def true_classes(self, dense_items: Items) -> np.ndarray:
        return np.asarray(dense_items)

    def changes(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[ChangedAnswer]:
        name = self.naming(class_names)
        changed = np.flatnonzero(np.not_equal(items, dense_items)).tolist()
        return [ChangedAnswer(row, name(dense_items[row]), name(items[row])) for row in changed]


@task(rank=90)
@dataclass(frozen=True)
class OutputAgreement(SummedTask):
    """The mean over the outputs: R² for numbers, and the share that is unchanged for classes and integers."""

    name = "output-agreement"
    metric_name = "output agreement"
    scores_against_dense = True

    outputs: list[dict[str, Any]]
    """The fields of each one's `Measure`."""

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        return cls.of(evidence) if evidence.options.task else None

    @classmethod
    def of(cls, evidence: Evidence) -> Self:
        chosen = [evidence.output]
        places = chosen if evidence.options.output is not None else sorted(chosen + outputs_beside(evidence, chosen))
        may_be_classes = len(places) > 1 and evidence.options.task != cls.name
        return cls([each.model_dump() for place in places for each in measures_of(evidence, place, may_be_classes)])

    @cached_property
    def measures(self) -> Measures:
        return Measures.from_settings(self.outputs)

    def scored_outputs(self, count: int) -> list[int]:
        return [measure.output for measure in self.measures.each]

    def targets(self, labels: np.ndarray, names: list[str] | None) -> None:
        return None

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        return self.measures.divergence(outputs, dense_outputs, batch)

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        return self.measures.collect(outputs, batch)

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        return self.measures.statistics(items, dense_items)

    def score(self, totals: np.ndarray) -> np.ndarray:
        return self.measures.score(totals)

    def tallies(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[Tally]:
        return self.measures.tallies(items, dense_items)

    def row_tallies(self, items: Items, dense_items: Items) -> list[Tally]:
        return self.measures.row_tallies(items, dense_items)

    def changes(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[ChangedAnswer]:
        return self.measures.changes(items, dense_items)

    def predicted_classes(self, outputs: Sequence[Tensor], batch: Batch) -> list[set[Hashable]]:
        return self.measures.predicted_classes(outputs, batch)
