"""Each output, column, class and group of rows is scored alone, and chance alone does not make one harmed."""

import numpy as np
import pytest
import torch
from scipy.stats import beta
from sklearn.metrics import f1_score, jaccard_score, precision_score, r2_score, recall_score
from torch import nn

from pruning.data.batch import Batch
from pruning.scoring import Rows, scorer_for
from pruning.tasks.classification import Classification
from pruning.tasks.intervals import compare
from pruning.tasks.other_outputs import in_todays_form
from pruning.tasks.parts import class_tally, score_parts
from pruning.tasks.registry import task_named
from search.goals import GoalCheck
from search.records import Figures
from search.spec import Goal
from search.steps.verdicts import Judgement
from tests.pruning.data.networks import carrying, network_of, prepare_whole

CLASSIFICATION = Classification(0, False)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def scored(tmp_path):
    """Scores `pruned` against `dense`, both functions of x, and gives the score and its parts by name."""

    def score(dense, pruned, x, y=None, labels=(), **options):
        np.savez(tmp_path / "data.npz", x=x.numpy(), **({} if y is None else {"y": y.numpy()}))
        network = carrying(network_of(Function(dense), x[:2].clone()), labels=labels)
        splits = prepare_whole(network, tmp_path / "data.npz", **options)
        scorer = scorer_for(network, splits.task, Rows.sample(splits.test, len(x), 500, None, 0), "cpu", 0, 500)
        found = scorer.score(lambda x: torch.utils._pytree.tree_leaves(pruned(x)))
        return found, {part.name: part for part in found.parts}

    torch.manual_seed(0)
    return score


def harmed(parts, max_drop=1):
    return {name for name, part in parts.items() if part.is_harmed(max_drop)}


def test_columns_are_compared_about_their_own_means_and_in_their_own_units(scored):
    x, scale, offset = torch.randn(600, 3), torch.tensor([1e3, 1, 1e-3]), torch.tensor([0, 500.0, 0])

    def pruned(x):
        return (x * torch.tensor([1, 0.99, 0.5])) * scale + offset

    score, parts = scored(lambda x: x * scale + offset, pruned, x)
    expected = 100 * r2_score(x * scale + offset, pruned(x), multioutput="raw_values")

    assert [parts[f"output 0, column {column}"].pruned for column in range(3)] == pytest.approx(expected, abs=0.01)
    assert score.comparison.metric == pytest.approx(expected.mean(), abs=0.01)
    assert score.divergence == pytest.approx(0.25 / 3, rel=0.15)
    assert "output 0, column 2" in harmed(parts) and "output 0, column 1" not in harmed(parts)


@pytest.mark.parametrize(("shape", "axis"), [((80,), 1), ((3, 6, 6), 1), ((40, 5), 2), ((6, 6, 3), 3)])
def test_one_small_channel_counts_wherever_the_channels_lie(scored, shape, axis):
    x = torch.randn(200, *shape)
    view = [-1 if place == axis else 1 for place in range(x.ndim)]
    scale, kept = torch.ones(x.shape[axis]), torch.ones(x.shape[axis])
    scale[1], kept[1] = 1e-3, 0
    _, parts = scored(
        lambda x: x * scale.view(view), lambda x: x * (scale * kept).view(view), x, task="output-agreement"
    )

    assert {name for name in harmed(parts) if parts[name].kind == "column"} == {"output 0, column 1"}


def test_a_column_that_never_varies_is_not_harmed_by_rounding(scored):
    def dense(x):
        return torch.cat([x, torch.full_like(x[:, :1], 3)], 1)

    score, parts = scored(dense, lambda x: dense(x) + 1e-3, torch.randn(300, 2))

    assert score.comparison.drop < 0.01 and not harmed(parts)


@pytest.mark.parametrize(("shape", "quiet"), [((1, 64), 2), ((64,), 20), ((3,), 5)])
def test_quiet_rows_count_as_much_as_loud_ones(scored, shape, quiet):
    x = torch.randn(1000, *shape)
    x[::quiet] /= 1000
    score, parts = scored(lambda x: 2 * x, lambda x: (200 * x).round() / 100, x, task="output-agreement")

    assert score.comparison.drop == pytest.approx(100 / quiet, rel=0.2)
    assert score.divergence == pytest.approx(np.log(2) / quiet, rel=0.2)
    assert "rows with the smallest inputs" in harmed(parts) and "rows with the largest inputs" not in harmed(parts)


def test_values_that_merely_cross_zero_are_no_quiet_rows(scored):
    score, parts = scored(lambda x: x[:, :1], lambda x: x[:, :1] + 0.05 * x[:, 1:2], torch.randn(2000, 4))

    assert score.comparison.drop == pytest.approx(0.25, rel=0.15) and not harmed(parts, 0.3)


