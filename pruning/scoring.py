"""Scoring a model against the dense one on a fixed set of rows."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.data.dataset import Dataset
from pruning.data.preprocessing import preprocessing_of
from pruning.data_options import DataOptions
from pruning.graph.ledger import Ids
from pruning.graph.network import Network
from pruning.matmul import quick_matmul
from pruning.resources import yield_resources
from pruning.tasks.base import WORST, Task
from pruning.tasks.breakdown import Breakdown, Collected, Names
from pruning.tasks.intervals import Comparison, compare
from pruning.tasks.measure_choice import input_magnitudes
from pruning.tasks.nan_rows import nan_rows, only_nan
from pruning.tasks.parts import PartScore
from pruning.tasks.sequences import SequenceTask

Model = Callable[..., list[Tensor]]
_CACHE_BYTES = 400 * 2**20


@dataclass(frozen=True)
class Rows:
    """Some rows of a dataset, in batches."""

    dataset: Dataset
    chunks: list[Ids]
    fixed_batch: int | None

    @classmethod
    def sample(
        cls, dataset: Dataset, count: int, size: int, fixed_batch: int | None, seed: int, is_scored: bool = False
    ) -> "Rows":
        """Texts of like length share a batch, so that little of it is padding."""
        chosen = (dataset.draw_samples if is_scored else dataset.draw)(count, seed)
        if dataset.lengths is not None:
            chosen = chosen[np.argsort(dataset.lengths[chosen], kind="stable")]
        parts = math.ceil(len(chosen) / (fixed_batch or size))
        return cls(dataset, np.array_split(chosen, parts), fixed_batch)

    def as_served(self, size: int, least: int) -> "Rows":
        """In batches of `size` and in the order of the file, for a model whose answer depends on a row's batch."""
        chosen = np.sort(np.concatenate(self.chunks))
        size, last = max(self.fixed_batch or size, least), 1 if self.fixed_batch else least
        return Rows(self.dataset, np.split(chosen, range(size, len(chosen) - last + 1, size)), self.fixed_batch)

    def unpadded(self) -> "Rows":
        """Only images of one size share a batch. Even masked, padding changes what a convolution sees at the edge."""
        extents, chunks = self.dataset.extents, []
        if extents is None:
            return self
        for chunk in self.chunks:
            sizes = np.unique(extents[chunk], axis=0, return_inverse=True)[1].reshape(-1)
            chunks += [chunk[sizes == size] for size in range(sizes.max() + 1)]
        return Rows(self.dataset, chunks, self.fixed_batch)

    def __len__(self) -> int:
        return sum(map(len, self.chunks))

    def batch(self, position: int, device: torch.device | str) -> Batch:
        """A model with a fixed batch gets a short chunk's rows repeated."""
        chunk = self.chunks[position]
        return self.dataset.batch(np.resize(chunk, self.fixed_batch or len(chunk))).to(device)

    def batches(self, device: torch.device | str) -> Iterator[Batch]:
        return (self.batch(position, device) for position in range(len(self.chunks)))


@dataclass(frozen=True)
class Score:
    comparison: Comparison
    breakdown: Breakdown
    divergence: float = 0
    label_loss: float | None = None

    @cached_property
    def parts(self) -> list[PartScore]:
        return self.breakdown.parts(self.comparison)


