"""The figures behind the tables and plots."""

import json
import math

from search.model_summary import LayerSummary
from search.records import CurvePoint
from search.spec import Goal, JobSpec
from service.reporting import plots
from service.reporting.layers import layer_widths
from service.schemas import TrialResult
from tests.service.synthetic import synthetic_job


def test_a_layer_loses_the_outputs_of_each_of_its_groups():
    job = synthetic_job("g", groups=3)
    fused = LayerSummary(
        name="fused", operator="linear", width=300, macs=1, params=1, time_ms=None, groups={"g.0": 192, "g.1": 64}
    )
    job.preparation.model.layers.append(fused)
    trial = job.trials[0].model_copy(update={"widths": {"g.0": 48, "g.1": 60, "g.2": 64}, "dropped": ["g.block"]})
    kept = {row.name: row.kept for row in layer_widths(job.preparation.model, [trial])}
    assert kept == {"g.0": [48], "g.1": [60], "g.2": [0], "fused": [300 - 3 * 16 - 4]}


def test_the_record_counts_every_result_but_only_results_that_meet_the_goal():
    job = synthetic_job(trials=2)

    def result(seconds, metric, met):
        return TrialResult(
            fine_tuned=False, metric=metric, drop=92 - metric, speedup=2, goal_met=met, elapsed_seconds=seconds
        )

    job.trials[0].results = [result(2, 88, True), result(4, 90, True)]
    job.trials[1].results = [result(1, 91, False), result(3, 87, True)]
    points = plots.history(job.spec.goal, job.preparation, job.trials)["points"]
    assert [(point["number"], point["record"]) for point in points] == [(1, None), (0, 88), (1, 88), (0, 90)]
    job.preparation.higher_is_better = False
    assert plots.history(job.spec.goal, job.preparation, job.trials)["points"][-1]["record"] == 87


def test_the_goal_region_follows_the_direction_of_the_metric():
    job = synthetic_job()
    spec = JobSpec(goal=Goal(macs=0.25, max_drop=50))
    limits = plots.tradeoff(spec, job.preparation, job.trials, None)["goal"]
    assert limits == {"metric": 42, "speedup": None, "macs": 25, "params": None}
    job.preparation.higher_is_better = False
    assert plots.tradeoff(spec, job.preparation, job.trials, None)["goal"]["metric"] == 138


def test_the_front_is_joined_only_along_costs_that_order_it():
    job = synthetic_job()
    max(job.trials, key=lambda trial: trial.speedup).params = 10**9
    assert plots.tradeoff(job.spec, job.preparation, job.trials, None)["front_axes"] == ["speedup", "macs"]


def test_a_diverged_trial_leaves_the_plots_valid_json():
    job = synthetic_job(trials=3)
    for result in (job.trials[1], *job.trials[1].results):
        result.metric = math.nan
    job.trials[1].curve = [CurvePoint(step=0, seconds=0, loss=math.inf)]
    drawn = [
        plots.tradeoff(job.spec, job.preparation, job.trials, 0),
        plots.history(job.spec.goal, job.preparation, job.trials),
        plots.curves(job.trials),
    ]
    tradeoff, history, _ = json.loads(json.dumps(drawn, allow_nan=False))
    assert [{point["number"] for point in plot["points"]} for plot in (tradeoff, history)] == [{0, 2}, {0, 2}]