def test_regression_targets_in_unlike_units_each_count(scored):
    x, scale = torch.randn(1000, 2), torch.tensor([1e3, 1e-3])
    y = (x + 0.2 * torch.randn_like(x)) * scale

    def pruned(x):
        return x * torch.tensor([1, 0.7]) * scale

    score, parts = scored(lambda x: x * scale, pruned, x, y)
    before, after = ((guess - y).square().mean(0).sqrt().numpy() for guess in (x * scale, pruned(x)))

    assert parts["output 0, column 1"].drop == pytest.approx(100 * (after[1] / before[1] - 1), rel=1e-3)
    assert score.comparison.metric == pytest.approx(np.mean((after / y.std(0).numpy()) ** 2) ** 0.5, rel=1e-2)
    assert score.comparison.other_metrics["RMSE"] == pytest.approx(np.mean(after**2) ** 0.5, rel=1e-3)
    assert "output 0, column 1" in harmed(parts, 10) and parts["output 0, column 0"].drop == 0


@pytest.mark.parametrize("labelled", [True, False])
def test_every_output_is_compared_whichever_is_scored(scored, labelled):
    def outputs(x, shift=0.0):
        return {"logits": 5 * x[:, :3], "flag": x[:, 3] > 1.8 + shift, "depth": x[:, 4:] * (1 - shift)}

    x = torch.randn(2000, 6)
    score, parts = scored(outputs, lambda x: outputs(x, 0.5), x, x[:, :3].argmax(1) if labelled else None)
    lost = 100 * (x[:, 3][x[:, 3] > 1.8] <= 2.3).float().mean()

    assert parts["output logits"].drop == 0 and score.divergence > 0
    assert parts["class 1 of output flag"].drop == pytest.approx(lost.item())
    assert {"class 1 of output flag", "output depth"} <= harmed(parts) and "output flag" not in harmed(parts)
    flags = [change for change in score.breakdown.changes() if change.output == "flag"]
    assert [change.index for change in flags] == ((x[:, 3] > 1.8) & (x[:, 3] <= 2.3)).nonzero()[:, 0].tolist()
    assert {(change.dense, change.pruned) for change in flags} == {("1", "0")}


def test_a_second_head_is_scored_by_the_classes_that_it_gives(scored):
    def heads(x, shift=0.0):
        return 5 * x[:, :3], (x[:, 3:] + torch.tensor([shift, 0, 0])).softmax(1)

    x = torch.randn(1000, 6)
    _, parts = scored(heads, lambda x: heads(x, -0.4), x, x[:, :3].argmax(1))
    changed = 100 * (heads(x)[1].argmax(1) != heads(x, -0.4)[1].argmax(1)).float().mean()

    assert (parts["output 1"].metric_name, parts["output 1"].drop) == ("agreement", pytest.approx(changed.item()))


@pytest.mark.parametrize(("answer", "is_compared"), [("sentence_embedding", False), ("logits", True)])
def test_only_the_tokens_that_a_sentence_embedding_is_pooled_from_go_uncompared(scored, answer, is_compared):
    def outputs(x, kept=1):
        return {answer: 5 * x, "last_hidden_state": kept * x[:, None]}

    score, parts = scored(outputs, lambda x: outputs(x, 0), torch.randn(200, 3))

    assert (score.divergence > 0) == ("output last_hidden_state" in harmed(parts)) == is_compared


def test_a_rare_class_that_is_lost_is_harmed_though_accuracy_holds(scored):
    def dense(x, shift=0.0):
        return torch.cat([torch.zeros_like(x[:, :1]), x[:, :1] - 2.3 - shift], 1)

    x = torch.randn(6000, 2)
    y = (x[:, 0] + 0.1 * x[:, 1] > 2.3).long()
    score, parts = scored(dense, lambda x: dense(x, 0.3), x, y, labels=["ham", "spam, junk"])

    assert score.comparison.drop < 1 and harmed(parts) >= {"class spam"} and score.parts[0].name == "class spam"
    assert parts["class spam"].pruned == pytest.approx(100 * recall_score(y, dense(x, 0.3).argmax(1)))
    assert {(change.dense, change.pruned) for change in score.breakdown.changes()} == {("spam", "ham")}


