"""What a task is: how outputs are scored against labels, and against the dense model's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from prunery.errors import InputError
from pruning.data.batch import Batch
from pruning.data.outputs import Shapes
from pruning.data.preprocessing import Preprocessing
from pruning.data.source import LabelKind, Role, listed
from pruning.data_options import DataOptions
from pruning.tasks.losses import WORST
from pruning.tasks.measures import CHANGED_SHARE, ChangedAnswer, Measures
from pruning.tasks.parts import Tally

Items = Sequence[Any]
Resampler = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Labels:
    """One split's labels as they were saved."""

    title: str
    kind: LabelKind
    names: list[str] | None
    """When labels are names, the values are indices into this list."""
    numbers: list[int] | None
    """The id of each name in the data's own files, such as a COCO category id."""
    chunks: Callable[[], Iterator[np.ndarray]]

    def first(self) -> np.ndarray:
        return next(self.chunks())


@dataclass(frozen=True)
class Evidence:
    """What `Task.configure` is given: a sample batch, the dense model's outputs, the labels and the options."""

    batch: Batch
    outputs: dict[str, Tensor]
    """The dense model's outputs on `batch`, by name."""
    labels: dict[Role, Labels]
    """By split. Either empty, or with at least validation and test."""
    from_text: bool
    """Whether the inputs were tokenised from text, rather than given as arrays."""
    options: DataOptions
    preprocessing: Preprocessing
    run: Callable[[tuple[Tensor, ...]], list[Tensor]]
    warn: Callable[[str], None]
    widths: frozenset[int] | None = None
    """The sizes of the axes of the model's parameters."""
    tokenizer: str | None = None
    """The text of the model's tokenizer.json."""
    sample: Callable[[int, int], tuple[Tensor, np.ndarray | None]] | None = None
    """Runs the model: one output, by its index, on up to so many validation rows, and their saved labels."""
    run_batches: Callable[[], list[tuple[Batch, list[Tensor]]]] | None = None
    fixed_sizes: Mapping[str, Collection[int]] = field(default_factory=dict)
    """By output: the sizes of the axes that do not depend on the input."""

    def dense_batches(self) -> list[tuple[Batch, list[Tensor]]]:
        """Some hundred validation rows, with all of the model's outputs on them."""
        return self.run_batches() if self.run_batches else [(self.batch, list(self.outputs.values()))]

    @property
    def shapes(self) -> Shapes:
        return {name: output.shape for name, output in self.outputs.items()}

    @property
    def output(self) -> int:
        """The index of the output that holds the prediction."""
        names = list(self.outputs)
        if self.options.output is not None:
            if self.options.output not in names:
                detail = f"The model has no output {self.options.output!r}."
                raise InputError("unknown_output", detail, f"Its outputs are {listed(names, 20)}.")
            return names.index(self.options.output)
        real = [name for name in names if self.outputs[name].is_floating_point() and self.outputs[name].ndim]
        if not real:
            detail = "No output of the model holds scores or real values, so nothing can guide the repair."
            raise InputError("no_scores", detail, "Export the model without its final argmax or threshold.")
        return names.index(next((name for name in ("logits", "out", "sentence_embedding") if name in real), real[0]))

    @property
    def prediction(self) -> Tensor:
        return list(self.outputs.values())[self.output]


