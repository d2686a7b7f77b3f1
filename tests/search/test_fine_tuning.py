"""The choice of a training recipe, and the watch on a fine-tune, where the best recipe is known."""

import math
from itertools import takewhile

import pytest

from pruning.training.recipe import TRAINED_NORMS
from search.fine_tunes import fine_tune_warnings, fine_tunes
from search.policy.standings import worth_keeping
from search.records import Run, RunRequest
from search.space import TrainingChoices
from tests.search import world as made_up


class World(made_up.World):
    """Training gains as it would at `best_rate`, less with any other, and does harm at ten times that rate."""

    trial_seconds, step_seconds, pace = 12, 0.05, 60

    def __init__(self, best_rate=1.2, best_rate_when_long=None, **spec):
        super().__init__(**{"goal": {"macs": 0.5}, "budget": {"minutes": 20}} | spec)
        self.rates = {1: best_rate, 2: best_rate_when_long or best_rate}
        self.space.training, self.space.effort.training_batch = TrainingChoices(norms=True, labels=True), 32
        self.space.step_seconds = self.step_seconds

    def run(self, order):
        run = super().run(order)
        if not order.rung:
            return run
        piece, earlier, first = run.outcome.slice, order.notes.earlier, order.slice.first
        start = (self.runs[first].order if first < order.index else order).notes.divergence
        began = (self.runs[first].order if first < order.index else order).slice.trained.steps
        fit = 1 - abs(math.log10(order.training.rate / self.rates[order.rung]))
        piece.loss = start * ((self.pace + piece.trained.steps) / (self.pace + began)) ** (-0.2 * max(fit, -1))
        figures = {"divergence": piece.loss, "drop": piece.loss, "drop_bound": piece.loss + 0.2}
        if piece.loss > order.notes.divergence:
            figures = {name: getattr(earlier, name) for name in figures} | {"has_files": False}
        return run.model_copy(update={"outcome": run.outcome.model_copy(update=figures)})

    def tunes(self, rung):
        return [tune for tune in fine_tunes(self.runs) if tune.order.rung == rung]

    def seconds_in_vain(self):
        return sum(tune.trained.seconds for tune in fine_tunes(self.runs) if not tune.has_gained)


@pytest.mark.parametrize("best_rate", [1.2, 0.08, 0.02, 0.005])
def test_the_finalist_gets_the_recipe_that_suits_the_model(best_rate):
    world = World(best_rate)
    winner = world.finish()

    assert len({tune.order.training for tune in world.tunes(1)}) > 2
    assert best_rate / 2 < winner.order.training.rate < best_rate * 2
    assert winner.outcome.divergence < 0.65 * world.runs[winner.order.trial].outcome.divergence


def test_a_finalist_that_does_harm_gives_its_time_to_a_gentler_recipe():
    world = World(1.2, best_rate_when_long=0.02)
    winner = world.finish()
    first, second = world.tunes(2)

    assert first.has_stalled and second.is_finished and winner == second.slices[-1]
    assert world.seconds_in_vain() < 0.2 * 1200
    assert fine_tune_warnings(world.runs, winner.order) == []


def test_brief_fine_tunes_that_all_fail_do_not_leave_the_finalist_a_rate_too_low_to_learn():
    world = World(1e-9, best_rate_when_long=0.02)
    winner = world.finish()

    assert not any(tune.has_gained for tune in world.tunes(1))
    assert winner.order.training.rate == 0.02
    assert winner.outcome.divergence < 0.65 * world.runs[winner.order.trial].outcome.divergence


@pytest.mark.parametrize(
    "spec", [{"budget": {"minutes": 5}}, {"budget": {"trials": 4}}, {"cost": "latency", "goal": {"speedup": 1.5}}]
)
def test_fine_tunes_too_brief_to_repay_trained_norms_do_not_vote_against_them(spec):
    world = World(1e-9, best_rate_when_long=1.2, **{"budget": {"minutes": 5}} | spec)
    world.space.step_seconds = world.step_seconds = 0.5
    world.space.effort.steps = 600
    winner = world.finish()

    assert len(world.tunes(1)) == ("cost" in spec)
    assert winner.order.training == TRAINED_NORMS and len(world.tunes(2)) == 1


