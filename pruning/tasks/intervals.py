"""Confidence intervals by the paired bootstrap: both models are scored on the same resampled rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pruning.tasks.base import Items, SummedTask, Task

Interval = tuple[float, float]
_DRAWS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Comparison:
    """Intervals are two-sided at 95%."""

    metric: float
    metric_interval: Interval
    dense_metric: float
    dense_interval: Interval
    drop: float
    drop_interval: Interval
    drop_bound: float
    """The one-sided 95% upper bound of the drop."""


def compare(task: Task, items: Items, dense_items: Items, seed: int) -> Comparison:
    metric, dense_metric = task.metric(items, dense_items), task.metric(dense_items, dense_items)
    random = np.random.default_rng(seed)
    if isinstance(task, SummedTask):
        ours, dense = _resample_sums(task, items, dense_items, random)
    else:
        draws = np.concatenate(list(_draw(np.ones(len(items), np.int64), task.resamples, random)))
        ours, dense = task.resampler(items, dense_items)(draws), task.resampler(dense_items, dense_items)(draws)
    drop = task.drop(dense_metric, metric)
    drops = np.array([task.drop(before, after) for before, after in zip(dense.tolist(), ours.tolist(), strict=True)])
    return Comparison(
        metric=metric,
        metric_interval=_interval(ours, metric),
        dense_metric=dense_metric,
        dense_interval=_interval(dense, dense_metric),
        drop=drop,
        drop_interval=_interval(drops, drop),
        drop_bound=max(drop, float(np.quantile(drops, 0.95))),
    )


def _resample_sums(
    task: SummedTask, items: Items, dense_items: Items, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    # Identical rows share one multinomial category: accuracy has four, however many samples there are.
    paired = np.hstack([task.statistics(items, dense_items), task.statistics(dense_items, dense_items)])
    kinds, counts = np.unique(paired, axis=0, return_counts=True)
    totals = np.concatenate([draws @ kinds for draws in _draw(counts, task.resamples, random)])
    ours, dense = np.hsplit(totals, 2)
    return task.score(ours), task.score(dense)


def _draw(counts: np.ndarray, resamples: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """How often each distinct row is drawn, for a block of resamples at a time."""
    step = max(1, _DRAWS_AT_ONCE // len(counts))
    for done in range(0, resamples, step):
        yield random.multinomial(counts.sum(), counts / counts.sum(), min(step, resamples - done))


def _interval(resampled: np.ndarray, estimate: float) -> Interval:
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return min(low, estimate), max(high, estimate)
