"""Confidence intervals by the paired bootstrap: both models are scored on the same resampled rows.

A bootstrap knows only the rows that it has. If none of 84 predictions changes, it is sure that none ever will. So each
resample gets one more row, on which the candidate fails outright, or for the other end the dense model does. This is
Gaffke's bound for a mean. For an accuracy that only loses rows, it equals the exact bound of Clopper and Pearson.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Self

import numpy as np

from pruning.tasks.base import WORST, Items, SummedTask, Task

Interval = tuple[float, float]
WHOLE_DROP = 100.0
"""Of a row that fails outright: all of its points, or twice the error."""
_DRAWS_AT_ONCE = 2**21
_EXTRA_ROW_QUANTILES = (np.arange(10_000) + 0.5) / 10_000
"""Evenly spaced, so that a bound which the extra row decides does not depend on the seed."""
_UNSEEN_SHARE = 1 / 3
"""Of a limit, what the extra row may take up. More asks for fewer rows, but leaves less of the limit for the cut."""
_MOST_ROWS_TO_SUGGEST = 1e7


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
    rows: int
    drop_error: float
    """The standard error of the drop, from the rows seen alone."""
    worst_row: float
    """The drop on the extra row."""
    other_metrics: dict[str, float] = field(default_factory=dict)
    dense_other_metrics: dict[str, float] = field(default_factory=dict)

    def of_same_model(self) -> Self:
        """For the dense model itself, so that no unseen row can differ. Equal outputs on the rows seen are no proof."""
        low, high = sorted((0.0, self.drop))
        return replace(self, drop_interval=(low, high), drop_bound=high, drop_error=0.0)

    def settles(self, limit: float) -> bool:
        """Whether the bound is within the limit, or the whole interval beyond it."""
        return self.drop_bound <= limit or self.drop_interval[0] > limit

    def margin(self, rows: np.ndarray | int, level: float = 0.05) -> np.ndarray:
        """About how far a one-sided bound would lie from the drop, on so many rows."""
        # The extra row moves the mean by one share of its drop. Its tail and the others' noise add in quadrature.
        share, noise = self.worst_row / rows, self.drop_error * np.sqrt(self.rows / rows)
        return share + np.hypot(NormalDist().inv_cdf(1 - level) * noise, (-math.log(level) - 1) * share)

    def rows_to_settle(self, limit: float) -> int | None:
        """About how many rows would, if the drop stayed as it is. None if it is too near the limit."""
        rows = np.geomspace(self.rows + 1, max(_MOST_ROWS_TO_SUGGEST, self.rows + 1), 2000)
        enough = rows[self.margin(rows, 0.05 if self.drop <= limit else 0.025) <= abs(limit - self.drop)]
        return _round_up(enough[0]) if len(enough) else None


def rows_to_resolve(limit: float, worst_row: float = WHOLE_DROP) -> float:
    """The rows that a search needs to choose by the one-sided bound. Infinite for a limit of 0."""
    return _round_up(-math.log(0.05) * worst_row / (_UNSEEN_SHARE * limit)) if limit > 0 else math.inf


def _round_up(rows: float) -> int:
    """To two significant digits."""
    unit = 10 ** max(0, math.floor(math.log10(rows)) - 1)
    return math.ceil(rows / unit) * unit


def compare(task: Task, items: Items, dense_items: Items, seed: int) -> Comparison:
    items, dense_items = task.by_sample(items, dense_items)
    metric, dense_metric = task.metric(items, dense_items), task.metric(dense_items, dense_items)
    drop, rows, random = task.drop(dense_metric, metric), len(items), np.random.default_rng(seed)
    loss = gain = whole = task.whole_drop(dense_metric)
    if isinstance(task, SummedTask):
        paired = np.hstack([task.statistics(items, dense_items), task.statistics(dense_items, dense_items)])
        # Identical rows share one weight: accuracy has four, however many samples there are.
        kinds, counts = np.unique(paired, axis=0, return_counts=True)
        ours, dense = _resample_sums(task, kinds, counts, random)
        # An error has no upper limit, and one row may count for more than its share. Then the rows seen show how much.
        our_worst, dense_worst = (_worst_row(task, side, counts, dense_metric) for side in np.hsplit(kinds, 2))
        loss, gain = max(whole, drop + our_worst, drop + dense_worst), max(whole, dense_worst)
    else:
        draws = random.multinomial(rows, np.full(rows, 1 / rows), task.resamples)
        ours, dense = task.resampler(items, dense_items)(draws), task.resampler(dense_items, dense_items)(draws)
    drops = np.array([task.drop(before, after) for before, after in zip(dense.tolist(), ours.tolist(), strict=True)])

    def metric_interval(resampled: np.ndarray, value: float, worst_row: float) -> Interval:
        highest = min(whole, WHOLE_DROP) if task.higher_is_better else value * (1 + worst_row / 100)
        return _interval(resampled, value, rows, min(value, 0), max(value, highest))

    low, high = _interval(drops, drop, rows, 0 if task.scores_against_dense else -gain, loss)
    return Comparison(
        metric=metric,
        metric_interval=metric_interval(ours, metric, loss),
        dense_metric=dense_metric,
        dense_interval=(dense_metric,) * 2 if task.scores_against_dense else metric_interval(dense, dense_metric, gain),
        drop=drop,
        drop_interval=(low if task.higher_is_better else max(low, min(drop, -WHOLE_DROP)), high),
        drop_bound=max(drop, _quantile(drops, rows, loss, 0.95)),
        rows=rows,
        drop_error=float(drops.std()),
        worst_row=loss,
        other_metrics=task.other_metrics(items, dense_items),
        dense_other_metrics=task.other_metrics(dense_items, dense_items),
    )


def _resample_sums(
    task: SummedTask, kinds: np.ndarray, counts: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The Bayesian bootstrap, whose smooth weights suit rare events better than whole draws do."""
    totals = np.concatenate([weights @ kinds for weights in _weights(counts, task.resamples, random)])
    ours, dense = np.hsplit(totals, 2)
    return task.score(ours), task.score(dense)


def _weights(counts: np.ndarray, resamples: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Of each distinct row, for a block of resamples at a time."""
    step = max(1, _DRAWS_AT_ONCE // len(counts))
    for done in range(0, resamples, step):
        yield counts.sum() * random.dirichlet(counts, min(step, resamples - done))


def _worst_row(task: SummedTask, kinds: np.ndarray, counts: np.ndarray, dense_metric: float) -> float:
    """The most that one more copy of a row adds to a model's drop, times the rows that it is spread over."""
    totals = counts @ kinds
    before = task.drop(dense_metric, float(task.score(totals)))
    after = max(task.drop(dense_metric, value) for value in task.score(totals + kinds).tolist())
    return min((after - before) * (int(counts.sum()) + 1), WORST)


def _interval(resampled: np.ndarray, estimate: float, rows: int, lowest: float, highest: float) -> Interval:
    low, high = _quantile(resampled, rows, lowest, 0.025), _quantile(resampled, rows, highest, 0.975)
    return min(low, estimate), max(high, estimate)


def _quantile(resampled: np.ndarray, rows: int, extra_row: float, level: float) -> float:
    """Among so many others, the weight of one more row follows Beta(1, rows)."""
    weight = 1 - _EXTRA_ROW_QUANTILES ** (1 / rows)
    return float(np.quantile((1 - weight) * np.resize(resampled, len(weight)) + weight * extra_row, level))
