"""Leaving out the rows that would spoil the search or its verdict, and checking the rest before the first trial."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from prunery.errors import InputError
from pruning.data.overlap import found_in
from pruning.data.store import ColumnReader
from pruning.matmul import quick_matmul
from pruning.resources import yield_resources
from pruning.scoring import Rows, Scorer
from pruning.skips import note_skip
from pruning.tasks.intervals import rows_to_resolve
from pruning.tasks.nan_rows import nan_rows, only_nan
from pruning.tasks.prepared_data import keep_rows, open_splits, stored_rows
from search.steps.prepared_job import DATA_FOLDER, LEAST_RANGE_ROWS, PreparedJob

_EXTREME_ROWS = 4
_FIRST_ROWS, _CHANCE_ROWS = 48, 256
"""Test rows: enough to show that nothing is amiss, and where they do not, to tell a working model from a guess."""
_FAR_WORSE = 0.2
"""Test data is suspect if the dense model surely does worse on it than on the validation data by this share."""


def leave_out_seen_test_rows(folder: Path) -> None:
    train, validation, test = stored_rows(folder).values()
    seen = found_in(test, [train, validation], folder)
    if test.decoded.label_kind == "ranks" and test.decoded.groups:
        # Queries may share candidates. One has been seen only if all of its rows have.
        queries = ColumnReader(folder, test.decoded.groups).read(test.rows)
        seen = ~np.isin(queries, queries[~seen])
    if not seen.any():
        return
    if not seen.all():
        keep_rows(folder, "test", ~seen)
        note_skip(
            f"{seen.sum():,} of the {len(seen):,} test samples are also in the training or validation data, "
            "so they were left out of the test."
        )
    elif open_splits(folder).test_given:
        raise InputError(
            "test_data_seen",
            f"Every test sample in {test.decoded.title} is also in the training or validation data, "
            "so it cannot verify the result.",
            "Give test data that the search does not see, or none, and some will be split off.",
        )
    else:
        note_skip(
            "The data repeats itself, so that every test sample is also in the training or validation data. "
            "The figures hold for these samples, and say nothing about new ones."
        )


def without_nan_training_rows(job: PreparedJob) -> PreparedJob:
    """One such row ruins a layer's repair, or the batch norms of a fine-tune.

    Running the model on every row would take long. That is done only if it fails on an extreme or a calibration row.
    """
    folder, train = job.folder / DATA_FOLDER, job.splits.train
    sample = job.rows(train, max(job.effort.calibration, LEAST_RANGE_ROWS))
    extremes = _extreme_rows(folder)
    parts = np.array_split(extremes, math.ceil(len(extremes) / (sample.fixed_batch or 2)))
    if _usable(job, replace(sample, chunks=[*sample.chunks, *parts]))[1] == 0:
        return job
    checked = job.rows(train, job.effort.screening)
    kept, failed = _usable(job, checked)
    if not len(kept):
        raise only_nan("the training data")
    keep_rows(folder, "train", kept)
    warning = _nan_warning(failed, len(checked), "training")
    if unchecked := len(train) - len(checked):
        warning += f" So were the {unchecked:,} that the budget left no time to check."
    note_skip(warning)
    return replace(job, splits=open_splits(folder))


def note_nan_rows(scorer: Scorer, split: str) -> None:
    if scorer.left_out:
        note_skip(_nan_warning(scorer.left_out, scorer.left_out + len(scorer.rows), split))


def check_test_data(job: PreparedJob) -> None:
    """Only the dense model is scored, so nothing that the search chooses depends on the test data."""
    task, expected = job.splits.task, job.scorer.dense_score.dense_metric
    allowed = _FAR_WORSE * (abs(expected) if task.higher_is_better else 100)
    scorer = job.scorer_on(job.splits.test, min(job.effort.validation, _FIRST_ROWS))
    if task.drop(expected, scorer.dense_score.dense_metric) <= allowed / 2:
        return
    scorer = job.scorer_on(job.splits.test, min(job.effort.validation, _CHANCE_ROWS))
    scored = scorer.dense_score
    # A few rows, or rows of one class, look like chance whatever the model does.
    if task.drop(expected, scored.dense_interval[task.higher_is_better]) <= allowed:
        return
    title = stored_rows(job.folder / DATA_FOLDER)["test"].decoded.title
    usual = f"On the validation data its {task.metric_name} is {expected:.3g}."
    try:
        task.check_dense(scorer.dense_items())
    except InputError as error:
        detail = f"The test data in {title} looks wrong. {error.detail} {usual}"
        # The usual remedies are options, which would change the validation data too.
        remedy = f"Label and prepare {title} like the other data. Or leave it out, and test data will be split off."
        raise InputError(error.code, detail, remedy) from error
    _warn_now(
        job,
        f"The dense model's {task.metric_name} on {scored.rows:,} test samples is only {scored.dense_metric:.3g}. "
        f"{usual} Check the labels and the preprocessing of {title}: where the dense model fails, no drop can show.",
    )


def check_resolution(job: PreparedJob) -> None:
    """Say at the start if the validation or test rows are too few to hold a model to `max_drop`."""
    if (max_drop := job.spec.goal.max_drop) is None:
        return
    unchanged = job.scorer.dense_score
    if not max_drop:
        _warn_now(job, "No number of samples can show that a changed model loses nothing. Allow a small drop.")
        return
    needed = rows_to_resolve(max_drop, unchanged.worst_row)
    if (rows := unchanged.rows) < needed:
        remedy = "give more validation data" if len(job.splits.validation) < needed else "allow more time to score them"
        _warn_now(
            job,
            f"{rows:,} validation samples cannot resolve a drop of {max_drop:g}, so the search goes by a rough "
            f"estimate and its choice may miss the limit. About {needed:,} would: {remedy}, or allow a larger drop.",
        )
    if (rows := job.test_samples) < needed:
        outlook = "cannot settle" if unchanged.margin(rows) > max_drop else "are unlikely to settle"
        remedy = "give more test data" if len(job.splits.test) < needed else "give test data, all of which is scored"
        _warn_now(
            job,
            f"{rows:,} test sample{'s' * (rows != 1)} {outlook} a drop of {max_drop:g}, so the verdict may well be "
            f"unsettled. A cut model takes about {needed:,}, or more if many answers change: "
            f"{remedy}, or allow a larger drop.",
        )


def _warn_now(job: PreparedJob, warning: str) -> None:
    """While the user can still stop the job at little cost, and again in the report."""
    job.context.progress(warning)
    note_skip(warning)


def _nan_warning(failed: int, checked: int, split: str) -> str:
    return f"The dense model gives NaN on {failed:,} of {checked:,} {split} samples, which were left out."


@torch.no_grad()
@quick_matmul()
def _usable(job: PreparedJob, rows: Rows) -> tuple[np.ndarray, int]:
    """The rows that the dense model gives numbers on, and the count of the others."""
    kept = []
    for chunk, batch in zip(rows.chunks, rows.batches(job.context.device), strict=True):
        yield_resources()
        kept.append(chunk[~nan_rows(job.dense(*batch.inputs), batch)[: len(chunk)]])
    return np.sort(np.concatenate(kept)), len(rows) - sum(map(len, kept))


def _extreme_rows(folder: Path) -> np.ndarray:
    """The training rows whose first input varies least and most: blank ones divide by zero, and huge ones overflow."""
    train = stored_rows(folder)["train"]
    chunks = ColumnReader(folder, train.decoded.feeds[0].column).chunks(train.rows)
    flat = (chunk.reshape(len(chunk), -1) for chunk in chunks)
    order = np.argsort(np.concatenate([rows.max(1).astype(float) - rows.min(1) for rows in flat]), kind="stable")
    return np.concatenate([order[:_EXTREME_ROWS], order[-_EXTREME_ROWS:]])
