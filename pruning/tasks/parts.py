"""Scoring the parts of a result alone: each output, column and class, and the smallest and largest rows.

One pooled metric hides a part that is lost. With many parts, though, some look lost by chance, so each interval is
widened for their number (weighted Bonferroni). It comes from the jackknife, which unlike a bootstrap costs the same for
a thousand classes as for two.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import betaincinv, ndtri

Kind = Literal["output", "column", "class", "rows"]
HARM_FACTOR = 5
"""A part is harmed if it surely loses so many times `max_drop`."""
FEW_SAMPLES = 10
"""The score of a part with fewer is mostly chance."""
_ENOUGH_SAMPLES = 20
_UNSEEN_ROW = 0.5
"""Its weight, as in Jeffreys' interval. A whole row, on top of Bonferroni, would let much real harm pass."""
_ROW_GROUP_SHARE = 0.1


def share_right(totals: np.ndarray) -> np.ndarray:
    """In points, from how many are right and how many there are."""
    return 100 * totals[..., 0] / np.maximum(totals[..., 1], 1e-9)


@dataclass(frozen=True)
class Tally:
    """Parts that are scored alike, from sums over their rows. An entry is what one row adds to one part."""

    kind: Kind
    metric_name: str
    names: Sequence[str]
    part_of: np.ndarray
    """Each entry's index into `names`."""
    ours: np.ndarray
    """[entries, statistics]"""
    dense: np.ndarray
    score: Callable[[np.ndarray], np.ndarray] = share_right
    drop: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.subtract
    """From the dense model's score and ours."""
    can_gain: bool = True
    """False where the dense model's outputs stand in for labels."""
    whole_drop: float = 100
    """Of a row that fails outright."""
    is_error: bool = False
    """Whether lower is better, so that the drop is in percent and has no limit."""

    def by_magnitude(self, magnitudes: np.ndarray, smallest: str, largest: str) -> list[Self]:
        """For a tally of one part with an entry for each row: the tenth of the rows at each end, if they differ."""
        order, count = np.argsort(magnitudes, kind="stable"), round(_ROW_GROUP_SHARE * len(magnitudes))
        if not count or np.isclose(magnitudes[order[0]], magnitudes[order[-1]], atol=0):
            return []
        rows, part_of = np.concatenate([order[:count], order[-count:]]), np.repeat([0, 1], count)
        ours, dense = self.ours[rows], self.dense[rows]
        return [replace(self, kind="rows", names=[smallest, largest], part_of=part_of, ours=ours, dense=dense)]


@dataclass(frozen=True)
class PartScore:
    name: str
    kind: Kind
    metric_name: str
    dense: float
    pruned: float
    drop: float
    drop_interval: tuple[float, float]
    samples: int
    error: float
    """The standard error of the drop."""

    def is_harmed(self, max_drop: float | None) -> bool:
        return max_drop is not None and self.drop_interval[0] > HARM_FACTOR * max_drop

    def in_unit(self, point: float) -> Self:
        """`point` is what one point is worth in the unit of `max_drop`."""
        low, high = self.drop_interval
        scaled = {name: point * getattr(self, name) for name in ("dense", "pruned", "drop", "error")}
        return replace(self, drop_interval=(point * low, point * high), **scaled)


def worst_part(parts: Sequence[PartScore]) -> tuple[float, float]:
    """The drop and standard error of the part most at risk, less what being the worst of its like adds by chance."""
    told = [part for part in parts if part.samples >= FEW_SAMPLES] or parts
    drops, errors, samples = np.array([(part.drop, part.error, part.samples) for part in told]).T
    as_noisy = np.searchsorted(np.sort(samples), 2 * samples, "right")
    drops -= ndtri(as_noisy / (as_noisy + 1)) * errors
    worst = np.argmax(drops + errors)
    return max(float(drops[worst]), 0), float(errors[worst])


def naming(class_names: Sequence[str], mapping: Mapping[str, int] | None = None) -> Callable[[int], str]:
    """A class goes by the model's name for it without the synonyms, else by the data's, else by its number."""
    names = {number: name for name, number in (mapping or {}).items()}
    names |= {number: name.partition(",")[0] for number, name in enumerate(class_names) if name}
    return lambda number: names.get(number, str(number))


