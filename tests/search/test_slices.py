"""Fine-tuning in slices: what the schedule asks for, and that the engine resumes exactly."""

import pytest
import torch
from safetensors.torch import load_file

from search.fine_tunes import fine_tune_warnings, fine_tunes
from search.forecast import expected_end
from search.policy.state import SearchState
from search.records import STATE_FILE, Failure
from search.runs import BaseStep, Run
from search.spec import Budget
from search.steps import prepared_job
from search.steps.context import StepContext
from tests.search import world as made_up


class World(made_up.World):
    """Slow trials, so that few are needed to reach the fine-tune."""

    trial_seconds = 8


FAILURE = Failure(code="out_of_memory", detail="The device is out of memory.", remedy="")


def is_second_slice(step):
    return step.kind == "train" and step.slice.resumes is not None


@pytest.mark.parametrize("minutes", [2, 10, 60])
def test_a_slice_lasts_at_most_a_minute_and_saving_takes_under_a_twentieth(minutes):
    world = World(goal={"macs": 0.5}, budget={"minutes": minutes})
    world.trial_seconds = 2 * minutes
    world.finish()
    final = fine_tunes(world.runs)[-1]

    assert len(final.slices) > 3
    assert max(result.seconds for _, result in final.results[:-1]) <= 61
    assert 0.5 * (len(final.slices) - 1) <= 0.05 * final.trained.seconds
    assert world.elapsed + world.space.verify_seconds == pytest.approx(60 * minutes, abs=1)


def test_time_that_a_crash_took_comes_out_of_the_fine_tune():
    world = World(goal={"macs": 0.5}, budget={"minutes": 5})
    step = world.run_until(lambda step: step.kind == "train" and step.slice.seconds is None)
    world.elapsed += step.seconds - 3

    assert step.started_at(world.elapsed).seconds == pytest.approx(3)
    assert step.started_at(world.elapsed + 100).seconds == 0


@pytest.mark.parametrize(("goal", "trials"), [({"macs": 0.5}, None), ({"macs": 0.5}, 1), ({"max_drop": 1}, None)])
def test_the_time_of_a_failed_fine_tune_is_used_and_the_report_says_so(goal, trials):
    world = World(goal=goal, budget={"minutes": 10, "trials": trials})
    step = world.run_until(lambda step: step.kind == "train")
    world.runs.append(Run(step=step, status="failed", error=FAILURE))
    winner = world.finish()

    assert winner.step.kind == "train"
    assert (winner.step.trial == step.trial) == (trials == 1)
    assert trials or world.elapsed > 550
    assert fine_tune_warnings(world.runs, winner.step) == [
        f"The fine-tune of trial {step.trial} failed: The device is out of memory."
    ]


def test_a_failed_slice_is_tried_again_from_the_saved_state_but_not_for_ever():
    world = World(goal={"macs": 0.5}, budget={"minutes": 10})
    first = world.run_until(is_second_slice)
    world.runs.append(Run(step=first, status="failed", error=FAILURE))
    assert world.decide().slice.resumes == first.slice.resumes

    while isinstance(step := world.decide(), BaseStep):
        world.runs.append(Run(step=step, status="failed", error=FAILURE))
    assert sum(run.status == "failed" for run in world.runs) == 5
    assert world.decide().winner == first.slice.resumes


@pytest.mark.parametrize("goal", [{"macs": 0.5}, {"max_drop": 1}])
def test_more_minutes_go_to_a_fine_tune_that_was_cancelled(goal):
    world = World(goal=goal, budget={"minutes": 10})
    step = world.run_until(is_second_slice)
    world.runs.append(Run(step=step, status="cancelled"))
    world.spec.budget = Budget(minutes=world.elapsed / 60 + 5)

    assert (world.decide().slice.resumes, world.decide().slice.trained) == (step.slice.resumes, step.slice.trained)
    assert world.finish().step.kind == "train"
    assert world.elapsed <= world.spec.budget.seconds


@pytest.mark.parametrize(("before", "after"), [({"trials": 1}, {"minutes": 5}), ({"minutes": 10}, {"trials": 1})])
def test_an_interrupted_fine_tune_follows_the_kind_of_budget_that_it_is_extended_with(before, after):
    world = World(goal={"macs": 0.5}, budget=before)
    world.runs.append(Run(step=(step := world.run_until(is_second_slice)), status="cancelled"))
    world.spec.budget = Budget(**after)
    trained = world.finish().outcome.slice.trained

    assert trained.seconds > 240 if "minutes" in after else trained.steps == step.slice.trained.steps + 80


def test_more_minutes_train_a_finished_fine_tune_further():
    world = World(goal={"macs": 0.5}, budget={"minutes": 10})
    before = world.finish()
    world.spec.budget = Budget(minutes=15)
    step = world.run_until(lambda step: step.kind == "train")

    assert (step.kind, step.source) == ("train", before.step.index)
    assert step.slice.trained == before.outcome.slice.trained


@pytest.mark.parametrize("budget", [{"trials": 8}, {"trials": 8, "minutes": 10}, {"trials": 80, "minutes": 1}])
def test_the_expected_end_counts_the_fine_tune(budget):
    world, estimates = World(goal={"macs": 0.5}, budget=budget), []
    world.space.step_seconds = 0.5

    def estimate(step):
        runs = [*world.runs, Run(step=step, status="queued")]
        estimates.append(expected_end(SearchState(world.spec, world.preparation, runs, world.elapsed)))

    world.run_until(estimate)
    assert estimates[1:] == pytest.approx([world.elapsed + world.space.verify_seconds] * (len(estimates) - 1), rel=0.1)


def test_a_fine_tune_that_stops_and_resumes_in_new_processes_ends_with_the_same_weights(start):
    threads = torch.get_num_threads()
    whole, sliced = (start(goal={"macs": 0.3}, budget={"trials": 1}, steps=60) for _ in range(2))
    asked = iter(range(1000))

    def stop_now_and_then():
        # As in a new process, nothing but the files is left of the slice before.
        prepared_job._opened.clear()
        return next(asked) % 2 == 1

    whole.context, sliced.context = StepContext(threads=1), StepContext(threads=1, should_stop=stop_now_and_then)
    try:
        expected, got = (load_file(job.files(job.search()) / "weights.safetensors") for job in (whole, sliced))
    finally:
        torch.set_num_threads(threads)

    assert len(sliced.runs) > 4 and (sliced.files(1) / STATE_FILE).exists()
    assert sliced.runs[-1].outcome.divergence < sliced.runs[0].outcome.divergence
    assert all(torch.equal(expected[name], got[name]) for name in expected)
