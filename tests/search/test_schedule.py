"""The allocator and the schedule, on a made-up space where the right answers can be worked out."""

import itertools

import numpy as np
import pytest

from pruning.costs import Term
from pruning.plan import FLOAT, STATIC_INT8, Plan, plan_of
from search.planning.allocation import Allocator
from search.planning.cost_model import CostModel
from search.planning.planner import Planner
from search.records import TrialScore
from search.runs import BaseStep, Finish, Run, Wait
from search.space import SchemeOption, Timed
from search.trials import trial_of
from tests.search.world import World, harm, is_training, make_space


@pytest.mark.parametrize("budget", [0.2, 0.5, 0.8])
def test_the_allocation_is_about_the_best_plan_that_fits(budget):
    space = make_space()
    share, every = space.costs.share("macs"), np.array([*itertools.product(*(c.options for c in space.choices))])
    best = min(harm(space, plan_of(space.choices, values)) for values in every[share(every) <= budget])
    allocator = Allocator(space, share, share, {})
    expected, values = allocator.allocate(budget, np.ones(4))

    assert share(values) <= budget and expected == pytest.approx(harm(space, plan_of(space.choices, values)))
    assert expected <= 1.03 * best < harm(space, plan_of(space.choices, allocator.uniform(budget)))


def test_timings_correct_the_cost_model():
    space, plan = make_space("latency"), Plan(choices={"narrow": dict.fromkeys("abc", 32)})
    timings = [(Plan(choices={"narrow": dict.fromkeys("abc", n)}), 0.8 + 0.2 * n / 64) for n in (16, 48)]

    assert CostModel(space).predict("latency", plan) < 0.7
    assert CostModel(space, timings).predict("latency", plan) == pytest.approx(0.9, abs=0.03)


def test_a_plan_that_is_just_over_its_budget_is_mended_by_a_little(monkeypatch):
    space, given, allocate = make_space("latency"), [], Planner._allocate
    corrections = iter([1, 1.004, 1.004, 1.004])
    monkeypatch.setattr(CostModel, "correction", lambda *_: next(corrections, 1.004))
    monkeypatch.setattr(
        Planner, "_allocate", lambda self, budget, *a, **k: given.append(budget) or allocate(self, budget, *a, **k)
    )
    planner = Planner(space, CostModel(space))
    exact = planner.model.predict("latency", planner._allocate(0.6, {}, space.schemes[0], {}).plan) + 1e-9

    planner.plan(exact, {})

    assert len(given) > 3 and min(given) > 0.95 * exact


def test_a_trials_timing_overrules_that_of_a_draft_as_near():
    space = make_space("latency")
    draft, plan, trial = (Plan(choices={"narrow": {"a": n, "b": 32, "c": 32}}) for n in (28, 32, 36))
    space.timings.append(Timed(plan=draft, share=0.7))
    model = CostModel(space, [(trial, 0.5)])

    assert model.predict("latency", plan) * model.correction("latency", plan) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("goal", [{"macs": 0.5}, {"max_drop": 1}, {}])
def test_the_minutes_are_kept_and_most_go_to_fine_tuning(goal):
    world = World(goal=goal, budget={"minutes": 5})
    winner = world.finish()

    assert 270 <= world.elapsed + world.space.verify_seconds <= 300.5
    assert sum(run.outcome.seconds for run in world.runs if run.step.kind == "train") > 180
    assert winner.step.kind == "train"
    assert winner.outcome.drop_bound <= goal.get("max_drop", 99)


def test_with_both_limits_the_trials_end_the_search_early():
    world = World(goal={"macs": 0.5}, budget={"minutes": 60, "trials": 4})
    world.finish()

    assert len({run.step.trial for run in world.runs}) == 4
    assert world.elapsed < 200


@pytest.mark.parametrize(("limit", "most_macs"), [(0.3, 0.95), (1, 0.6), (6, 0.25)])
def test_a_few_trials_find_the_limit_whether_it_is_tight_or_loose(limit, most_macs):
    winner = World(goal={"max_drop": limit}, budget={"minutes": 0.9}).finish().outcome

    assert winner.drop_bound <= limit
    assert winner.macs <= most_macs * 192000