def class_tally(
    metric_name: str,
    classes: np.ndarray,
    ours: np.ndarray,
    dense: np.ndarray,
    name: Callable[[int], str],
    score: Callable[[np.ndarray], np.ndarray] = share_right,
    can_gain: bool = True,
) -> Tally:
    """`classes` has each entry's class. Those that have no entry are no parts."""
    numbers, part_of = np.unique(classes, return_inverse=True)
    names = [f"class {name(number)}" for number in numbers.tolist()]
    return Tally("class", metric_name, names, part_of, ours, dense, score, can_gain=can_gain)


def counted_class_tally(
    metric_name: str,
    ours: np.ndarray,
    dense: np.ndarray,
    name: Callable[[int], str],
    score: Callable[[np.ndarray], np.ndarray],
) -> Tally:
    """From counts of right, predicted and true things as [rows, classes, 3], for the classes that the labels hold."""
    rows, classes = np.nonzero((ours.any(2) | dense.any(2)) & dense[..., 2].any(0))
    ours, dense = ours[rows, classes].astype(float), dense[rows, classes].astype(float)
    return class_tally(metric_name, classes, ours, dense, name, score)


def score_parts(tallies: Sequence[Tally]) -> list[PartScore]:
    """The parts share a 5% chance of error. A small one gets more of it, since a large one is precise with little."""
    tallies = [tally for tally in tallies if len(tally.part_of)]
    counts = [np.bincount(tally.part_of) for tally in tallies]
    # No share of it could show a part of a few samples to be harmed.
    weights = [np.minimum(count / _ENOUGH_SAMPLES**2, 1 / count) for count in counts]
    total = sum(weight.sum() for weight in weights)
    return [
        part for tally, weight in zip(tallies, weights, strict=True) for part in _score(tally, 0.05 * weight / total)
    ]


def _score(tally: Tally, level: np.ndarray) -> list[PartScore]:
    entries, part_of = len(tally.part_of), tally.part_of
    summing = csr_array((np.ones(entries), (part_of, np.arange(entries))), (len(tally.names), entries))
    samples, ours, dense = np.bincount(part_of), summing @ tally.ours, summing @ tally.dense
    with np.errstate(all="ignore"):
        before, after = tally.score(dense), tally.score(ours)
        drop = tally.drop(before, after)
        without = tally.drop(tally.score(dense[part_of] - tally.dense), tally.score(ours[part_of] - tally.ours))
    without = np.where(np.isfinite(without), without, drop[part_of])
    # The jackknife's pseudo-values: the drop is their mean, as if each row had one of its own.
    own = drop[part_of] + (samples[part_of] - 1) * ((summing @ without / samples)[part_of] - without)
    variance = summing @ (own - drop[part_of]) ** 2 / samples
    best, worst = (
        np.full(len(drop), -tally.whole_drop * tally.can_gain, float),
        np.full(len(drop), tally.whole_drop, float),
    )
    np.minimum.at(best, part_of, own)
    np.maximum.at(worst, part_of, own)
    low, _ = _bound(drop, variance, samples, best, worst, level)
    high, error = _bound(drop, variance, samples, worst, best, level)
    low = np.clip(low, -tally.whole_drop * tally.can_gain, drop)
    high = np.clip(high, drop, np.inf if tally.is_error else tally.whole_drop)
    columns = (values.tolist() for values in (before, after, drop, low, high, samples, error))
    return [
        PartScore(name, tally.kind, tally.metric_name, before, after, drop, (low, high), samples, error)
        for name, before, after, drop, low, high, samples, error in zip(tally.names, *columns, strict=True)
    ]


def _bound(
    mean: np.ndarray, variance: np.ndarray, count: np.ndarray, near: np.ndarray, far: np.ndarray, level: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The bound on the side of `near`, and the standard error, allowing for an unseen row whose value is `near`.

    Under the Bayesian bootstrap a mean of values from `near` to `far` follows about the beta distribution of the same
    two moments. If every value is one of the two it does so exactly.
    """
    span = far - near
    share, spread = ((mean - near) / span).clip(1e-12, 1), variance / span**2
    seen = count / (count + _UNSEEN_ROW)
    centre = share * seen
    scatter = ((spread + share**2) * seen - centre**2) / (count + _UNSEEN_ROW + 1)
    size = np.maximum(centre * (1 - centre) / scatter - 1, 1)
    return near + span * betaincinv(centre * size, (1 - centre) * size, level), np.abs(span) * np.sqrt(scatter)
