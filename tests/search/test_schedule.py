"""The allocator and the schedule, on a made-up space where the right answers can be worked out."""

import itertools

import numpy as np
import pytest

from pruning.plan import Plan, Precision
from search.policy.allocation import Allocator
from search.policy.cost_model import CostModel
from search.policy.standings import latest_timings, trial_of
from search.records import (
    Finish,
    Run,
    RunRequest,
    Wait,
)
from search.space import PrecisionOption, ScaleOption
from tests.search.world import OPTIONS, World, damage, make_space


@pytest.mark.parametrize("budget", [0.2, 0.5, 0.8])
def test_the_allocation_is_about_the_best_plan_that_fits(budget):
    space = make_space()
    share = space.costs.share("macs")
    plans = (
        space.decode(np.array(w), np.array([d])) for w in itertools.product(OPTIONS, repeat=3) for d in (False, True)
    )
    best = min(damage(space, plan) for plan in plans if share(*space.encode(plan)) <= budget)
    allocator = Allocator(space, share)
    plan = allocator.allocate(budget, np.ones(3), np.ones(1))

    assert share(*space.encode(plan)) <= budget
    assert damage(space, plan) <= 1.03 * best < damage(space, allocator.uniform(budget))


def test_timings_correct_the_cost_model():
    space, plan = make_space("latency"), Plan(widths=dict.fromkeys("abc", 32))
    timings = [(Plan(widths=dict.fromkeys("abc", n)), 0.8 + 0.2 * n / 64) for n in (16, 48)]

    assert CostModel(space).predict("latency", plan) < 0.7
    assert CostModel(space, timings).predict("latency", plan) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("goal", [{"macs": 0.5}, {"max_drop": 1}, {}])
def test_the_minutes_are_kept_and_most_go_to_fine_tuning(goal):
    world = World(goal=goal, budget={"minutes": 5})
    winner = world.finish()

    assert 270 <= world.elapsed + world.space.verify_seconds <= 300.5
    assert sum(run.outcome.seconds for run in world.runs if run.order.rung) > 180
    assert winner.order.rung == 2
    assert winner.outcome.drop_bound <= goal.get("max_drop", 99)


def test_with_both_limits_the_trials_end_the_search_early():
    world = World(goal={"macs": 0.5}, budget={"minutes": 60, "trials": 4})
    world.finish()

    assert len({run.order.trial for run in world.runs}) == 4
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

    assert world.finish().order.origin == "allocated"
    assert len(world.runs) == 1


@pytest.mark.parametrize(("trial_seconds", "origins"), [(30, ["allocated", "uniform"]), (100, ["allocated"])])
def test_the_uniform_cut_is_left_out_where_it_would_take_much_from_fine_tuning(trial_seconds, origins):
    world = World(goal={"macs": 0.5}, budget={"minutes": 15})
    world.trial_seconds = trial_seconds
    assert world.finish().order.rung == 2
    assert [run.order.origin for run in world.runs if not run.order.rung] == origins


@pytest.mark.parametrize(("has_files", "kept_free"), [(True, 25), (False, 100)])
def test_a_finalist_gets_the_time_of_a_repair_that_it_does_not_need(has_files, kept_free):
    world = World(goal={"macs": 0.5}, budget={"minutes": 15})
    world.trial_seconds = 100
    world.run_until(lambda order: order.rung)
    world.runs[0].outcome.has_files, world.runs[0].outcome.scoring_seconds = has_files, 20
    assert world.decide().slice.deadline == 15 * 60 - world.space.verify_seconds - kept_free


def test_a_speed_up_that_fades_when_timed_again_does_not_win():
    world = World(
        "latency",
        lambda order: 1.2 if order.rung and order.trial < 4 else 1,
        goal={"speedup": 1.5},
        budget={"trials": 9},
    )
    winner = world.finish()
    own = [run for run in world.runs if run.order.trial == winner.order.trial]

    assert trial_of(world.spec, world.preparation, own).speedup >= 1.5
    assert winner.order.rung == 2


def test_a_good_plan_that_misses_the_speed_is_made_again_nearer_to_it():
    world = World("latency", lambda order: 0.8, goal={"speedup": 1.5}, budget={"trials": 4}, fine_tune=False)
    world.finish()
    first, again = (world.runs[number] for number in (0, 3))

    assert world.runs[2].order.notes.params["depth"] != 0
    assert again.order.origin == "allocated"
    assert 1.5 <= again.outcome.timing.speedup < first.outcome.timing.speedup


STATIC, MIXED = Precision(method="static"), Precision(method="static", float_layers=("a",))


def with_int8(damage, mixed_damage=0.05, **spec):
    """int8 alone is three times as fast, and twice with one layer in float."""
    world = World("latency", **spec)
    world.space.int8_alone = STATIC
    world.space.precisions = [
        PrecisionOption(precision=STATIC, damage=damage, latency_share=1 / 3),
        PrecisionOption(precision=MIXED, damage=mixed_damage, latency_share=1 / 2),
        PrecisionOption(),
    ]
    return world


@pytest.mark.parametrize(
    ("damage", "mixed_damage", "precision"), [(0.1, 0.05, STATIC), (30, 0.05, MIXED), (30, 20, Precision())]
)
def test_the_precision_that_loses_least_at_the_goal_wins(damage, mixed_damage, precision):
    world = with_int8(damage, mixed_damage, goal={"speedup": 4 if damage < 1 else 2.2}, budget={"trials": 6})
    winner = world.finish()

    assert (winner.order.precision, winner.order.rung) == (precision, 2)
    assert world.runs[winner.order.trial].outcome.timing.speedup >= world.spec.goal.speedup


def test_a_job_that_int8_alone_satisfies_ends_without_fine_tuning():
    world = with_int8(0.1, goal={"speedup": 2.5}, budget={"minutes": 10})

    assert world.finish().order.origin == "int8"
    assert world.elapsed < 40


@pytest.mark.parametrize(("damage", "least_speedup"), [(0.1, 3.3), (5, 1.9)])
def test_max_drop_builds_on_int8_or_falls_back_to_a_slower_precision(damage, least_speedup):
    world = with_int8(damage, goal={"max_drop": 1}, budget={"minutes": 3})
    winner = world.finish()

    assert "int8" in [run.order.origin for run in world.runs]
    assert winner.outcome.drop_bound <= 1
    assert latest_timings(world.runs)[winner.order.trial].speedup > least_speedup


@pytest.mark.parametrize(("damage", "scale"), [(0.01, 0.75), (50, 1)])
def test_images_shrink_only_where_that_loses_less_than_narrowing(damage, scale):
    world = World(goal={"macs": 0.4}, budget={"trials": 3})
    smaller = make_space().costs
    for term in smaller.terms:
        term.constant *= 0.75**2
    world.space.scales = [ScaleOption(scale=0.75, damage=damage, costs=smaller)]
    winner = world.finish()

    assert winner.order.scale == scale
    assert 0.35 * 192000 < winner.outcome.macs <= 0.4 * 192000


def test_several_workers_get_different_trials_and_wait_for_each_other():
    world = World(goal={"macs": 0.5}, budget={"trials": 4})
    while isinstance(step := world.decide(slots=8), RunRequest):
        world.runs.append(Run(order=step, status="running"))

    assert step == Wait()
    assert len({str(run.order.ratios) for run in world.runs}) == 4


def test_a_job_whose_trials_all_fail_gives_up():
    world = World(goal={"macs": 0.5})
    while isinstance(step := world.decide(), RunRequest):
        world.runs.append(Run(order=step, status="failed"))

    assert (step, len(world.runs)) == (Finish(winner=None), 4)
