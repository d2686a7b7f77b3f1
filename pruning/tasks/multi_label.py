"""Any number of classes for each sample, scored by the micro-averaged F1."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pruning.data.batch import Batch
from pruning.tasks.base import Evidence, Items, SummedTask, near_chance
from pruning.tasks.classification import class_count
from pruning.tasks.f1 import f1_score
from pruning.tasks.losses import are_probabilities, as_logits, finite_logits, softened_kl
from pruning.tasks.measures import ChangedAnswer
from pruning.tasks.output_kinds import SAMPLE_ROWS
from pruning.tasks.parts import Tally, counted_class_tally, naming
from pruning.tasks.registry import task

TEMPERATURE = 2.0


@task(rank=25)
@dataclass(frozen=True)
class MultiLabel(SummedTask):
    name = "multi-label"
    metric_name = "micro F1"
    needs = "one row of class scores, and a label of 0 or 1 for each class"

    output: int
    probabilities: bool

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        width, several = class_count(evidence.prediction), False
        for labels in evidence.labels.values():
            if labels.kind != "values" or labels.names is not None:
                return None
            for chunk in labels.chunks():
                rows = chunk.reshape(len(chunk), -1)
                if rows.shape[1] != width or width < 2 or not np.isin(rows, (0, 1)).all():
                    return None
                several |= bool((rows.sum(1) != 1).any())
        if not evidence.labels or not (several or evidence.options.task):
            return None
        scores = evidence.sample(evidence.output, SAMPLE_ROWS)[0] if evidence.sample else evidence.prediction
        return cls(evidence.output, are_probabilities(scores[..., None]))

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor:
        return torch.from_numpy(labels).flatten(1).float()

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        """Each class is a yes-or-no question of its own."""
        return softened_kl(self._logits(outputs), self._logits(dense_outputs), TEMPERATURE).mean()

    def label_loss(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor | None:
        if batch.target is None:
            return None
        return F.binary_cross_entropy_with_logits(finite_logits(self._logits(outputs)[..., 0]), batch.target)

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        assert batch.target is not None
        return list(torch.stack([self._logits(outputs)[..., 0].cpu() > 0, batch.target.cpu() > 0], 1).numpy())

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        predicted, true = np.stack(items, 1)
        return np.stack([(predicted & true).sum(1), predicted.sum(1), true.sum(1)], 1).astype(np.float64)

    def score(self, totals: np.ndarray) -> np.ndarray:
        return f1_score(totals)

    def tallies(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[Tally]:
        def counts(side: Items) -> np.ndarray:
            predicted, true = np.stack(side, 1)
            return np.stack([predicted & true, predicted, true], 2)

        return [counted_class_tally("F1", counts(items), counts(dense_items), naming(class_names), f1_score)]

    def changes(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[ChangedAnswer]:
        name, (ours, true), (dense, _) = naming(class_names), np.stack(items, 1), np.stack(dense_items, 1)

        def marked(marks: np.ndarray) -> str:
            return ", ".join(map(name, np.flatnonzero(marks).tolist())) or "none"

        changed = np.flatnonzero((ours != dense).any(1)).tolist()
        return [ChangedAnswer(row, marked(dense[row]), marked(ours[row]), marked(true[row])) for row in changed]

    def predicted_classes(self, outputs: Sequence[Tensor], batch: Batch) -> list[set[Hashable]]:
        return [set(np.flatnonzero(row).tolist()) for row in (self._logits(outputs)[..., 0] > 0).cpu().numpy()]

    def check_dense(self, dense_items: Items) -> None:
        predicted, true = np.stack(dense_items, 1).mean(1)
        chance = float(f1_score(np.array([predicted @ true, predicted.sum(), true.sum()])))
        if (score := self.metric(dense_items, dense_items)) < min(90, chance + 0.05 * (100 - chance)):
            likely = "Probably the classes are in another order, or the preprocessing differs."
            raise near_chance(f"{score:.1f} F1, near chance ({chance:.1f})", likely)

    def _logits(self, outputs: Sequence[Tensor]) -> Tensor:
        """[samples, classes, 1]"""
        return as_logits(outputs[self.output].flatten(1)[..., None], self.probabilities)
