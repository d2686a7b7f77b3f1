"""Splitting off the validation and test data that the user did not give."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from prunery.errors import InputError
from pruning.data.source import Decoded, Role
from pruning.data.store import ColumnReader

MAX_HOLDOUT_ROWS = 2000
"""More rows would narrow the metric's interval, but slow every trial."""
_TARGET_HOLDOUT_ROWS = 200
"""A small training set gives up to a fifth of its rows, rather than a tenth, to reach this."""
_MIN_VALIDATION_ROWS_TO_SPLIT = 60


@dataclass(frozen=True)
class SplitRows:
    """The rows of a decoded source that belong to one split."""

    decoded: Decoded
    rows: np.ndarray


def hold_out(
    given: dict[Role, Decoded], folder: Path, seed: int, warn: Callable[[str], None], wanted: int = 0
) -> dict[Role, SplitRows]:
    """Draw the missing splits from the given ones. Given test data is never drawn from: it is only for verifying.

    `wanted` is the size that the goal asks of each split. The training data gives up to a fifth to reach it.
    """
    splits = {role: SplitRows(decoded, np.arange(decoded.rows)) for role, decoded in given.items()}
    random, rows = np.random.default_rng(seed), given["train"].rows
    tenth = max(rows // 10, min(rows // 5, max(wanted, _TARGET_HOLDOUT_ROWS)))

    def split_off(role: Role, origin: Role, count: int) -> int:
        split, count = splits[origin], max(1, min(count, max(wanted, MAX_HOLDOUT_ROWS)))
        if len(split.rows) <= count:
            detail = f"{split.decoded.title} has {split.decoded.rows} samples, too few to split off {role} data."
            raise InputError("data_too_small", detail, "Give more samples: a few hundred at least.")
        if (groups := _groups(split, folder)) is not None:
            count = int((taken := _whole_groups(groups, count, random)).sum())
        else:
            taken = _stratified(_strata(split, folder), count, random)
        splits[role], splits[origin] = (
            SplitRows(split.decoded, split.rows[taken]),
            SplitRows(split.decoded, split.rows[~taken]),
        )
        return count

    if "test" not in given:
        # The model was probably trained on the training data, so held-out validation data is a fairer test.
        spare = given.get("validation")
        if spare and (spare.rows >= _MIN_VALIDATION_ROWS_TO_SPLIT or (spare.labels and not given["train"].labels)):
            count, title = split_off("test", "validation", spare.rows // 3), spare.title
        else:
            count, title = split_off("test", "train", tenth), given["train"].title
        warn(f"No test data was given, so {count:,} samples were split off {title} to verify the result.")
    if "validation" not in given:
        count = split_off("validation", "train", tenth)
        warn(
            f"No validation data was given, so {count:,} samples were split off {given['train'].title}. "
            "If the model was trained on them, scores on them look too good."
        )
    return splits


def _groups(split: SplitRows, folder: Path) -> np.ndarray | None:
    """Each row's group, where rows must stay together and there are several groups to choose from."""
    decoded = split.decoded
    if decoded.groups is None and decoded.rows_per_sample == 1:
        return None
    numbers = split.rows // decoded.rows_per_sample
    if decoded.groups is not None:
        numbers = ColumnReader(folder, decoded.groups).read(split.rows)
    groups = np.unique(numbers, return_inverse=True)[1]
    return groups if groups.any() else None


def _whole_groups(groups: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """A mask of the groups that hold up to `count` rows, and at least of one."""
    order = random.permutation(groups.max() + 1)
    return np.isin(groups, order[: max(1, (np.bincount(groups)[order].cumsum() <= count).sum())])


def _strata(split: SplitRows, folder: Path) -> np.ndarray:
    """The value to stratify each row by: its class, or its regression target."""
    labels = split.decoded.labels
    if labels is None or labels.shape is None or split.decoded.label_kind != "values" or len(labels.shape) > 1:
        return np.zeros(len(split.rows))
    chunks = (chunk.reshape(len(chunk), -1) for chunk in ColumnReader(folder, labels).chunks(split.rows))
    return np.concatenate([chunk[:, 0] if chunk.shape[1] == 1 else chunk.argmax(1) for chunk in chunks])


def _stratified(strata: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """A mask of `count` rows, by systematic sampling from the rows sorted by stratum and shuffled within each."""
    order = np.lexsort((random.random(len(strata)), strata))
    taken = np.zeros(len(strata), bool)
    taken[order[(2 * np.arange(count) + 1) * len(strata) // (2 * count)]] = True
    return taken