def test_a_rare_class_that_is_drowned_in_false_alarms_is_harmed_too(scored):
    def dense(x, shift=0.0):
        return torch.cat([torch.zeros_like(x[:, :1]), x[:, :1] - 2.3 + shift], 1)

    x = torch.randn(6000, 2)
    y = (x[:, 0] + 0.1 * x[:, 1] > 2.3).long()
    score, parts = scored(dense, lambda x: dense(x, 0.25), x, y)

    assert score.comparison.drop < 1 and "class 1 (precision)" in harmed(parts) and "class 1" not in harmed(parts)
    assert parts["class 1 (precision)"].pruned == pytest.approx(100 * precision_score(y, dense(x, 0.25).argmax(1)))


def test_each_of_several_labels_has_its_own_f1(scored):
    x = torch.randn(1500, 4) - torch.tensor([0, 0, 0, 1.8])
    y, shift = (x + 0.2 * torch.randn_like(x) > 0).long(), torch.tensor([0, 0, 0, 0.6])
    _, parts = scored(lambda x: 4 * x, lambda x: 4 * (x - shift), x, y)

    expected = 100 * f1_score(y, x - shift > 0, average=None)
    assert [parts[f"class {number}"].pruned for number in range(4)] == pytest.approx(expected)
    assert {name for name in harmed(parts) if parts[name].kind == "class"} == {"class 3"}


def test_each_class_of_a_mask_has_its_own_iou(scored):
    x = torch.randn(80, 3, 8, 8) - torch.tensor([0, 0, 1.5]).view(3, 1, 1)
    shift = torch.tensor([0, 0, 0.8]).view(3, 1, 1)
    _, parts = scored(lambda x: 4 * x, lambda x: 4 * (x - shift), x, x.argmax(1))

    expected = 100 * jaccard_score(x.argmax(1).flatten(), (x - shift).argmax(1).flatten(), average=None)
    assert [parts[f"class {number}"].pruned for number in range(3)] == pytest.approx(expected)
    assert "class 2" in harmed(parts)


def test_the_interval_of_a_class_that_only_loses_is_a_beta_interval_widened_for_the_number_of_parts():
    kept = np.array([0] * 7 + [1] * 33 + [1] * 40)
    ours, dense = np.stack([kept, np.ones(80)], 1), np.ones((80, 2))
    first, _ = score_parts([class_tally("agreement", np.repeat([0, 1], [40, 40]), ours, dense, str, can_gain=False)])

    assert first.drop_interval == pytest.approx((100 * beta.ppf(0.025, 7, 33.5), 100 * beta.ppf(0.975, 7.5, 33)))


def simulated(random, rows, classes, lost, gained):
    """Items of a model that turns these shares of all rows wrong and right."""
    labels, fate = random.integers(classes, size=rows), random.random(rows)
    dense_is_right = (fate >= gained) & (fate < 0.9)
    is_right = (fate < gained) | (dense_is_right & (fate >= gained + lost))
    return [np.stack([(labels + ~right) % classes, labels], 1) for right in (is_right, dense_is_right)]


@pytest.mark.parametrize(("classes", "rows"), [(10, 200), (10, 5000), (1000, 5000)])
def test_a_model_that_loses_nothing_is_seldom_harmed(classes, rows):
    """It changes a tenth of its answers, and the limit is 0, so that any sure loss would count."""
    random = np.random.default_rng(0)
    runs = [score_parts(CLASSIFICATION.tallies(*simulated(random, rows, classes, 0.05, 0.05), ())) for _ in range(100)]

    assert np.mean([any(part.is_harmed(0) for part in parts) for parts in runs]) <= 0.05


@pytest.mark.parametrize("gained", [0, 0.03])
def test_a_model_that_loses_twice_the_limit_seldom_meets_it_on_200_rows(gained):
    random, dense = np.random.default_rng(0), Figures(metric=90, macs=1, params=1, latency_ms=1)

    def verdict(max_drop, lost):
        scored = compare(CLASSIFICATION, *simulated(random, 200, 10, lost, gained), seed=0)
        return Judgement(GoalCheck(Goal(max_drop=max_drop), "macs", dense), scored, [], 0.5, None).verdict

    for max_drop in (1, 3):
        verdicts = [verdict(max_drop, 2 * max_drop / 100 + gained) for _ in range(100)]
        assert verdicts.count("met") <= 5 and verdicts.count("unsettled") > 0
    assert [verdict(8, gained) for _ in range(10)].count("met") >= 9


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("regression", {"output": 1, "variance": 4.0}),
        ("output-agreement", {"variances": [0, 4.0]}),
    ],
)
def test_a_stored_task_with_one_variance_keeps_its_divergence(name, stored):
    task, x = task_named(name)(**in_todays_form(name, stored)), torch.zeros(5, 3)

    assert task.whole_divergence([x + 9, x + 1], [x, x], Batch((x,))) == 0.25
