"""Connectionist temporal classification (Graves et al. 2006): scores for each frame, and fewer labels than frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prunery.errors import InputError
from pruning.data.batch import Batch
from pruning.data.source import NO_LABEL
from pruning.tasks.base import Evidence, Items, SummedTask, near_chance
from pruning.tasks.label_mapping import is_whole
from pruning.tasks.losses import are_probabilities, as_logits, finite_logits, softened_kl
from pruning.tasks.registry import task

TEMPERATURE = 2.0
_SAMPLE_ROWS = 32
_MOST_ERRORS = 0.8
"""As a share of the errors against the labels of other rows. A model that makes more does not read these labels."""


@task(rank=60)
@dataclass(frozen=True)
class Ctc(SummedTask):
    """The edit distance between the greedy decoding and the labels, per 100 labels."""

    name = "ctc"
    metric_name = "label error rate"
    higher_is_better = False
    needs = "class scores for each frame, and a row of class numbers for each sample"

    output: int
    axis: int
    """The output's axis of classes: 1 or 2."""
    blank: int
    padding: int
    """Fills up rows of labels, as any negative number and the blank do."""
    probabilities: bool

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        splits = evidence.labels.values()
        if evidence.prediction.ndim != 3 or not splits or evidence.sample is None:
            return None
        if any(each.kind != "values" or each.names is not None or each.first().ndim != 2 for each in splits):
            return None
        scores, labels = evidence.sample(evidence.output, _SAMPLE_ROWS)
        if labels is None or not is_whole(labels):
            return None
        readings = [
            (found, found._items(scores, found.targets(labels, None)))
            for found in cls._conventions(evidence.output, scores, labels)
        ]
        if not readings:
            return None
        found, items = min(readings, key=lambda reading: reading[0].metric(reading[1], reading[1]))
        # Other labels have this shape too, so only the model's reading them shows that they are meant for CTC.
        if evidence.options.task is None and not _beats_chance(items):
            return None
        for each in splits:
            if (most := max(int(found.targets(chunk, None).max()) for chunk in each.chunks())) >= scores.shape[
                found.axis
            ]:
                detail = f"{each.title} has the label {most}, but the model has {scores.shape[found.axis]} classes."
                raise InputError("label_range", detail, "Number the labels as the model does, and pad rows with -1.")
        return found

    @classmethod
    def _conventions(cls, output: int, scores: Tensor, labels: np.ndarray) -> list[Self]:
        """The blank is the first class, the last, or the commonest. Padding, if any, is the commonest last label."""
        ends, counts = np.unique(labels[:, -1], return_counts=True)
        found = []
        for axis in (2, 1):
            plain = cls(output, axis, 0, NO_LABEL, are_probabilities(scores, axis))
            for blank in sorted({0, scores.shape[axis] - 1, int(scores.argmax(axis).flatten().mode().values)}):
                found += [replace(plain, blank=blank, padding=pad) for pad in (NO_LABEL, int(ends[counts.argmax()]))]
        return [each for each in found if each._leaves_no_gaps(labels)]

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor:
        return torch.from_numpy(np.where(self._is_padding(labels), NO_LABEL, labels).astype(np.int64))

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        ours, dense = (self._logits(each[self.output]) for each in (outputs, dense_outputs))
        return softened_kl(ours, dense, TEMPERATURE).mean()

    def label_loss(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor | None:
        if batch.target is None:
            return None
        scores = finite_logits(self._logits(outputs[self.output])).log_softmax(2).transpose(0, 1)
        frames, lengths = [len(scores)] * len(batch.target), (batch.target != NO_LABEL).sum(1).tolist()
        return F.ctc_loss(scores, batch.target.clamp_min(0), frames, lengths, self.blank, zero_infinity=True)  # type: ignore[arg-type]

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        assert batch.target is not None
        return self._items(outputs[self.output], batch.target)

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        return np.array([(edit_distance(read, labels), len(labels)) for read, labels in items], np.float64)

    def score(self, totals: np.ndarray) -> np.ndarray:
        return 100 * totals[..., 0] / np.maximum(totals[..., 1], 1)

    def drop(self, dense_metric: float, metric: float) -> float:
        """Of at least one point, since a dense model may get every label right."""
        return 100 * (metric - dense_metric) / max(dense_metric, 1)

    def check_dense(self, dense_items: Items) -> None:
        if len({tuple(labels) for _, labels in dense_items}) > 1 and not _beats_chance(dense_items):
            score = f"a label error rate of {self.metric(dense_items, dense_items):.1f}, as on the labels of other rows"
            raise near_chance(score, "Probably the labels number the alphabet otherwise, or belong to other rows.")

    def _logits(self, scores: Tensor) -> Tensor:
        """[rows, frames, classes]."""
        return as_logits(scores.movedim(self.axis, 2), self.probabilities)

    def _items(self, scores: Tensor, targets: Tensor) -> list[tuple[list[int], list[int]]]:
        """For each row, what the model reads and its labels."""
        paths = (path.unique_consecutive() for path in scores.argmax(self.axis).cpu())
        pairs = zip(paths, targets.cpu(), strict=True)
        return [(path[path != self.blank].tolist(), row[row != NO_LABEL].tolist()) for path, row in pairs]

    def _is_padding(self, labels: np.ndarray) -> np.ndarray:
        return (labels < 0) | (labels == self.blank) | (labels == self.padding)

    def _leaves_no_gaps(self, labels: np.ndarray) -> bool:
        """A value that stands before a label is a label too, and neither the blank nor padding."""
        padded = self._is_padding(labels)
        return not (padded[:, :-1] & ~padded[:, 1:]).any() and not padded.all()


def edit_distance(first: Sequence[int], second: Sequence[int]) -> int:
    """Levenshtein's, a row of the table at a time."""
    steps, others = np.arange(len(second) + 1), np.array(second)
    row = steps
    for label in first:
        row = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (others != label))])
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])


def _beats_chance(items: Items) -> bool:
    # Shuffled, since neighbours may have the same labels.
    order = np.random.default_rng(0).permutation(len(items))
    chance = sum(edit_distance(items[row][0], items[order[at - 1]][1]) for at, row in enumerate(order))
    return sum(edit_distance(read, labels) for read, labels in items) < _MOST_ERRORS * chance