def test_max_drop_is_judged_by_the_upper_bound_and_not_the_drop():
    world = World(goal={"max_drop": 1}, budget={"trials": 12}, fine_tune=False)
    winner = world.finish().outcome
    cheapest = min(world.runs, key=lambda run: run.outcome.macs)
    cheapest.outcome.drop, cheapest.outcome.drop_bound = 0.9, 1.1

    assert cheapest.outcome.macs < winner.macs
    assert world.finish().outcome == winner


def test_without_a_goal_the_winner_lies_inside_the_curve():
    world = World(budget={"trials": 12})
    winner, macs = world.finish().outcome, [run.outcome.macs for run in world.runs]

    assert min(macs) < winner.macs < max(macs)


def test_a_budget_that_fits_one_trial_spends_it_on_the_allocation():
    world = World(goal={"macs": 0.5}, budget={"minutes": 0.5})

    assert world.finish().step.origin == "allocated"
    assert len(world.runs) == 1


@pytest.mark.parametrize(("trial_seconds", "origins"), [(30, ["allocated", "uniform"]), (50, ["allocated"])])
def test_the_uniform_cut_is_left_out_where_it_would_take_much_from_fine_tuning(trial_seconds, origins):
    world = World(goal={"macs": 0.5}, budget={"minutes": 15})
    world.trial_seconds = trial_seconds
    assert world.finish().step.kind == "train"
    assert [run.step.origin for run in world.runs if run.step.kind != "train"] == origins


@pytest.mark.parametrize(("has_files", "kept_free"), [(True, 25), (False, 100)])
def test_a_fine_tune_gets_the_time_of_a_repair_that_it_does_not_need(has_files, kept_free):
    world = World(goal={"macs": 0.5}, budget={"minutes": 15})
    world.trial_seconds = 100
    world.run_until(is_training)
    world.runs[0].outcome.has_files, world.runs[0].outcome.scoring_seconds = has_files, 20
    assert world.decide().slice.deadline == 15 * 60 - world.space.verify_seconds - kept_free


def test_a_speed_up_that_fades_when_timed_again_does_not_win():
    world = World(
        "latency",
        lambda step: 1.2 if step.kind == "measure" and step.trial < 4 else 1,
        goal={"speedup": 1.5},
        budget={"minutes": 3},
    )
    winner = world.finish()
    own = [run for run in world.runs if run.step.trial == winner.step.trial]

    assert trial_of(world.spec, world.preparation, own).speedup >= 1.5
    assert winner.step.kind == "train"


@pytest.mark.parametrize("slowdown", [0.4, 0.8, 1.2])
def test_a_plan_far_from_the_goal_is_made_again_before_any_fine_tune(slowdown):
    """The device rewards a cut more, or less, than the cost model first takes it to."""

    def unlike_the_prior(step):
        return slowdown ** (2 * (1 - world.space.costs.count("macs", step.plan) / 192000))

    world = World("latency", unlike_the_prior, goal={"speedup": 1.5}, budget={"minutes": 2})
    trained, speedups = world.run_until(is_training).trial, world.state().timings

    assert abs(speedups[0].speedup / 1.5 - 1) > 0.1
    assert 1.5 <= speedups[trained].speedup <= 1.5 * 1.09
    assert [step.trial for step in world.state().measures] == [trained]


def test_a_job_that_is_short_of_its_goal_aims_again_rather_than_fine_tune():
    world = World("latency", lambda step: 1.15, goal={"speedup": 1.5}, budget={"minutes": 2})
    world.trial_seconds = 45
    winner = world.finish()

    assert world.state().timings[0].speedup < 1.5 <= world.state().timings[winner.step.trial].speedup
    assert len(world.state().cuts) == 2


STATIC, MIXED = STATIC_INT8, STATIC_INT8.model_copy(update={"float_layers": ("a",)})


def with_int8(harm, mixed_harm=0.05, **spec):
    """int8 alone is three times as fast, and twice with one layer in float."""
    world = World("latency", **spec)
    world.space.int8_alone = STATIC
    world.space.schemes = [
        SchemeOption(scheme=STATIC, harm=harm, latency_share=1 / 3),
        SchemeOption(scheme=MIXED, harm=mixed_harm, latency_share=1 / 2),
        SchemeOption(),
    ]
    return world


