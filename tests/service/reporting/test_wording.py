import math

import pytest

from pruning.runtimes.options import LatencyOptions
from search.spec import Budget, Goal
from service.reporting import wording
from tests.service.fake_engine.parts import fake_parts
from tests.service.synthetic import synthetic_job


@pytest.mark.parametrize(
    ("goal", "figures", "sentence"),
    [
        ({"speedup": 2}, {"speedup": 2.14, "drop": 0.42}, "Goal met: 2.1x faster, 0.4 points lost"),
        ({"speedup": 2}, {"speedup": 1.97, "verdict": "missed"}, "Goal missed: 1.9x faster, nothing lost"),
        (
            {"macs": 0.5},
            {"speedup": 0.88, "drop": -0.3},
            "Goal met: 49% of the MACs, 0.88x the speed, 0.3 points gained",
        ),
        ({"max_drop": 5}, {"speedup": 2.3, "drop": 4, "higher_is_better": False}, "Goal met: 2.3x faster, 4.0% worse"),
        ({"latency_ms": 2}, {}, "Goal met: 1.50 ms, 2.0x faster, nothing lost"),
        ({"size_mb": 7}, {}, "Goal met: 6.80 MB, 2.0x faster, nothing lost"),
        (
            {"max_drop": 1},
            {"verdict": "unsettled", "conclusive": False, "samples_to_settle": 1200},
            "Goal unsettled: 2.0x faster, nothing lost; about 1,200 test samples would settle it",
        ),
        (
            {"max_drop": 1},
            {"verdict": "unsettled", "conclusive": False},
            "Goal unsettled: 2.0x faster, nothing lost; no practical number of test samples would settle it",
        ),
        (
            {"max_drop": 1},
            {"conclusive": False, "samples_to_settle": 1200},
            "Goal met, but not conclusive: 2.0x faster, nothing lost; about 1,200 test samples would settle it",
        ),
        (
            {"max_drop": 1},
            {"verdict": "missed", "parts": fake_parts(["class 7"])},
            "Goal missed: 2.0x faster, nothing lost; pruning harms class 7",
        ),
        ({"max_drop": 1}, {"verified": False}, "Goal met on the validation data: 2.0x faster, nothing lost"),
        ({}, {"speedup": 3, "drop": 0.04, "verdict": None}, "3.0x faster, 0.04 points lost"),
    ],
)
def test_the_headline_says_what_was_reached(goal, figures, sentence):
    report = synthetic_job().report
    pruned = report.pruned.model_copy(update={"macs": report.dense.macs * 49 // 100, "latency_ms": 1.5, "size_mb": 6.8})
    changes = {"spec": {"goal": goal}, "pruned": pruned, "verdict": "met", "speedup": 2, "drop": 0} | figures
    assert wording.headline(report.model_copy(update=changes)) == sentence


def test_goals_and_budgets_read_as_phrases():
    assert wording.goal_text(Goal(macs=0.35, max_drop=1), True) == "Keep 35% of the MACs, drop at most 1 point"
    assert wording.goal_text(Goal(max_drop=0), False) == "Drop at most 0%"
    assert wording.budget_text(Budget()) == "10 minutes"
    assert wording.budget_text(Budget(trials=2000, minutes=1)) == "2,000 trials or 1 minute"


def test_figures_keep_their_digits_at_any_size():
    assert [wording.amount(count) for count in (12, 999_600, 40_813_000, None)] == [
        "12",
        "1 M",
        "40.8 M",
        wording.MISSING,
    ]
    assert [wording.figure(value) for value in (91.734, 0.01234, math.nan)] == ["91.73", "0.0123", wording.MISSING]
    assert [wording.duration(seconds) for seconds in (0.42, 59.7, 3725)] == ["0.4 s", "1 min 0 s", "1 h 2 min"]


@pytest.mark.parametrize(("runtime", "label"), [("onnxruntime", "ONNX Runtime"), ("added", "added")])
def test_a_runtime_without_a_label_goes_by_its_name(runtime, label):
    latency = LatencyOptions.model_construct(runtime=runtime)
    assert wording.latency_text(latency) == f"{label} on CPU, batch 1, 1 thread"
