import math

from service.dashboard.trial_table import ROWS, trial_table
from tests.service.synthetic import synthetic_job


def test_trials_without_the_figure_come_last_in_both_directions():
    trials = synthetic_job(trials=ROWS + 2).trials
    trials[3].metric, trials[5].metric = None, math.nan
    for sort in ("metric", "-metric"):
        metrics = [trial.metric for trial in trial_table(trials, sort, 1).rows]
        assert metrics == sorted(metrics, reverse=sort == "-metric")
        assert [trial.number for trial in trial_table(trials, sort, 99).rows] == [3, 5]
    assert trial_table(trials, "ratios", 1).rows[0].number == ROWS + 1
