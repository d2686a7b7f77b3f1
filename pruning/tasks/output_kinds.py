"""Whether a row of numbers holds class scores, an embedding or a signal."""

import re
from collections import Counter

import numpy as np
from scipy.stats import binom
from torch import Tensor

from pruning.data.outputs import is_embedding_width, row_width
from pruning.tasks.base import Evidence
from pruning.tasks.losses import are_probabilities, finite_logits

SAMPLE_ROWS = 32
"""More would tell the kinds apart more surely, and delay the job's first lines."""
_LEAST_SIGNAL = 64
"""A shorter output may have the size of the input, or of no layer, by chance."""
_LEAST_UNIT_VECTOR = 8
"""A narrower row may have unit length by chance."""
_MANY_CLASSES = 100
_NOT_CLASSES = re.compile("embed|hidden|pool|feature")


def has_unit_length(rows: Tensor) -> bool:
    """A one-hot row has too, but is no embedding."""
    rows = rows.reshape(len(rows), -1).float()
    is_unit = bool(((rows.norm(dim=1) - 1).abs() < 5e-3).all())
    return is_unit and rows.shape[1] >= _LEAST_UNIT_VECTOR and not are_probabilities(rows)


def is_signal(evidence: Evidence, width: int) -> bool:
    """A waveform is as long as the input, or at least has no layer with a row for each of its samples."""
    if width < _LEAST_SIGNAL or are_probabilities(evidence.prediction.reshape(-1, width)):
        return False
    like_input = any(x.is_floating_point() and x[0].numel() == width for x in evidence.batch.inputs if x.ndim)
    return like_input or (evidence.widths is not None and width not in evidence.widths)


def could_be_class_scores(evidence: Evidence) -> bool:
    """Whether the prediction is one row of several numbers, and nothing shows that they are something else."""
    width, name = row_width(evidence.prediction.shape) or 0, list(evidence.outputs)[evidence.output]
    return width > 1 and not (
        _NOT_CLASSES.search(name) or is_signal(evidence, width) or has_unit_length(evidence.prediction)
    )


def are_class_scores(evidence: Evidence, width: int) -> bool:
    """By what the model or the user says, else by how the output behaves on some rows."""
    options, scores = evidence.options, evidence.prediction.reshape(-1, width).float()
    if "logit" in list(evidence.outputs)[evidence.output] or len(evidence.preprocessing.labels) == width:
        return True
    if options.label_map or options.classes == "present" or any(map(are_probabilities, (scores, scores.exp()))):
        return True
    scores, labels = evidence.sample(evidence.output, SAMPLE_ROWS) if evidence.sample else (scores, None)
    scores = finite_logits(scores.reshape(-1, width))
    if labels is not None and _predicts(scores.argmax(1).tolist(), _numbers(labels, evidence)):
        return True
    is_decisive = bool(scores.softmax(1).amax(1).mean() > (1 + 1 / width) / 2)
    if width >= _MANY_CLASSES:
        return is_decisive and not is_embedding_width(width)
    # Training with a softmax makes one class gain what the others lose, so their sum hardly varies.
    return is_decisive and bool(scores.sum(1).var(correction=0) < scores.var(0, correction=0).sum() / 2)


def _numbers(labels: np.ndarray, evidence: Evidence) -> list[str]:
    names = evidence.labels["validation"].names if evidence.labels else None
    return [names[label] if names else str(label) for label in labels.reshape(len(labels), -1)[:, 0].astype(int)]


def _predicts(best: list[int], labels: list[str]) -> bool:
    """Whether the highest score is at the label more often than by chance."""
    predicted, true = Counter(map(str, best)), Counter(labels)
    hits = sum(str(place) == label for place, label in zip(best, labels, strict=True))
    chance = sum(predicted[label] * count for label, count in true.items()) / len(labels) ** 2
    return 2 * hits >= len(labels) or binom.sf(hits - 1, len(labels), chance) < 0.01