def test_a_job_with_nothing_to_gain_ends_early_and_says_so():
    world = World(1e-9)
    winner = world.finish()

    assert winner.order.rung == 0
    assert world.seconds_in_vain() < 0.2 * 1200 and world.elapsed < 500
    assert fine_tune_warnings(world.runs, winner.order) == [
        "The job ended early, since further fine-tuning gained nothing.",
        f"No fine-tune improved trial {winner.order.trial}, so the result has its repaired weights.",
    ]


def test_a_finalist_that_is_worse_at_first_but_catching_up_goes_on():
    class Recovering(World):
        def run(self, order):
            run = super().run(order)
            if order.rung == 2 and (seconds := run.outcome.slice.trained.seconds) < 400:
                run.outcome.slice.loss = self.tunes(1)[0].loss * (1.5 - seconds / 1000)
            return run

    world = Recovering()
    world.finish()

    assert [tune.is_finished for tune in world.tunes(2)] == [True]


@pytest.mark.parametrize("limit", [0.5, 1, 2])
def test_max_drop_aims_at_what_training_will_recover(limit):
    world = World(goal={"max_drop": limit})
    winner = world.finish()
    repaired = [run.outcome for run in world.runs if run.order.rung == 0]

    assert 0.75 * limit < winner.outcome.drop_bound <= limit
    assert world.runs[winner.order.trial].outcome.drop_bound > limit
    assert winner.outcome.macs < min(result.macs for result in repaired if result.drop_bound <= limit)


class Surprising(World):
    """Training recovers `bonus` times what a job assumes before it has seen any."""

    step_seconds = 0.5

    def __init__(self, bonus, **spec):
        super().__init__(**spec)
        self.pace = 8 / bonus**5


def test_under_a_limit_a_new_cut_is_made_for_what_training_turned_out_to_recover():
    worlds = [Surprising(bonus, goal={"max_drop": 0.5}) for bonus in (0.5, 1, 10)]
    poor, usual, good = winners = [world.finish() for world in worlds]
    before_training = takewhile(lambda run: run.order.rung == 0, worlds[-1].runs)

    assert all(winner.outcome.drop_bound <= 0.5 for winner in winners)
    assert poor.outcome.macs > usual.outcome.macs > good.outcome.macs
    assert good.outcome.macs < min(run.outcome.macs for run in before_training)


def test_no_time_goes_to_a_cut_far_beyond_the_limit():
    world = Surprising(1, goal={"max_drop": 0.5})
    world.run_until(lambda order: order.trial == 3)
    world.spec = world.spec.model_copy(update={"budget": world.spec.budget.model_copy(update={"trials": 3})})
    far = world.runs[2].outcome
    far.divergence = far.drop = far.drop_bound = 50
    world.finish()

    assert far.macs < world.runs[0].outcome.macs
    assert {tune.order.trial for tune in world.tunes(2)} == {0}


@pytest.mark.parametrize("budget", [{"trials": 3}, {"minutes": 10}])
def test_a_limit_that_every_cut_keeps_still_gets_its_winner_fine_tuned(budget):
    world = World(goal={"max_drop": 99}, budget=budget)
    winner = world.finish()

    assert winner.order.rung == 2
    assert winner.outcome.macs == min(run.outcome.macs for run in world.runs)


def test_without_a_goal_several_points_of_the_front_are_fine_tuned_and_kept():
    world = World(goal={})
    world.finish()
    ends = [tune.slices[-1] for tune in world.tunes(2)]

    assert len({run.outcome.macs for run in ends}) == 3
    assert {run.order.index for run in ends} <= worth_keeping(world.spec, world.preparation, world.runs)


@pytest.mark.parametrize("goal", [{"macs": 0.5}, {"max_drop": 1}, {}])
def test_every_worker_has_a_finalist_of_its_own(goal):
    world = World(goal=goal)
    world.run_until(lambda order: order.rung == 2)
    world.runs, world.elapsed = list(takewhile(lambda run: run.order.rung == 0, world.runs)), 200
    while not (started := world.tunes(2)):
        orders = []
        while len(orders) < 3 and isinstance(order := world.decide(slots=3), RunRequest):
            orders.append(order)
            world.runs.append(Run(order=order, status="running"))
        world.runs[-len(orders) :] = done = [world.run(order) for order in orders]
        world.elapsed += max(run.outcome.seconds for run in done)

    assert len({(tune.order.trial, tune.order.training) for tune in started}) == 3