@pytest.mark.parametrize(("harm", "mixed_harm", "precision"), [(0.1, 0.05, STATIC), (30, 0.05, MIXED), (30, 20, FLOAT)])
def test_the_precision_that_loses_least_at_the_goal_wins(harm, mixed_harm, precision):
    world = with_int8(harm, mixed_harm, goal={"speedup": 4 if harm < 1 else 2.2}, budget={"trials": 6})
    winner = world.finish()

    assert (winner.step.plan.scheme, winner.step.kind) == (precision, "train")
    assert world.state().timings[winner.step.trial].speedup >= world.spec.goal.speedup


def test_a_job_that_int8_alone_satisfies_ends_without_fine_tuning():
    world = with_int8(0.1, goal={"speedup": 2.5}, budget={"minutes": 10})

    assert world.finish().step.origin == "int8"
    assert world.elapsed < 40


@pytest.mark.parametrize(("harm", "least_speedup"), [(0.1, 3.3), (5, 1.9)])
def test_max_drop_builds_on_int8_or_falls_back_to_a_slower_precision(harm, least_speedup):
    world = with_int8(harm, goal={"max_drop": 1}, budget={"minutes": 3})
    winner = world.finish()

    assert "int8" in [cut.origin for cut in world.state().cuts]
    assert winner.outcome.drop_bound <= 1
    assert world.state().timings[winner.step.trial].speedup > least_speedup


@pytest.mark.parametrize(("harm", "scale"), [(0.01, 0.75), (50, 1)])
def test_images_shrink_only_where_that_loses_less_than_narrowing(harm, scale):
    world = World(space=make_space(smaller_images_harm=harm), goal={"macs": 0.4}, budget={"trials": 3})
    winner = world.finish()

    assert winner.step.plan.image_scale == scale
    assert 0.35 * 192000 < winner.outcome.macs <= 0.4 * 192000


def test_several_workers_get_different_trials_and_wait_for_each_other():
    world = World(goal={"macs": 0.5}, budget={"trials": 4})
    while isinstance(step := world.decide(slots=8), BaseStep):
        world.runs.append(Run(step=step, status="running"))

    assert step == Wait()
    assert len({str(run.step.plan) for run in world.runs}) == 4


def test_a_job_whose_trials_all_fail_gives_up():
    world = World(goal={"macs": 0.5})
    while isinstance(step := world.decide(), BaseStep):
        world.runs.append(Run(step=step, status="failed"))

    assert (step, len(world.runs)) == (Finish(winner=None), 4)


def test_layers_in_float_weigh_as_much_after_an_embedding_has_shrunk():
    space, mixed = make_space("size"), STATIC_INT8.model_copy(update={"float_layers": ("a",)})
    # Block c stands for an embedding: nine tenths of the parameters, and no MACs.
    terms = [*space.costs.terms[:2], *(Term(kind="params", constant=n, sizes=(at,)) for at, n in enumerate((1, 1, 18)))]
    schemes = [SchemeOption(scheme=STATIC_INT8, size_share=0.25), SchemeOption(scheme=mixed, size_share=0.3)]
    space = space.model_copy(update={"costs": space.costs.model_copy(update={"terms": terms}), "schemes": schemes})
    trimmed = Plan(choices={"narrow": {"c": 4}})
    lean, heavy = (CostModel(space).predict("size", trimmed.with_scheme(each)) for each in (STATIC_INT8, mixed))

    assert lean == pytest.approx(0.25 * (0.1 + 0.9 / 16)) and heavy - lean == pytest.approx(0.05)


def test_a_trial_that_only_just_reaches_a_speed_loses_to_one_with_room_for_noise():
    check = World("latency", goal={"speedup": 1.5}).state().goal_check
    missing, marginal, sure = (TrialScore(1 / speedup, speedup, 0, 0) for speedup in (1.49, 1.51, 1.55))

    assert sorted([missing, marginal, sure], key=check.rank) == [sure, marginal, missing]
