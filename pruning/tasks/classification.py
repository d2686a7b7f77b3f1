"""One class for each sample, scored by top-1 accuracy."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from prunery.errors import InputError
from pruning.data.batch import Batch
from pruning.data.outputs import row_width
from pruning.tasks.base import Evidence, Items, Labels, SummedTask, near_chance
from pruning.tasks.label_mapping import class_numbers, classes_in_use, is_whole, match_names
from pruning.tasks.losses import are_probabilities, as_logits, finite_logits, indices_on, softened_kl
from pruning.tasks.measures import CLASS_TEMPERATURE, ChangedAnswer
from pruning.tasks.parts import Tally, class_tally, naming
from pruning.tasks.registry import task


@dataclass(frozen=True)
class ClassScores(SummedTask):
    """The base of tasks whose model gives one row of class scores, or a single yes-or-no score, for each sample."""

    output: int
    probabilities: bool
    classes: list[int] | None = None

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        return softened_kl(self._logits(outputs), self._logits(dense_outputs), CLASS_TEMPERATURE).mean()

    def score(self, totals: np.ndarray) -> np.ndarray:
        return 100 * totals[..., 0] / totals[..., 1]

    def predictions(self, outputs: Sequence[Tensor]) -> list[int]:
        logits = self._logits(outputs)
        best = (logits[:, 0] > 0).long() if logits.shape[1] == 1 else logits.argmax(1)
        return [self.classes[place] for place in best.tolist()] if self.classes else best.tolist()

    def predicted_classes(self, outputs: Sequence[Tensor], batch: Batch) -> list[set[Hashable]]:
        return [{number} for number in self.predictions(outputs)]

    def tallies(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[Tally]:
        """A class can be missed, or be drowned in false alarms."""
        ours, dense = self.statistics(items, dense_items), self.statistics(dense_items, dense_items)
        true, name, can_gain = self.true_classes(dense_items), self.naming(class_names), not self.scores_against_dense
        recall = class_tally("recall" if can_gain else "agreement", true, ours, dense, name, can_gain=can_gain)

        given, dense_given = (np.reshape(side, (len(side), -1))[:, 0] for side in (items, dense_items))
        changed = np.flatnonzero(given != dense_given)
        classes = np.concatenate([dense_given, given[changed]])
        ours = np.concatenate([ours * (given == dense_given)[:, None], ours[changed]])
        dense = np.concatenate([dense, np.zeros_like(dense[changed])])
        kept = np.isin(classes, np.intersect1d(true, dense_given))
        entries = classes[kept], ours[kept], dense[kept]
        return [recall, class_tally("precision", *entries, lambda each: f"{name(each)} (precision)", can_gain=can_gain)]

    @abstractmethod
    def true_classes(self, dense_items: Items) -> np.ndarray: ...

    def naming(self, class_names: Sequence[str]) -> Callable[[int], str]:
        return naming(class_names)

    def _logits(self, outputs: Sequence[Tensor]) -> Tensor:
        scores = outputs[self.output]
        logits = as_logits(scores.reshape(len(scores), -1), self.probabilities)
        return logits[:, indices_on(logits.device, tuple(self.classes))] if self.classes else logits


def class_count(scores: Tensor) -> int | None:
    """The width of an output that has one row of scores for each sample."""
    return row_width(scores.shape)


@task(rank=30)
@dataclass(frozen=True)
class Classification(ClassScores):
    name = "classification"
    metric_name = "accuracy"
    needs = "one row of class scores and one label for each sample"

    mapping: dict[str, int] = field(default_factory=dict)

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        width = class_count(evidence.prediction)
        if width is None or not evidence.labels or not _are_classes(evidence, width):
            return None
        scores, classes = evidence.prediction.reshape(-1, width), max(width, 2)
        found = cls(evidence.output, are_probabilities(scores), mapping=match_names(evidence, classes))
        return replace(found, classes=classes_in_use(evidence, classes, found._numbers))

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor:
        return torch.from_numpy(self._numbers(labels, names))

    def label_loss(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor | None:
        if batch.target is None:
            return None
        logits = finite_logits(self._logits(outputs))
        logits = torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits
        # A label outside the scored classes matches no column, and adds nothing.
        is_label = batch.target[:, None] == indices_on(logits.device, tuple(self.classes or range(logits.shape[1])))
        return -(logits.log_softmax(1) * is_label).sum(1).mean()

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        assert batch.target is not None
        return list(zip(self.predictions(outputs), batch.target.tolist(), strict=True))

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        predicted, labels = np.asarray(items).T
        return np.stack([predicted == labels, np.ones(len(items))], 1)

    def true_classes(self, dense_items: Items) -> np.ndarray:
        return np.asarray(dense_items)[:, 1]

    def naming(self, class_names: Sequence[str]) -> Callable[[int], str]:
        return naming(class_names, self.mapping)

    def changes(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[ChangedAnswer]:
        name, pairs = self.naming(class_names), enumerate(zip(items, dense_items, strict=True))
        return [
            ChangedAnswer(row, name(dense), name(ours), name(label))
            for row, ((ours, label), (dense, _)) in pairs
            if ours != dense
        ]

    def check_dense(self, dense_items: Items) -> None:
        count, accuracy = len(dense_items), self.metric(dense_items, dense_items) / 100
        predicted, labels = (Counter(column) for column in zip(*dense_items, strict=True))
        chance = sum(predicted[label] * labels[label] for label in labels) / count**2
        noise = min(2.5 * math.sqrt(chance * (1 - chance) / count), 0.2)
        if accuracy >= 0.9 or accuracy > chance + max(noise, 0.05 * (1 - chance)):
            return
        pairs = Counter(map(tuple, dense_items))
        commonest = {label: (guess, times) for (guess, label), times in reversed(pairs.most_common())}
        if predicted.most_common(1)[0][1] > 0.8 * count:
            likely = "It gives nearly every sample the same class, so the inputs are probably scaled wrongly."
        elif sum(times for _, times in commonest.values()) > 0.6 * count and count >= 5 * len(labels):
            label = labels.most_common(1)[0][0]
            likely = (
                "It tells the classes apart, so the labels are probably numbered in another order: "
                f"it takes label {label} for class {commonest[label][0]}."
            )
        else:
            likely = "Probably the labels belong to other rows, the preprocessing differs, or the model is untrained."
        raise near_chance(f"{100 * accuracy:.1f}%, near chance ({100 * chance:.1f}%)", likely)

    def _numbers(self, labels: np.ndarray, names: list[str] | None) -> np.ndarray:
        rows = labels.reshape(len(labels), -1)
        if rows.shape[1] > 1:
            return class_numbers(rows.argmax(1), None, self.mapping)
        if not is_whole(rows):
            detail = f"Class labels are whole numbers, but the data has {rows[rows != np.round(rows)][:1].tolist()}."
            raise InputError("label_range", detail, "Correct the labels, or set the task to regression.")
        return class_numbers(rows[:, 0], names, self.mapping)


def _are_classes(evidence: Evidence, width: int) -> bool:
    def one_split(labels: Labels) -> bool:
        rows = (first := labels.first()).reshape(len(first), -1)
        if labels.kind != "values":
            return False
        if rows.shape[1] > 1:
            if (
                labels.names is None
                and rows.shape[1] == width
                and (rows >= 0).all()
                and np.allclose(rows.sum(1), 1, atol=1e-2)
            ):
                return True
            if rows.shape[1] == width and np.isin(rows, (0, 1)).all() and evidence.options.task is None:
                detail = f"The rows of labels in {labels.title} are not one-hot: some mark several classes or none."
                raise InputError("label_form", detail, "Give every split labels of the same form.")
            return False
        binary = np.isin(rows, (0, 1)).all() or bool(evidence.options.label_map)
        return labels.names is not None or width > 1 or bool(binary) or evidence.options.task is not None

    return all(map(one_split, evidence.labels.values()))