class Scorer:
    """Keeps the dense model's outputs while they fit, and computes the rest again each time.

    Rows on which the dense model gives NaN are left out of `rows` when they are first met.
    """

    def __init__(
        self, dense: Model, task: Task, rows: Rows, device: torch.device | str, seed: int, names: Names | None = None
    ) -> None:
        self.task, self.rows = task, replace(rows, chunks=list(rows.chunks))
        self.left_out = 0
        self._dense, self._device, self._seed, self._names = dense, device, seed, names or Names()
        self._outputs: dict[int, list[Tensor]] = {}
        self._latest: dict[int, list[Tensor]] = {}
        self._items: list[Collected] = []
        self._classes: list[set[Hashable]] = []
        self._magnitudes: list[float] = []
        self._cached_bytes, self._has_texts = 0, False

    def batches(self) -> Iterator[Batch]:
        position = 0
        while position < len(self.rows.chunks):
            batch = self.rows.batch(position, self._device)
            if position < len(self._items) or self._admit(position, batch):
                yield batch
                position += 1
        if not position:
            raise only_nan("all the samples that were to be scored")

    def dense_items(self) -> list[Any]:
        return self._dense_collected.own

    def dense_classes(self) -> list[set[Hashable]]:
        """Those that the dense model gives each row."""
        self.dense_items()
        return self._classes

    @cached_property
    def dense_score(self) -> Comparison:
        """Its bound on the drop is that of a candidate which changes no row's score."""
        return compare(self.task, self.dense_items(), self.dense_items(), self._seed)

    @torch.no_grad()
    def score(self, model: Model) -> Score:
        items, divergence, label_losses = Collected(), 0.0, []
        for position, batch in enumerate(self.batches()):
            outputs, count = _call(model, batch), len(self.rows.chunks[position])
            items.extend(self._collect(model, outputs, batch, count, self._items[position].own))
            divergence += self.divergence(outputs, position, batch) * count
            if batch.target is not None and (loss := self.task.label_loss(outputs, batch)) is not None:
                label_losses.append(float(loss.nan_to_num(WORST, WORST)) * count)
        label_loss = sum(label_losses) / len(self.rows) if label_losses else None
        return replace(self._scored(items), divergence=divergence / len(self.rows), label_loss=label_loss)

    @torch.no_grad()
    def compare(self, model: Model) -> Score:
        """Without the divergence, which over a vocabulary takes half as long as the model."""
        items = Collected()
        for position, batch in enumerate(self.batches()):
            count = len(self.rows.chunks[position])
            items.extend(self._collect(model, _call(model, batch), batch, count, self._items[position].own))
        return self._scored(items)

    def _scored(self, items: Collected) -> Score:
        dense, magnitudes = self._dense_collected, np.array(self._magnitudes)
        breakdown = Breakdown(self.task, self._names, items, dense, magnitudes, self._has_texts)
        return Score(compare(self.task, items.own, dense.own, self._seed), breakdown)

    @cached_property
    def _dense_collected(self) -> Collected:
        if len(self._items) < len(self.rows.chunks):
            for _ in self.batches():
                pass
        together = Collected()
        for items in self._items:
            together.extend(items)
        return together

    def unrelated_divergence(self) -> float:
        """Between the dense outputs for two different samples, which gives other divergences a scale."""
        self.dense_items()
        values = []
        for position in range(0, len(self.rows.chunks), max(1, len(self.rows.chunks) // 16)):
            batch = self.rows.batch(position, self._device)
            swapped = [x.roll(1, 0) if x.ndim else x for x in self._dense_outputs(position, batch)]
            values.append(self.divergence(swapped, position, batch))
        return float(np.mean(values))

    def divergence(self, outputs: Sequence[Tensor], position: int, batch: Batch) -> float:
        """`position` is the batch's place in `batches`."""
        value = float(self.task.whole_divergence(outputs, self._dense_outputs(position, batch), batch))
        return max(value, 0.0) if math.isfinite(value) else WORST

    @quick_matmul()
    def _collect(
        self, model: Model, outputs: list[Tensor], batch: Batch, count: int, dense_items: list[Any] | None
    ) -> Collected:
        """Of the first `count` rows. The others only fill a fixed batch."""
        if isinstance(self.task, SequenceTask):
            own = self.task.generate(model, outputs, batch, dense_items)
        else:
            own = self.task.collect(outputs, batch)
        return Collected(own[:count], self.task.other_outputs.collect(outputs, batch)[:count])

    @torch.no_grad()
    def _admit(self, position: int, batch: Batch) -> bool:
        """Score the dense model on a new batch, or else take the rows that it fails on out of `rows`."""
        outputs, chunk = _call(self._dense, batch), self.rows.chunks[position]
        if (failed := nan_rows(outputs, batch)[: len(chunk)]).any():
            self.left_out += int(failed.sum())
            self.rows.chunks[position : position + 1] = [] if failed.all() else [chunk[~failed]]
            return False
        self._items.append(self._collect(self._dense, outputs, batch, len(chunk), None))
        self._classes += self.task.all_predicted_classes(outputs, batch)[: len(chunk)]
        self._magnitudes += input_magnitudes(batch)[: len(chunk)].tolist()
        self._has_texts = batch.mask is not None
        self._latest = {position: outputs}
        if self._cached_bytes < _CACHE_BYTES:
            self._outputs[position] = outputs
            self._cached_bytes += sum(output.nbytes for output in outputs)
        return True

    @torch.no_grad()
    def _dense_outputs(self, position: int, batch: Batch) -> list[Tensor]:
        if position in self._outputs:
            return self._outputs[position]
        if position not in self._latest:
            self._latest = {position: _call(self._dense, batch)}
        return self._latest[position]


def scorer_for(dense: Network, task: Task, rows: Rows, device: str, seed: int, served_batch: int | None) -> Scorer:
    least = dense.signature.least_batch
    rows = rows.as_served(served_batch, least) if served_batch else rows
    names = Names(list(dense.signature.outputs), preprocessing_of(dense.extras, DataOptions()).labels)
    return Scorer(dense, task, rows.unpadded() if least == 1 else rows, device, seed, names)


@quick_matmul()
def _call(model: Model, batch: Batch) -> list[Tensor]:
    yield_resources()
    return model(*(tensor.clone() for tensor in batch.inputs))