@dataclass(frozen=True)
class Task(ABC):
    """A subclass is a frozen dataclass whose fields are JSON values: they are stored with the decoded data."""

    name: ClassVar[str]
    metric_name: ClassVar[str]
    higher_is_better: ClassVar[bool] = True
    always_uses_labels: ClassVar[bool] = False
    """Whether every fine-tune adds `label_loss`, whatever its recipe says."""
    needs: ClassVar[str] = "other outputs or labels"
    """Completes "The task needs ..."."""
    resamples: ClassVar[int] = 200
    scores_against_dense: ClassVar[bool] = False
    """Whether the dense model's outputs stand in for labels, so that no candidate can score better than it."""
    predicts_next_token: ClassVar[bool] = False

    beside: list[dict[str, Any]] = field(default_factory=list, kw_only=True)
    """How the outputs that the task does not score are compared with the dense model's. The job fills this in."""
    beside_weight: float = field(default=1, kw_only=True)
    """The task's own divergence for an error as large as the outputs' variance."""

    @classmethod
    @abstractmethod
    def configure(cls, evidence: Evidence) -> Self | None:
        """The task for this model and data, or None if they are not of its kind. InputError for faulty labels."""

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor | None:
        """A batch's saved labels, in the form that `collect` wants."""
        return torch.from_numpy(labels)

    @abstractmethod
    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        """How far the outputs are from the dense model's: differentiable, and without labels."""

    def whole_divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        """With the outputs that the task does not score. The search and fine-tuning go by this."""
        own = self.divergence(outputs, dense_outputs, batch)
        if not self.beside:
            return own
        return own + self.beside_weight * self.other_outputs.divergence(outputs, dense_outputs, batch)

    @cached_property
    def other_outputs(self) -> Measures:
        return Measures.from_settings(self.beside)

    def scored_outputs(self, count: int) -> list[int]:
        """Those that the metric covers, of a model with so many."""
        output = getattr(self, "output", None)
        return [output] if isinstance(output, int) else list(range(count))

    def label_loss(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor | None:
        """A differentiable loss against `batch.target`, which fine-tuning may add to the divergence."""
        return None

    @abstractmethod
    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        """One small item for each sample, on the CPU."""

    def by_sample(self, items: Items, dense_items: Items) -> tuple[Items, Items]:
        """What the metric and its interval take, where several rows make one sample."""
        return items, dense_items

    @abstractmethod
    def metric(self, items: Items, dense_items: Items) -> float: ...

    def other_metrics(self, items: Items, dense_items: Items) -> dict[str, float]:
        """By name. They are reported beside the metric, and decide nothing."""
        return {}

    def tallies(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[Tally]:
        """The classes and columns that are also scored alone."""
        return []

    def row_tallies(self, items: Items, dense_items: Items) -> list[Tally]:
        """Scores with one part and an entry for each row, from which groups of rows are scored alone."""
        return []

    def changes(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[ChangedAnswer]:
        """The rows whose answer is no longer the dense model's. By default, those whose own score has moved."""
        found = []
        for tally in self.row_tallies(items, dense_items):
            before, after, name = tally.score(tally.dense), tally.score(tally.ours), tally.metric_name
            moved = np.flatnonzero(np.abs(tally.drop(before, after)) > CHANGED_SHARE * tally.whole_drop).tolist()
            found += [ChangedAnswer(row, f"{name} {before[row]:.4g}", f"{name} {after[row]:.4g}") for row in moved]
        return found

    def predicted_classes(self, outputs: Sequence[Tensor], batch: Batch) -> list[set[Hashable]]:
        """Those that each row is given, so that rows of a rare one can be trained on more often."""
        return [set() for _ in range(len(batch.inputs[0]))]

    def all_predicted_classes(self, outputs: Sequence[Tensor], batch: Batch) -> list[set[Hashable]]:
        """With those of the outputs that the task does not score."""
        own, others = self.predicted_classes(outputs, batch), self.other_outputs.predicted_classes(outputs, batch)
        return [mine | more for mine, more in zip(own, others, strict=True)]

    def resampler(self, items: Items, dense_items: Items) -> Resampler:
        """Maps [resamples, samples], how often each sample was drawn, to the metric of each resample."""

        def score(counts: np.ndarray) -> float:
            drawn = np.repeat(np.arange(len(items)), counts).tolist()
            return self.metric([items[i] for i in drawn], [dense_items[i] for i in drawn])

        return lambda draws: np.array([score(counts) for counts in draws])

    def drop(self, dense_metric: float, metric: float) -> float:
        """The loss in points where higher is better, else the error's increase in percent."""
        if self.higher_is_better:
            return dense_metric - metric
        return min(100 * (metric - dense_metric) / max(dense_metric, 1 / WORST), WORST)

    def whole_drop(self, dense_metric: float) -> float:
        """The drop on a sample that fails outright: all of its points, or twice the error."""
        if not self.higher_is_better:
            return 100.0
        # A metric of the user's own may go from 0 to 1, have no limit, or be an error with its sign turned.
        if dense_metric < 0:
            return -dense_metric
        return 1.0 if 0 < dense_metric <= 1 else max(100.0, dense_metric)

    def check_dense(self, dense_items: Items) -> None:  # noqa: B027 (a task need not know what chance is)
        """Raise InputError if the dense model does no better than guessing."""


@dataclass(frozen=True)
class SummedTask(Task):
    """A task whose metric follows from sums over the samples, which makes resampling it one matrix product."""

    resamples: ClassVar[int] = 2000

    def statistics(self, items: Items, dense_items: Items) -> np.ndarray:
        """The values to sum, as [samples, statistics]."""
        return np.asarray(items, np.float64).reshape(len(items), -1)

    @abstractmethod
    def score(self, totals: np.ndarray) -> np.ndarray:
        """The metric, from `statistics` summed over the samples: [..., statistics] to [...]."""

    def metric(self, items: Items, dense_items: Items) -> float:
        return float(self.score(self.statistics(items, dense_items).sum(0)))

    def row_tallies(self, items: Items, dense_items: Items) -> list[Tally]:
        ours, dense = self.statistics(items, dense_items), self.statistics(dense_items, dense_items)
        tally = Tally(
            "rows",
            self.metric_name,
            [""],
            np.zeros(len(items), int),
            ours,
            dense,
            self.score,
            np.vectorize(self.drop, [float]),
            can_gain=not self.scores_against_dense,
            whole_drop=self.whole_drop(float(self.score(dense.sum(0)))),
            is_error=not self.higher_is_better,
        )
        return [tally]


def near_chance(score: str, likely: str) -> InputError:
    return InputError(
        "dense_near_chance",
        f"The dense model scores {score}, so the data does not match it. {likely}",
        "Check the labels (label_map) and the preprocessing (size, mean, std). "
        "To prune without the labels, set the task to agreement.",
    )
