"""Each result's drop, estimated from all of the job's results through their divergence.

A drop that is measured on a few thousand labels is noisy, so the luckiest of several trials would win. Divergence is
nearly free of noise, and the drop grows about in proportion to it. This is a Gaussian process around that line
(Rasmussen and Williams 2006, chapter 2). A result whose own drop is precise keeps it; a noisy one takes what the
others imply, the deep cuts above all.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from search.runs import Run, Train

_SCATTER = 0.4
"""How far a result's drop lies from the line, as a share of it. More trusts each result's own drop more."""
_SMOOTH, _BY_TRAINING, _OWN = 0.6, 0.25, 0.15
"""Of that variance: what results of like divergence share, what fine-tuned ones share, and what is each one's own."""
_LIKE_DIVERGENCE = 1.5
"""In logarithms."""
_SHARED_NOISE = 0.5
"""All results are scored on the same rows, so the dense model's luck on those is in every drop."""
_MOST_RESULTS = 300
_MOST_FOR_THE_TEST = 0.6
"""Of `max_drop`, the most that is left unused so that the test data can settle it. Few test rows would ask for all."""
_PART_SHARE = 3.5
"""Times `max_drop`, which is what the worst part may be expected to lose. At five times it is harmed."""


def drop_bounds(results: Sequence[Run], max_drop: float) -> dict[int, float]:
    """By run index: what must be within `max_drop` for the run to be chosen.

    It allows for having picked the best of several, for the noise of the test data, and for the worst part. It grows
    in proportion to the drop, so the search can aim by it.
    """
    known = [(run.step, run.outcome) for run in results if run.outcome and run.outcome.noise]
    if not known:
        return {}
    noises = [outcome.noise for _, outcome in known if outcome.noise]
    divergences = np.array([max(outcome.divergence, 1e-12) for _, outcome in known])
    tuned = np.array([isinstance(step, Train) for step, _ in known])
    drops, errors = _pooled(divergences, tuned, [outcome.drop for _, outcome in known], [n.drop_error for n in noises])
    part_drops, part_errors = _pooled(divergences, tuned, [n.part_drop for n in noises], [n.part_error for n in noises])

    contenders = max(1, int((np.abs(drops - max_drop) < 2 * errors).sum()))
    when_chosen = drops + NormalDist().inv_cdf(1 - 0.05 / contenders) * errors
    margins = (np.array([noise.test_margin for noise in noises]) + errors) / max(max_drop, 1e-9)
    when_tested = drops / (1 - np.minimum(margins, _MOST_FOR_THE_TEST))
    bounds = np.max([when_chosen, when_tested, (part_drops + part_errors) / _PART_SHARE], 0)
    return {step.index: bound for (step, _), bound in zip(known, bounds.tolist(), strict=True)}


def _pooled(
    divergences: np.ndarray, tuned: np.ndarray, measured: Sequence[float], errors: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """The posterior mean and standard deviation of each true drop. The work is done on drop over divergence."""
    ratios, noise = np.array(measured) / divergences, np.array(errors) / divergences
    # Deep cuts have the least noise for their drop, so they say how steep the line is.
    surest = np.argsort(noise / np.maximum(np.abs(ratios), np.median(noise) + 1e-300))[: max(1, len(ratios) // 3)]
    slope = max(float(np.median(np.hypot(ratios, noise)[surest])), 1e-100)
    ratios, noise, logs = ratios / slope, noise / slope, np.log(divergences)

    used = np.arange(len(ratios))[-_MOST_RESULTS:]
    near = np.exp(-0.5 * ((logs[:, None] - logs[used]) / _LIKE_DIVERGENCE) ** 2)
    alike = (
        _SMOOTH * near + _BY_TRAINING * (tuned[:, None] == tuned[used]) + _OWN * (np.arange(len(logs))[:, None] == used)
    )
    # The slope itself is all but unknown.
    prior, variance = 100 + _SCATTER**2 * alike, 100 + _SCATTER**2
    noises = np.outer(noise[used], noise[used]) * np.where(np.eye(len(used)), 1, _SHARED_NOISE)
    weights = np.linalg.solve(prior[used] + noises, prior.T).T
    mean, spread = weights @ ratios[used], np.sqrt((variance - (weights * prior).sum(1)).clip(0))
    return slope * divergences * mean.clip(0), slope * divergences * spread
