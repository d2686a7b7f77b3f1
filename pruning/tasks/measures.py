"""Comparing a model's outputs with the dense model's, without labels. Each output, column and row has its own scale."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field, TypeAdapter
from torch import Tensor

from pruning.data.batch import Batch
from pruning.tasks.losses import WORST, as_logits, constants_on, softened_kl
from pruning.tasks.parts import Tally, class_tally, share_right

CHANGED_SHARE = 0.05
"""A row of numbers has changed if its error is over this share of their variance."""
CLASS_TEMPERATURE = 4.0
_VALUES_KEPT = 1024
"""Of each row and output. More would cost memory, and hardly narrow the intervals."""
_MOST_CLASSES = 4096
"""An integer output with more distinct values holds counts or indices."""
_SILENT = 1e-12
"""A row whose level is below this share of the usual one is constant, and so has no scale of its own."""
_VALUES_SHOWN = 4


@dataclass(frozen=True)
class ChangedAnswer:
    index: int
    """Among the rows scored."""
    dense: str
    pruned: str
    label: str | None = None
    output: str | None = None


class Numbers(BaseModel):
    """Real values, scored by R²."""

    kind: Literal["numbers"] = "numbers"
    output: int
    name: str
    axis: int | None = None
    """That of the columns or channels. None if all values share one scale."""
    centres: list[float] = [0]
    scales: list[float]
    slack: list[float] = [0]
    """For a column that hardly varies and borrows its scale: the share of that variance which it lacks."""
    levels: Literal["spread", "size"] | None = None
    """Where some rows are far smaller than others: whether a row's scale is taken about its own mean, or about zero."""

    @property
    def width(self) -> int:
        return 4 * len(self.scales)

    def column_names(self) -> list[str]:
        return [f"output {self.name_of(column)}" for column in range(len(self.scales))]

    def name_of(self, column: int) -> str:
        return f"{self.name}, column {column}" if len(self.scales) > 1 else self.name

    def row_group_names(self) -> tuple[str, str]:
        return f"rows where output {self.name} is smallest", f"rows where output {self.name} is largest"

    def columns(self, values: Tensor) -> Tensor:
        """[rows, columns, values of each]"""
        if self.axis is None:
            return values.reshape(len(values), 1, -1)
        return values.movedim(self.axis, 1).reshape(len(values), len(self.scales), -1)

    def divergence(self, ours: Tensor, dense: Tensor, batch: Batch) -> Tensor:
        ours, dense = (_unmasked(by_row(values, batch)) for values in (ours, dense))
        scales, real = constants_on(ours.device, tuple(self.scales))[:, None], None
        if batch.scored is not None and ours.ndim > 2 and ours.shape[:2] == batch.scored.shape:
            real = self.columns(batch.scored.view(*batch.scored.shape, *[1] * (ours.ndim - 2)).expand_as(ours))

        def mean(values: Tensor) -> Tensor:
            if real is None:
                return values.mean(2, keepdim=True)
            return values.where(real, 0).sum(2, keepdim=True) / real.sum(2, keepdim=True).clamp_min(1)

        errors = mean((self.columns(ours - dense) / scales).square()).mean(1)
        if self.levels is None:
            return errors.mean()
        dense = self.columns(dense) / scales
        level = mean((dense - mean(dense) if self.levels == "spread" else dense).square()).mean(1)
        # The logarithm keeps a few rows that are all but silent from taking over.
        return (errors / level.where(level > _SILENT, 1)).log1p().mean()

    def collect(self, output: Tensor, batch: Batch) -> list[np.ndarray]:
        """[columns, values] for each row."""
        kept = max(_VALUES_KEPT // len(self.scales), 2)
        rows = []
        for block in _real_rows(output, batch):
            values = _unmasked(_sampled(self.columns(block), kept)).nan_to_num(WORST, WORST)
            rows += list(values.cpu().numpy().copy())
        return rows

    def statistics(self, items: Sequence[np.ndarray], dense_items: Sequence[np.ndarray]) -> np.ndarray:
        """For each column: the squared error, and the dense values' squares, sum and count."""
        centres, scales = np.array(self.centres)[:, None], np.array(self.scales)[:, None]
        blocks = []
        for ours, dense in _stacked(items, dense_items):
            errors, count = np.square((ours.astype(float) - dense) / scales).sum(2), dense.shape[2]
            if self.levels is None:
                values = (dense - centres) / scales
                squares, total = np.square(values).sum(2) + count * np.array(self.slack), values.sum(2)
            else:
                spread = row_spread(dense / scales, self.levels)
                spread = np.where(spread.mean(1, keepdims=True) > _SILENT, spread, 1)
                level = spread.mean(1, keepdims=True)
                # A row can lose all of its points, but no more.
                errors /= np.maximum(level, errors.mean(1, keepdims=True) / count)
                squares, total = count * spread / level, np.zeros_like(errors)
            blocks.append(np.stack([errors, squares, total, np.full_like(errors, count)], 2))
        return np.concatenate(blocks).reshape(len(items), -1)

    def score(self, totals: np.ndarray) -> np.ndarray:
        error, squares, total, count = np.moveaxis(totals.reshape(*totals.shape[:-1], -1, 4), -1, 0)
        spread = np.maximum(squares - total**2 / np.maximum(count, 1), 1 / WORST)
        return 100 * np.clip(1 - error / spread, 0, 1).mean(-1)

    def tallies(self, items: Sequence[np.ndarray], dense_items: Sequence[np.ndarray]) -> list[Tally]:
        ours, rows, columns = self.statistics(items, dense_items), len(items), len(self.scales)
        dense = ours * np.tile([0, 1, 1, 1], columns)
        whole = Tally(
            "output", "R²", [f"output {self.name}"], np.zeros(rows, int), ours, dense, self.score, can_gain=False
        )
        scales, blocks = np.array(self.scales)[:, None], _stacked(items, dense_items)
        sizes = np.concatenate([row_spread(block / scales, self.levels or "size").mean(1) for _, block in blocks])
        found = [whole, *self.row_tally(items, dense_items).by_magnitude(sizes, *self.row_group_names())]
        if columns > 1:
            each = {
                "ours": ours.reshape(-1, 4),
                "dense": dense.reshape(-1, 4),
                "part_of": np.tile(range(columns), rows),
            }
            found.append(replace(whole, kind="column", names=self.column_names(), **each))
        return found

    def row_tally(self, items: Sequence[np.ndarray], dense_items: Sequence[np.ndarray]) -> Tally:
        """Against the variance of all rows: a group that is chosen by its values has hardly any of its own."""
        errors, ones = self._errors(items, dense_items).mean(1), np.ones(len(items))

        def score(totals: np.ndarray) -> np.ndarray:
            return share_right(totals).clip(0)

        ours, dense = np.stack([1 - errors, ones], 1), np.stack([ones, ones], 1)
        return Tally(
            "output", "R²", [f"output {self.name}"], np.zeros(len(items), int), ours, dense, score, can_gain=False
        )

    def changes(self, items: Sequence[np.ndarray], dense_items: Sequence[np.ndarray]) -> list[ChangedAnswer]:
        """Each shows the column that changed most."""
        errors, found = self._errors(items, dense_items), []
        for row in np.flatnonzero(errors.max(1) > CHANGED_SHARE).tolist():
            column = int(errors[row].argmax())
            before, after = shown(dense_items[row][column]), shown(items[row][column])
            found.append(ChangedAnswer(row, before, after, output=self.name_of(column)))
        return found

    def predicted_classes(self, output: Tensor, batch: Batch) -> list[set[Hashable]]:
        return [set() for _ in range(len(batch.inputs[0]))]

    def _errors(self, items: Sequence[np.ndarray], dense_items: Sequence[np.ndarray]) -> np.ndarray:
        """[rows, columns], as shares of each column's variance."""
        error, squares, total, count = np.moveaxis(self.statistics(items, dense_items).reshape(len(items), -1, 4), 2, 0)
        variance = squares.sum(0) / count.sum(0) - (total.sum(0) / count.sum(0)) ** 2
        return error / count / np.maximum(variance, 1 / WORST)


class Choices(BaseModel):
    """Integers, booleans or a row of class scores, scored by the share that stays as it was."""

    kind: Literal["choices"] = "choices"
    output: int
    name: str
    scale: float | None = None
    """For class scores: half the divergence between two unrelated rows, as a variance is."""
    probabilities: bool = False

    @property
    def width(self) -> int:
        return 2

    def divergence(self, ours: Tensor, dense: Tensor, batch: Batch) -> Tensor:
        if self.scale is None:
            return (ours != dense).float().mean()
        logits, dense_logits = (as_logits(scores.flatten(1), self.probabilities) for scores in (ours, dense))
        return softened_kl(logits, dense_logits, CLASS_TEMPERATURE).mean() / self.scale

    def collect(self, output: Tensor, batch: Batch) -> list[np.ndarray]:
        choices = output if self.scale is None else output.flatten(1).argmax(1)
        blocks = (_sampled(block.reshape(len(block), -1), _VALUES_KEPT) for block in _real_rows(choices, batch, 2))
        return [row for block in blocks for row in block.long().cpu().numpy().copy()]

    def statistics(self, items: Sequence[np.ndarray], dense_items: Sequence[np.ndarray]) -> np.ndarray:
        same = np.concatenate([(ours == dense).sum(1) for ours, dense in _stacked(items, dense_items)])
        return np.stack([same, list(map(len, dense_items))], 1).astype(float)

    def score(self, totals: np.ndarray) -> np.ndarray:
        return share_right(totals)

    def tallies(self, items: Sequence[np.ndarray], dense_items: Sequence[np.ndarray]) -> list[Tally]:
        whole = self.row_tally(items, dense_items)
        ours, dense = np.concatenate(items), np.concatenate(dense_items)
        values, classes = np.unique(dense, return_inverse=True)
        if not 1 < len(values) <= _MOST_CLASSES:
            return [whole]
        rows = np.repeat(np.arange(len(items)), list(map(len, items)))
        pairs, entry, count = np.unique(rows * len(values) + classes, return_inverse=True, return_counts=True)
        kept, all_kept = np.stack([np.bincount(entry, ours == dense), count], 1), np.stack([count, count], 1)

        def name(value: int) -> str:
            return f"{value} of output {self.name}"

        return [whole, class_tally("agreement", values[pairs % len(values)], kept, all_kept, name, can_gain=False)]

    def row_tally(self, items: Sequence[np.ndarray], dense_items: Sequence[np.ndarray]) -> Tally:
        ours, names = self.statistics(items, dense_items), [f"output {self.name}"]
        return Tally("output", "agreement", names, np.zeros(len(items), int), ours, ours[:, [1, 1]], can_gain=False)

    def changes(self, items: Sequence[np.ndarray], dense_items: Sequence[np.ndarray]) -> list[ChangedAnswer]:
        """Each shows the values that changed."""
        same, count = self.statistics(items, dense_items).T
        pairs = ((row, items[row], dense_items[row]) for row in np.flatnonzero(same < count).tolist())
        return [
            ChangedAnswer(row, shown(dense[ours != dense]), shown(ours[ours != dense]), output=self.name)
            for row, ours, dense in pairs
        ]

    def predicted_classes(self, output: Tensor, batch: Batch) -> list[set[Hashable]]:
        return [{(self.name, value) for value in row.tolist()} for row in self.collect(output, batch)]


Measure = Annotated[Numbers | Choices, Field(discriminator="kind")]
_MEASURES = TypeAdapter(list[Measure])


@dataclass(frozen=True)
class Measures:
    """Several outputs, which count alike. A row's item is a tuple with each one's values."""

    each: list[Measure]

    @classmethod
    def from_settings(cls, settings: Sequence[dict[str, Any]]) -> "Measures":
        return cls(_MEASURES.validate_python(settings))

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        pairs = ((measure, outputs[measure.output], dense_outputs[measure.output]) for measure in self.each)
        return torch.stack([measure.divergence(ours, dense, batch) for measure, ours, dense in pairs]).mean()

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        collected = (measure.collect(outputs[measure.output].detach(), batch) for measure in self.each)
        return list(zip(*collected, strict=True))

    def statistics(self, items: Sequence[Any], dense_items: Sequence[Any]) -> np.ndarray:
        return np.hstack([measure.statistics(*own) for measure, *own in self.apart(items, dense_items)])

    def score(self, totals: np.ndarray) -> np.ndarray:
        own = np.split(totals, np.cumsum([measure.width for measure in self.each])[:-1], -1)
        return np.mean([measure.score(sums) for measure, sums in zip(self.each, own, strict=True)], 0)

    def tallies(self, items: Sequence[Any], dense_items: Sequence[Any]) -> list[Tally]:
        return [tally for measure, *own in self.apart(items, dense_items) for tally in measure.tallies(*own)]

    def row_tallies(self, items: Sequence[Any], dense_items: Sequence[Any]) -> list[Tally]:
        return [measure.row_tally(*own) for measure, *own in self.apart(items, dense_items)]

    def changes(self, items: Sequence[Any], dense_items: Sequence[Any]) -> list[ChangedAnswer]:
        return [change for measure, *own in self.apart(items, dense_items) for change in measure.changes(*own)]

    def predicted_classes(self, outputs: Sequence[Tensor], batch: Batch) -> list[set[Hashable]]:
        found = [measure.predicted_classes(outputs[measure.output], batch) for measure in self.each]
        return [set().union(*(own[row] for own in found)) for row in range(len(batch.inputs[0]))]

    def apart(self, items: Sequence[Any], dense_items: Sequence[Any]) -> Iterator[tuple[Measure, Any, Any]]:
        for place, measure in enumerate(self.each):
            yield measure, [item[place] for item in items], [item[place] for item in dense_items]


def by_row(output: Tensor, batch: Batch) -> Tensor:
    """An output that has no row for each sample, such as a loss, counts for every sample."""
    rows = len(batch.inputs[0])
    return output if output.shape[:1] == (rows,) else output.expand(rows, *output.shape)


def row_spread(values: np.ndarray, levels: Literal["spread", "size"]) -> np.ndarray:
    """[rows, columns], from [rows, columns, values]."""
    return values.var(2) if levels == "spread" else np.square(values).mean(2)


def shown(values: np.ndarray) -> str:
    first = ", ".join(
        f"{value:.6g}" if isinstance(value, float) else str(value) for value in values[:_VALUES_SHOWN].tolist()
    )
    return first + ", …" * (len(values) > _VALUES_SHOWN)


def _real_rows(output: Tensor, batch: Batch, least_axes: int = 3) -> list[Tensor]:
    """The rows in blocks of one shape, without padded tokens."""
    output, mask = by_row(output, batch), batch.scored
    if mask is None or output.ndim < least_axes or output.shape[:2] != mask.shape:
        return [output]
    return [row[real][None] for row, real in zip(output, mask.to(output.device), strict=True)]


def _sampled(values: Tensor, count: int) -> Tensor:
    """Along the last axis. A golden-ratio sequence is even, and unlike a stride cannot alias with a row length."""
    if (length := values.shape[-1]) <= count:
        return values
    places = torch.arange(count, dtype=torch.float64) * 0.6180339887498949 % 1 * length
    return values[..., places.long().to(values.device)]


def _stacked(items: Sequence[np.ndarray], dense_items: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Consecutive rows of one shape at a time."""
    for _, pairs in itertools.groupby(zip(items, dense_items, strict=True), lambda pair: pair[1].shape):
        ours, dense = zip(*pairs, strict=True)
        yield np.array(ours), np.array(dense)


def _unmasked(values: Tensor) -> Tensor:
    """-inf marks a choice that the model rules out, and is no value to reproduce."""
    return values.float().masked_fill(values.isneginf(), 0)
