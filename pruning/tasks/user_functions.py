"""Scoring and fine-tuning with the metric and loss that the caller of `prunery.prune` holds."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from prunery._functions import TASK_PREFIX, call
from prunery._torch_internals import pytree
from prunery.errors import InputError
from pruning.data.batch import Batch
from pruning.data.dataset import Dataset
from pruning.data_options import DataOptions
from pruning.graph.network import Network, Signature
from pruning.tasks.agreement import OutputAgreement
from pruning.tasks.base import WORST, Evidence, Items, Resampler, Task
from pruning.tasks.measures import ChangedAnswer
from pruning.tasks.parts import Tally
from pruning.tasks.registry import choose_task
from pruning.tasks.sequences import SequenceTask

_PADDED_TARGET = -100
"""What torch's losses ignore."""
_MOST_OUTPUT_BYTES = 10**9
"""Several copies are alive while the metric is resampled."""


class UserFunctions(BaseModel):
    """How to reach and call them. This is stored with the job; the functions never are."""

    key: str
    metric: str | None
    """The function's name."""
    loss: str | None
    task: str | None
    """The task that the user named. It gives the divergence, and whatever has no function of the user's."""
    layout: str
    leaves: list[Any]
    """With `layout`, the model's result as a pytree. A tensor stands there as its path in `paths`."""
    paths: list[str]
    batch_axes: list[int | None] = []
    """Of each output, where the model has one elsewhere than first. The loss gets them so; the metric, rows first."""
    labels_as_given: bool = True
    """False for names and boxes, which are handed over as the task reads them."""

    @classmethod
    def asked_for(cls, options: DataOptions, signature: Signature) -> Self | None:
        if not (options.task or "").startswith(TASK_PREFIX):
            return None
        key, paths = str(options.task), list(signature.outputs)
        leaves, layout = pytree.tree_flatten(signature.call.nest_outputs(paths))
        axes = (signature.original or signature).batch_axes
        result: dict[str, Any] = {"layout": pytree.treespec_dumps(layout), "leaves": leaves, "paths": paths}
        return cls(key=key, **result, batch_axes=list(axes.outputs) if axes else [], **call(key, "describe"))

    def choose_task(self, evidence: Evidence) -> Task:
        """Labels that no task can read, such as several classes in a row, are for the user's functions to read."""
        splits = evidence.labels.values()
        self.labels_as_given = not evidence.options.label_map and all(
            labels.names is None and labels.kind == "values" for labels in splits
        )
        if self.loss and splits and "train" not in evidence.labels:
            raise InputError("loss_failed", "The training data has no labels for your loss.", "Give labelled data.")
        rows = len(evidence.batch.inputs[0])
        if self.metric and (odd := [path for path, x in evidence.outputs.items() if x.shape[:1] != (rows,)]):
            detail = f"The output {odd[0]} has no row for each sample, so the batches cannot be joined for your metric."
            raise InputError("metric_failed", detail, "Return every output with the batch on its first axis.")
        try:
            return choose_task(evidence)
        except InputError as error:
            if self.task or not self.labels_as_given or not error.code.startswith(("task_", "label_")):
                raise
            return OutputAgreement.of(evidence)

    def added_to(self, task: Task) -> Task:
        functions = self

        # Without a metric it stays the kind of task that it was, with that task's intervals and checks.
        class WithUserLoss(type(task)):  # type: ignore[misc]
            always_uses_labels = True

            def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor | None:
                return functions.targets(task, labels, names)

            def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
                return task.collect(outputs, functions.batch_for(task, batch))

            def label_loss(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
                return functions.loss_of(outputs, batch)

        if self.metric:
            return UserMetric(task, self)
        return WithUserLoss(**{field.name: getattr(task, field.name) for field in fields(task)})

    def targets(self, task: Task, labels: np.ndarray, names: list[str] | None) -> Tensor | None:
        if not self.labels_as_given:
            return task.targets(labels, names)
        # Small integers are stored narrower than torch's losses accept.
        return torch.from_numpy(labels.astype(np.int64) if labels.dtype.kind == "i" else labels)

    def batch_for(self, task: Task, batch: Batch) -> Batch:
        """With the targets in the form that `task` wants."""
        if batch.target is None or not self.labels_as_given:
            return batch
        return replace(batch, target=task.targets(batch.target.cpu().numpy(), None)).to(batch.target.device)

    def loss_of(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        """Has the value and the gradient that the user's process computed."""
        if self.batch_axes:
            placed = zip(outputs, self.batch_axes, strict=True)
            outputs = [x[0] if axis is None else x.movedim(0, axis).contiguous() for x, axis in placed]
        value, gradients = call(self.key, "loss", self._nested([x.detach().clone() for x in outputs]), batch.target)
        pairs = [(x, gradient) for x, gradient in zip(outputs, gradients, strict=True) if gradient is not None]
        linear = torch.stack(
            [(x.float().nan_to_num(0, 0, 0) * gradient.to(x.device)).sum() for x, gradient in pairs]
        ).sum()
        return linear - linear.detach() + value.to(linear.device)

    @torch.no_grad()
    def check(self, network: Network, train: Dataset, scored_rows: int) -> None:
        """Now, since the first fine-tune may be minutes away, and running out of memory explains nothing."""
        size = network.signature.fixed_batch or 2
        batch = train.batch(np.arange(size) % len(train)).to(network.device)
        outputs = network(*batch.inputs)
        if self.loss:
            self.loss_of(outputs, batch)
        if self.metric and scored_rows > (most := _MOST_OUTPUT_BYTES * size // sum(x.nbytes for x in outputs)):
            raise InputError(
                "metric_failed",
                f"Your metric gets the outputs of all {scored_rows:,} rows at once, and only {most:,} fit in 1 GB.",
                "Pass validation and test data of at most that many rows, or leave the metric out.",
            )

    def scores(self, items: Items, draws: np.ndarray | None = None) -> np.ndarray:
        """NaN where the metric is undefined."""
        *columns, labels, _ = zip(*items, strict=True)
        outputs = [_stacked(column, 0) for column in columns]
        if any(output.isnan().any() for output in outputs):
            return np.full(1 if draws is None else len(draws), math.nan)
        targets = None if labels[0] is None else _stacked(labels, _PADDED_TARGET)
        return np.array(
            call(self.key, "metric", self._nested(outputs), targets, None if draws is None else torch.tensor(draws))
        )

    def _nested(self, outputs: Sequence[Tensor]) -> Any:
        by_path = dict(zip(self.paths, outputs, strict=True))
        leaves = [by_path.get(leaf, leaf) for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, pytree.treespec_loads(self.layout))


@dataclass(frozen=True)
class UserMetric(Task):
    name = "custom"

    task: Task
    functions: UserFunctions

    def __post_init__(self) -> None:
        vars(self).update(metric_name=self.functions.metric, always_uses_labels=bool(self.functions.loss))
        vars(self).update(beside=self.task.beside, beside_weight=self.task.beside_weight)

    @classmethod
    def configure(cls, evidence: Evidence) -> None:
        """It is never inferred."""

    def targets(self, labels: np.ndarray, names: list[str] | None) -> Tensor | None:
        return self.functions.targets(self.task, labels, names)

    def divergence(self, outputs: Sequence[Tensor], dense_outputs: Sequence[Tensor], batch: Batch) -> Tensor:
        return self.task.divergence(outputs, dense_outputs, batch)

    def label_loss(self, outputs: Sequence[Tensor], batch: Batch) -> Tensor | None:
        if self.functions.loss:
            return self.functions.loss_of(outputs, batch)
        return self.task.label_loss(outputs, self.functions.batch_for(self.task, batch))

    def collect(self, outputs: Sequence[Tensor], batch: Batch) -> list[Any]:
        labels = [None] * len(batch.inputs[0]) if batch.target is None else batch.target.cpu()
        copies = (output.detach().to("cpu", copy=True) for output in outputs)
        # The last is the underlying task's own item, by which the classes and columns are scored.
        own = self.task.collect(outputs, self.functions.batch_for(self.task, batch)) if self._has_parts else labels
        return list(zip(*copies, labels, own, strict=True))

    def scored_outputs(self, count: int) -> list[int]:
        return self.task.scored_outputs(count)

    def tallies(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[Tally]:
        return self.task.tallies(_own(items), _own(dense_items), class_names) if self._has_parts else []

    def row_tallies(self, items: Items, dense_items: Items) -> list[Tally]:
        return self.task.row_tallies(_own(items), _own(dense_items)) if self._has_parts else []

    def changes(self, items: Items, dense_items: Items, class_names: Sequence[str]) -> list[ChangedAnswer]:
        return self.task.changes(_own(items), _own(dense_items), class_names) if self._has_parts else []

    def predicted_classes(self, outputs: Sequence[Tensor], batch: Batch) -> list[set[Hashable]]:
        return self.task.predicted_classes(outputs, batch)

    @property
    def _has_parts(self) -> bool:
        """A metric gets an encoder-decoder's logits, so no text is generated."""
        return not isinstance(self.task, SequenceTask)

    def metric(self, items: Items, dense_items: Items) -> float:
        (score,) = self.functions.scores(items)
        if math.isfinite(score):
            return float(score)
        if dense_items and math.isfinite(self.functions.scores(dense_items)[0]):
            has_nan = any(output.isnan().any() for *outputs, _, _ in items for output in outputs)
            what = (
                "A pruned model's outputs hold NaN" if has_nan else f"Your metric returned {score} for a pruned model"
            )
            detail = f"{what}, though the dense model has a score on the same {len(items):,} rows."
            remedy = "Make the metric return a number for a poor model too, such as one whose outputs are all alike."
            # This raises. It goes through the caller, who is then also told of the trials that were lost to it.
            call(self.functions.key, "report", "metric_failed", detail, "Ask for a milder cut." if has_nan else remedy)
        return -WORST

    def resampler(self, items: Items, dense_items: Items) -> Resampler:
        def resampled(draws: np.ndarray) -> np.ndarray:
            scores = self.functions.scores(items, draws)
            # A resample on which the metric is undefined says nothing, so it counts as the rows themselves.
            return scores if (known := np.isfinite(scores)).all() else np.where(known, scores, self.metric(items, []))

        return resampled

    def check_dense(self, dense_items: Items) -> None:
        if self.metric(dense_items, []) == -WORST:
            detail = f"Your metric is not finite for the dense model on {len(dense_items):,} rows."
            raise InputError("metric_failed", detail, "Check it on the model's own outputs.")


def _own(items: Items) -> list[Any]:
    return [item[-1] for item in items]


def _stacked(rows: Sequence[Tensor], padding: int) -> Tensor:
    """Batches of text differ in length, and those of images may differ in size."""
    if len(shapes := {row.shape for row in rows}) == 1:
        return torch.stack(list(rows))
    stacked = rows[0].new_full((len(rows), *map(max, *shapes)), padding)
    for target, row in zip(stacked, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row
    return stacked
