"""Splitting off the validation and test data that the user did not give."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from prunery.errors import InputError
from pruning.data.source import Decoded, Role
from pruning.data.store import ColumnReader

MOST_SPLIT_OFF = 2000
_WANTED_AT_LEAST = 200
_ENOUGH_TO_SHARE = 60


@dataclass(frozen=True)
class Share:
    decoded: Decoded
    rows: np.ndarray


def divide(given: dict[Role, Decoded], folder: Path, seed: int, warn: Callable[[str], None]) -> dict[Role, Share]:
    """Test data is never split: it is only for verifying."""
    shares = {role: Share(decoded, np.arange(decoded.rows)) for role, decoded in given.items()}
    random, rows = np.random.default_rng(seed), given["train"].rows
    tenth = max(rows // 10, min(rows // 5, _WANTED_AT_LEAST))

    def split_off(role: Role, donor: Role, count: int) -> int:
        share, count = shares[donor], max(1, min(count, MOST_SPLIT_OFF))
        if len(share.rows) <= count:
            detail = f"{share.decoded.title} has {share.decoded.rows} samples, too few to split off {role} data."
            raise InputError("data_too_small", detail, "Give more samples: a few hundred at least.")
        taken = _stratified(_strata(share, folder), count, random)
        shares[role], shares[donor] = Share(share.decoded, share.rows[taken]), Share(share.decoded, share.rows[~taken])
        return count

    if "test" not in given:
        # The model was probably trained on the training data, so held-out validation data makes the truer test.
        spare = given.get("validation")
        if spare and (spare.rows >= _ENOUGH_TO_SHARE or (spare.labels and not given["train"].labels)):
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
    return shares


def _strata(share: Share, folder: Path) -> np.ndarray:
    """One value per row to balance over: its class, or its regression target."""
    labels = share.decoded.labels
    if labels is None or labels.shape is None or share.decoded.label_kind != "values" or len(labels.shape) > 1:
        return np.zeros(len(share.rows))
    chunks = (chunk.reshape(len(chunk), -1) for chunk in ColumnReader(folder, labels).chunks(share.rows))
    return np.concatenate([chunk[:, 0] if chunk.shape[1] == 1 else chunk.argmax(1) for chunk in chunks])


def _stratified(strata: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Evenly spaced picks from the rows sorted by stratum, and shuffled within each."""
    order = np.lexsort((random.random(len(strata)), strata))
    taken = np.zeros(len(strata), bool)
    taken[order[(2 * np.arange(count) + 1) * len(strata) // (2 * count)]] = True
    return taken
