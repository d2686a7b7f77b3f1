import pytest

from pruning.timing.clock import Length
from search.spec import JobSpec
from search.steps.stopwatch import final_length


@pytest.mark.parametrize(
    ("goal", "budget", "seconds"),
    [
        ({"speedup": 2}, {"minutes": 10}, 15),
        ({"speedup": 2}, {"minutes": 600}, 30),
        ({"speedup": 2}, {"trials": 5}, 4),
        ({"macs": 0.5}, {"minutes": 10}, 4),
    ],
)
def test_a_promised_speedup_is_timed_longer_when_the_budget_allows(goal, budget, seconds, monkeypatch):
    monkeypatch.setattr("search.steps.stopwatch.FINAL", Length(4, 13))

    assert final_length(JobSpec.model_validate({"goal": goal, "budget": budget})) == (pytest.approx(seconds), 13, True)
