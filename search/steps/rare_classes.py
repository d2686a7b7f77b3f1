"""Repeating the training rows of rare classes, so that calibration, int8 ranges and fine-tuning all see them.

A row's class is the one that the dense model gives it. That needs no labels. And since the choice of rows then depends
on the inputs alone, a fine-tune on the labels does not learn that the class has become common.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from pruning.matmul import quick_matmul
from pruning.resources import yield_resources
from pruning.tasks.prepared_data import keep_rows, open_splits
from search.steps.prepared_job import DATA_FOLDER, PreparedJob

_FAIR_SHARE = 0.75
"""Of an even share of the rows. A class with less is lifted to this."""
_MOST_COPIES = 40
"""More would fill the calibration with a few rows, and let a fine-tune learn them by heart."""
_ROWS_TO_TELL = 10
"""A class is rare if it has under a third of its fair share of the validation rows, and that is at least so many."""
_SCREENING_SHARE = 0.25


def repeat_rare_rows(job: PreparedJob) -> None:
    """Finding them takes a pass over the training data, so the validation data must first show a rare class."""
    if not _has_rare_class(job.scorer.dense_classes()):
        return
    rows, classes = _training_classes(job)
    counts, fair = _counts_and_fair_count(classes)
    copies = np.ones(len(job.splits.train), int)
    wanted = [max((fair / counts[each] for each in own), default=1) for own in classes]
    copies[rows] = np.clip(np.round(wanted), 1, _MOST_COPIES)
    if not (rare := int((copies > 1).sum())):
        return
    job.context.progress(f"Repeating {rare:,} training samples of rare classes")
    keep_rows(job.folder / DATA_FOLDER, "train", np.repeat(np.arange(len(copies)), copies))
    job.splits = open_splits(job.folder / DATA_FOLDER)


def _has_rare_class(classes: Sequence[set[Hashable]]) -> bool:
    counts, fair = _counts_and_fair_count(classes)
    return bool(counts) and fair >= _ROWS_TO_TELL and (len(counts) == 1 or min(counts.values()) < fair / 3)


def _counts_and_fair_count(classes: Sequence[set[Hashable]]) -> tuple[Counter[Hashable], float]:
    counts = Counter(each for own in classes for each in own)
    return counts, _FAIR_SHARE * len(classes) / max(len(counts), 2)


@torch.no_grad()
@quick_matmul()
def _training_classes(job: PreparedJob) -> tuple[np.ndarray, list[set[Hashable]]]:
    rows, classes = job.rows(job.splits.train, round(_SCREENING_SHARE * job.effort.screening)), []
    for chunk, batch in zip(rows.chunks, rows.batches(job.context.device), strict=True):
        yield_resources()
        classes += job.splits.task.all_predicted_classes(job.dense(*batch.inputs), batch)[: len(chunk)]
    return np.concatenate(rows.chunks), classes
