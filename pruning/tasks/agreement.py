"""Scoring without labels: how closely a candidate agrees with the dense model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.tasks.base import WORST, Evidence, Items, SummedTask, Task
from pruning.tasks.classification import ClassScores, class_count
from pruning.tasks.losses import are_probabilities, real_tokens, token_mean
from pruning.tasks.output_kinds import are_class_scores, has_unit_length, is_signal
from pruning.tasks.registry import task, task_named
from pruning.tasks.sequences import sequence_agreement

_VALUES_KEPT = 1024
_NOT_CLASSES = re.compile("embed|hidden|pool|feature")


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
        if for_boxes := task_named("detection-agreement").configure(evidence):
            return for_boxes
        width, name = class_count(evidence.prediction), list(evidence.outputs)[evidence.output]
        alone = len(evidence.outputs) == 1 or name == "logits" or evidence.options.output is not None
        if width is None or width < 2 or not alone or _NOT_CLASSES.search(name) or is_signal(evidence, width):
            return OutputAgreement.of(evidence)
        if has_unit_length(evidence.prediction):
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


@task(rank=90)
@dataclass(frozen=True)
class OutputAgreement(SummedTask):
    """The share of the dense outputs' variance that a candidate reproduces, averaged over the outputs."""

    name = "output-agreement"
    metric_name = "output agreement"
    scores_against_dense = True

    variances: list[float]
    """The variance of each dense output, to normalise its error; 0 for an output that is not scored."""

    @classmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        return cls.of(evidence) if evidence.options.task else None

    @classmethod
    def of(cls, evidence: Evidence) -> Self:
        rows, chosen = len(evidence.batch.inputs[0]), evidence.output
        # A sentence-transformers model's other outputs are only steps on the way.
        alone = evidence.options.output is not None or list(evidence.outputs)[chosen] == "sentence_embedding"

        def variance(place: int, output: Tensor) -> float:
            per_sample = output.is_floating_point() and output.shape[:1] == (rows,) and output.numel() > 0
            if place != chosen and (alone or not per_sample):
                return 0
            values = real_tokens(output, evidence.batch.mask).float().nan_to_num(0, 0, 0)
            # The variance of a handful of values is unreliable, so use their mean square.
            spread = values.var(correction=0) if values.numel() >= 16 else values.square().mean()
            return float(spread.clamp(1e-12, WORST))

        return cls([variance(place, output) for place, output in enumerate(evidence.outputs.values())])

    def targets(self, labels: np.ndarray, names: list[str] | None) -> None:
        return None

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        errors = [
            token_mean((_unmasked(ours) - _unmasked(dense)).square(), batch.mask if ours.ndim > 2 else None) / variance
            for ours, dense, variance in zip(outputs, dense_outputs, self.variances, strict=True)
            if variance
        ]
        return torch.stack(errors).mean()

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        scored = [output.detach() for output, variance in zip(outputs, self.variances, strict=True) if variance]
        rows = len(batch.inputs[0])

        def values(output: Tensor, row: int) -> np.ndarray:
            own = output.reshape(rows, -1)[row] if len(output) != rows else output[row : row + 1]
            flat = real_tokens(own, None if batch.mask is None else batch.mask[row : row + 1]).flatten()
            # A golden-ratio sequence samples evenly, and unlike a fixed stride cannot alias with a row length.
            places = torch.arange(_VALUES_KEPT, dtype=torch.float64) * 0.6180339887498949 % 1 * len(flat)
            kept = flat if len(flat) <= _VALUES_KEPT else flat[places.long().to(flat.device)]
            return _unmasked(kept).nan_to_num(WORST, WORST).cpu().numpy().copy()

        return [[values(output, row) for output in scored] for row in range(rows)]

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        def sums(ours: np.ndarray, dense: np.ndarray) -> list[float]:
            dense = dense.astype(np.float64)
            return [np.square(ours - dense).sum(), np.square(dense).sum(), dense.sum(), len(dense)]

        rows = [list(map(sums, ours, dense)) for ours, dense in zip(items, dense_items, strict=True)]
        return np.array(rows).reshape(len(rows), -1)

    def score(self, totals: np.ndarray) -> np.ndarray:
        error, squares, total, count = np.moveaxis(totals.reshape(*totals.shape[:-1], -1, 4), -1, 0)
        spread = np.maximum(squares - total**2 / count, 1 / WORST)
        return 100 * np.clip(1 - error / spread, 0, 1).mean(-1)


def _unmasked(values: Tensor) -> Tensor:
    """-inf marks a choice that the model rules out, and is no value to reproduce."""
    return values.float().masked_fill(values.isneginf(), 0)
