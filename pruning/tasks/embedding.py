"""A vector for each sample, scored by the neighbours that it keeps, or by how well it ranks scored pairs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import Tensor

from pruning.data.batch import Batch
from pruning.data.outputs import is_embedding_width, named_embedding, row_width
from pruning.tasks.base import Evidence, Items, Resampler, SummedTask, Task, near_chance
from pruning.tasks.label_mapping import is_whole
from pruning.tasks.neighbours import neighbour_recall, precision_at_one
from pruning.tasks.output_kinds import are_class_scores, has_unit_length, is_signal
from pruning.tasks.registry import task


@dataclass(frozen=True)
class Vectors(Task):
    """The base of tasks whose model gives an embedding, which is compared by its cosine."""

    output: int

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        """The squared distance, as a share of the dense vector's squared length."""
        ours, dense = self._vectors(outputs, batch), self._vectors(dense_outputs, batch)
        return ((ours - dense).square().sum(1) / dense.square().sum(1).clamp_min(1e-12)).mean()

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        """Each sample's direction, and its label if it has one."""
        directions = F.normalize(self._vectors(outputs, batch).detach()).nan_to_num(0, 0, 0).cpu().numpy()
        labels = [None] * len(directions) if batch.target is None else batch.target.tolist()
        return list(zip(directions, labels, strict=True))

    def _vectors(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        values = outputs[self.output].float()
        if values.ndim != 3:
            return values.flatten(1)
        if batch.mask is None or batch.mask.shape != values.shape[:2]:
            return values.flatten(1) if row_width(values.shape) else values.mean(1)
        return (values * batch.mask[..., None]).sum(1) / batch.mask.sum(1, keepdim=True).clamp_min(1)


def _directions(items: Items) -> np.ndarray:
    return np.stack([direction for direction, _ in items])


def vector_output(evidence: Evidence) -> int | None:
    """A backbone gives its pooled vector after its features. That of a text model is trained for another purpose."""
    names, shape = list(evidence.outputs), evidence.prediction.shape
    if evidence.options.output is None and (evidence.options.task or not row_width(shape)):
        is_text = not evidence.batch.inputs[0].is_floating_point()
        name = named_embedding(evidence.shapes) or (None if is_text else "pooler_output")
        if name in names and (evidence.options.task or "logits" not in names):
            return names.index(name)
    if evidence.options.task and len(shape) == 3 and not row_width(shape):
        evidence.warn(f"The model does not pool {names[evidence.output]!r}, so its mean over the tokens is scored.")
        return evidence.output
    return evidence.output if (row_width(shape) or 0) > 1 else None


@task(rank=22)
@dataclass(frozen=True)
class Embedding(Vectors, SummedTask):
    """The share of each sample's nearest neighbours under the dense model that it still has."""

    name = "embedding"
    metric_name = "neighbour recall"
    needs = "an output with one vector for each sample"
    scores_against_dense = True

    has_classes: bool = False

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        if (output := vector_output(evidence)) is None:
            return None
        classes = _classes(evidence)
        if not evidence.options.task and ((evidence.labels and not classes) or not _embeds(evidence, output, classes)):
            return None
        return cls(output, bool(classes))

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor | None:
        return torch.from_numpy(labels).flatten() if self.has_classes else None

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        ones = np.ones(len(items))
        recall = ones if items is dense_items else self._recall(_directions(items), _directions(dense_items))
        return np.stack([recall, ones], 1)

    def _recall(self, vectors: np.ndarray, dense_vectors: np.ndarray) -> np.ndarray:
        return neighbour_recall(vectors, vectors, dense_vectors)

    def score(self, totals: np.ndarray) -> np.ndarray:
        return 100 * totals[..., 0] / totals[..., 1]

    def other_metrics(self, items: Items, dense_items: Items) -> dict[str, float]:
        found = {OldIndex.metric_name: OldIndex(self.output).metric(items, dense_items)}
        if self.has_classes:
            found["precision at 1"] = 100 * precision_at_one(
                _directions(items), np.array([label for _, label in items])
            )
        return found


@task(rank=99)
@dataclass(frozen=True)
class OldIndex(Embedding):
    """The same share, when only the queries are embedded again and the index still holds the dense model's vectors."""

    name = "old-index"
    metric_name = "old index recall"

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        return cls(output) if evidence.options.task and (output := vector_output(evidence)) is not None else None

    def other_metrics(self, items: Items, dense_items: Items) -> dict[str, float]:
        return {Embedding.metric_name: Embedding(self.output).metric(items, dense_items)}

    def _recall(self, vectors: np.ndarray, dense_vectors: np.ndarray) -> np.ndarray:
        return neighbour_recall(vectors, dense_vectors, dense_vectors)


def _classes(evidence: Evidence) -> int:
    """How many classes the labels have, or 0 if they are something else."""
    found = set[Any]()
    for labels in evidence.labels.values():
        for chunk in labels.chunks():
            if labels.kind != "values" or chunk.size != len(chunk) or not is_whole(chunk):
                return 0
            found.update(labels.names or np.unique(chunk).tolist())
    return len(found)


def _embeds(evidence: Evidence, output: int, classes: int) -> bool:
    name, vectors = list(evidence.outputs.items())[output]
    width = vectors[0].numel()
    if output != evidence.output or "embed" in name or name == "pooler_output":
        return True
    if not has_unit_length(vectors):
        is_alone = len(evidence.outputs) == 1 or evidence.options.output is not None
        # Labels that fill most of the row are its classes, however badly the model predicts them.
        if not is_alone or not is_embedding_width(width) or width / 2 < classes <= width or is_signal(evidence, width):
            return False
    if are_class_scores(evidence, width):
        return False
    if not has_unit_length(vectors):
        remedy = "give label_map" if classes else "set the task to agreement"
        evidence.warn(f"The model's {width:,} outputs were taken for an embedding. If they are class scores, {remedy}.")
    return True


@task(rank=21)
@dataclass(frozen=True)
class Similarity(Vectors):
    """Spearman's correlation of each pair's cosine with its score. Each text is a sample."""

    name = "similarity"
    metric_name = "Spearman"
    needs = "an output with one vector for each text, and pairs of texts with a score"

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        if not evidence.labels or any(labels.kind != "pairs" for labels in evidence.labels.values()):
            return None
        return None if (output := vector_output(evidence)) is None else cls(output)

    def metric(self, items: Items, dense_items: Items) -> float:
        return _spearman(_pairs(items)[1])

    def other_metrics(self, items: Items, dense_items: Items) -> dict[str, float]:
        return {kind.metric_name: kind(self.output).metric(items, dense_items) for kind in (Embedding, OldIndex)}

    def resampler(self, items: Items, dense_items: Items) -> Resampler:
        """A pair is drawn as often as its first text."""
        firsts, pairs = _pairs(items)
        return lambda draws: np.array([_spearman(np.repeat(pairs, counts[firsts], 0)) for counts in draws])

    def whole_drop(self, dense_metric: float) -> float:
        """A text that fails takes its pair with it."""
        return 200.0

    def check_dense(self, dense_items: Items) -> None:
        """By chance, the correlation of n pairs has a standard deviation of 1 / sqrt(n)."""
        if (score := self.metric(dense_items, dense_items)) < min(30, 200 / math.sqrt(len(dense_items) / 2)):
            likely = "Probably the scores belong to other rows, or are distances and not similarities."
            raise near_chance(f"a Spearman correlation of {score:.1f}", likely)


def _pairs(items: Items) -> tuple[list[int], np.ndarray]:
    """The place of each whole pair's first text, and its cosine and score."""
    places = defaultdict(list)
    for place, (_, (pair, _)) in enumerate(items):
        places[pair].append(place)
    whole = [both for both in places.values() if len(both) == 2]
    rows = [(items[first][0] @ items[second][0], items[first][1][1]) for first, second in whole]
    return [first for first, _ in whole], np.array(rows).reshape(-1, 2)


def _spearman(pairs: np.ndarray) -> float:
    varies = len(pairs) > 1 and np.ptp(pairs, axis=0).all()
    return 100 * float(spearmanr(pairs[:, 0], pairs[:, 1]).statistic) if varies else 0.0
