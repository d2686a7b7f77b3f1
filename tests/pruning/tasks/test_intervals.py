"""The bounds on the drop hold as often as they say, on few rows and rare events too."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import scipy.stats

from pruning.tasks import Task
from pruning.tasks.agreement import Agreement
from pruning.tasks.classification import Classification
from pruning.tasks.intervals import compare, rows_to_resolve
from pruning.tasks.language import LanguageModelling
from pruning.tasks.regression import Regression
from pruning.tasks.segmentation import Segmentation


@dataclass(frozen=True)
class OwnAccuracy(Task):
    """As a user would write it, with nothing but what is abstract."""

    name = metric_name = "own"
    configure = divergence = collect = None

    def metric(self, items, dense_items):
        return 100 * sum(right == label for right, label in items) / len(items)


@cache
def accuracies(rows, lost, won, is_own=False):
    """Of a candidate that gets `lost` rows wrong that the dense model gets right, and `won` the other way round."""
    ours, dense = np.zeros((2, rows, 2), int)
    ours[:lost, 0] = dense[lost : lost + won, 0] = 1
    return compare(OwnAccuracy() if is_own else Classification(0, False), ours.tolist(), dense.tolist(), seed=0)


REGRESSION = Regression({"output": 0, "name": "0", "scales": [1]})


def coverage(rows, drop, won_share, is_own=False):
    """The share of 20,000 test sets whose bound is at least the true drop. Both arguments are in points."""
    shares = np.array([drop + won_share, won_share, 100 - drop - 2 * won_share]) / 100
    lost, won, _ = np.random.default_rng(0).multinomial(rows, shares, 20_000).T
    # The bound rises with the rows lost and falls with those won, so only the edge of what is covered is computed.
    least_lost, covered = 0, 0
    for count in np.unique(won).tolist():
        while accuracies(rows, least_lost, count, is_own).drop_bound < drop:
            least_lost += 1
        covered += np.sum((won == count) & (lost >= least_lost))
    return covered / len(lost)


@pytest.mark.parametrize("rows", [20, 100, 1000])
def test_the_bound_on_an_accuracy_covers_the_true_drop(rows):
    found = [coverage(rows, drop, won) for drop in (0.5, 1, 2, 3, 4, 5) for won in (0, 0.5, 3)]

    assert min(found) >= 0.94


def test_so_does_that_of_a_users_own_task():
    assert min(coverage(100, drop, won, is_own=True) for drop in (1, 3, 5) for won in (0, 1)) >= 0.94


def squared_errors(random, rows):
    """One row in twenty is much worse."""
    dense = random.normal(size=rows)
    ours = dense + random.normal(size=rows) * np.where(random.random(rows) < 0.05, 1.5, 0.05)
    return [np.stack([errors**2, *np.ones((3, rows))], 1) for errors in (ours, dense)]


def token_losses(random, rows):
    dense = random.normal(3, 0.3, rows)
    return [np.stack([64 * loss, np.full(rows, 64)], 1) for loss in (dense + random.lognormal(-4, 1.2, rows), dense)]


def pixel_counts(random, rows):
    """On one image in thirty the candidate loses the object."""
    true = np.stack([np.full(rows, 800), random.integers(50, 400, rows)], 1)
    missed = np.where(random.random(rows) < 1 / 30, true[:, 1], 10), np.full(rows, 10)
    return [np.stack([true - np.outer(n, [0, 1]), true + np.outer(n, [1, -1]), true], 1) for n in missed]


@pytest.mark.parametrize(
    ("task", "draw"),
    [
        (REGRESSION, squared_errors),
        (LanguageModelling(0, 0, 100), token_losses),
        (Segmentation(0, 1, 2, 2, False), pixel_counts),
    ],
    ids=["regression", "language", "segmentation"],
)
def test_so_do_those_of_other_metrics_with_rare_failures(task, draw):
    random = np.random.default_rng(0)
    ours, dense = draw(random, 200_000)
    truth = task.drop(task.metric(dense, dense), task.metric(ours, dense))

    assert np.mean([compare(task, *draw(random, 30), seed).drop_bound >= truth for seed in range(100)]) >= 0.94


@pytest.mark.parametrize(("rows", "lost"), [(1, 0), (84, 0), (84, 2), (3000, 60)])
def test_where_rows_are_only_lost_the_bounds_are_the_exact_ones(rows, lost):
    result, exact = accuracies(rows, lost, 0), scipy.stats.binomtest(lost, rows, alternative="less")

    assert result.drop_bound == pytest.approx(100 * exact.proportion_ci().high, rel=0.03)
    assert result.drop_interval[1] == pytest.approx(100 * scipy.stats.binomtest(lost, rows).proportion_ci().high, 0.03)
    expected = scipy.stats.binomtest(rows - lost, rows).proportion_ci()
    assert result.metric_interval == pytest.approx((100 * expected.low, 100 * expected.high), abs=0.3)


def test_on_many_rows_the_bound_is_near_the_normal_one():
    assert accuracies(5000, 100, 75).drop_bound == pytest.approx(0.5 + 1.645 * 100 * 175**0.5 / 5000, abs=0.04)


def test_no_candidate_agrees_better_than_the_dense_model():
    result = compare(Agreement(0, False), [0] * 84, [0] * 84, seed=0)

    assert (result.drop_interval[0], result.dense_interval) == (0, (100, 100))


@pytest.mark.parametrize(("rows", "lost", "won"), [(1, 0, 0), (84, 0, 0), (200, 4, 4), (200, 8, 2)])
def test_the_rows_that_are_said_to_settle_a_limit_do(rows, lost, won):
    result = accuracies(rows, lost, won)
    enough = result.rows_to_settle(1)

    def settles(times):
        return accuracies(*(round(count * times * enough / rows) for count in (rows, lost, won))).settles(1)

    assert (result.settles(1), settles(0.6), settles(1.2)) == (False, False, True)


def test_no_number_of_rows_settles_a_drop_that_is_at_the_limit():
    assert accuracies(100, 1, 0).rows_to_settle(1) is None


def test_the_rows_that_resolve_a_limit_leave_most_of_it_to_the_cut():
    assert accuracies(rows_to_resolve(1), 0, 0).drop_bound == pytest.approx(1 / 3, abs=0.01)


def test_an_error_drops_in_percent_and_one_outlier_unsettles_it():
    errors = np.random.default_rng(0).exponential(size=2000)
    dense, ours = ([[scale * error, 1, 0, 0] for error in errors] for scale in (1, 1.21))
    clean = compare(REGRESSION, ours, dense, seed=0)
    # A row of totals, on which the candidate happens to be nearer.
    spoilt = compare(REGRESSION, [*ours, [4e5, 1, 0, 0]], [*dense, [1e6, 1, 0, 0]], seed=0)

    assert clean.drop == pytest.approx(10) and clean.settles(5)
    assert spoilt.drop < -30 and not spoilt.settles(5)
