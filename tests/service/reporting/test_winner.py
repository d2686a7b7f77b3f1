import pytest

from search.spec import Goal
from service.reporting.winner import why_it_won
from tests.service.synthetic import synthetic_job


@pytest.mark.parametrize(
    ("goal", "met", "winner", "reason"),
    [
        ({"speedup": 1.5}, [False, True, True], 1, "lowest divergence"),
        ({"speedup": 1.5}, [False, True, True], 1, "Trial 1 has 0.200; trial 2 has 0.300."),
        ({"speedup": 1.5}, [False, True, True], 2, "Trial 2 has 0.300; trial 1 has 0.200, but was not verified."),
        ({"speedup": 3, "max_drop": 0}, [False] * 3, 2, "Trial 2 has 0.300, and no other trial qualifies."),
        ({"speedup": 5}, [False] * 3, 2, "No trial with files reaches the latency asked for"),
        (
            {"max_drop": 1},
            [True, True, False],
            1,
            "least latency wins. Trial 1 has 50.0% of the dense model's; trial 0",
        ),
        ({"max_drop": 0}, [False] * 3, 0, "No trial's drop is surely within the limit"),
        ({}, [True] * 3, 1, "the knee"),
    ],
)
def test_the_reason_follows_the_goal(goal, met, winner, reason):
    job = synthetic_job(trials=3)
    job.spec.goal, job.report.trial = Goal(**goal), winner
    for trial, speedup, divergence, is_met in zip(job.trials, (1.25, 2, 4), (0.1, 0.2, 0.3), met, strict=True):
        trial.timing.speedup, trial.divergence, trial.goal_met = speedup, divergence, is_met
        trial.results = []
    assert reason in why_it_won(job.spec, job.preparation, job.trials, job.report)


def test_a_winner_whose_earlier_weights_met_the_goal_is_not_said_to_miss_it():
    job = synthetic_job(trials=1)
    job.spec.goal = Goal(max_drop=1)
    job.trials[0].goal_met, job.trials[0].results[0].goal_met = False, True
    assert "those weights are the result" in why_it_won(job.spec, job.preparation, job.trials, job.report)


def test_a_trial_that_harms_a_part_is_no_rival():
    job = synthetic_job(trials=3)
    job.spec.goal, job.report.trial = Goal(speedup=1.5, max_drop=1), 1
    for trial, divergence in zip(job.trials, (0.1, 0.2, 0.3), strict=True):
        trial.timing.speedup, trial.divergence, trial.goal_met, trial.results = 2, divergence, False, []
    job.trials[0].harmed = ["class 7"]
    reason = why_it_won(job.spec, job.preparation, job.trials, job.report)
    assert "and harm no part" in reason and reason.endswith("Trial 1 has 0.200; trial 2 has 0.300.")
