"""Which trial is trained, for how long, and what follows a fine-tune that gains nothing."""

import pytest

from pruning.training.recipe import TRAINED_NORMS
from search.fine_tunes import fine_tune_warnings
from search.policy.standings import worth_keeping
from search.runs import BaseStep, Run
from tests.search import world as made_up
from tests.search.world import is_training


class World(made_up.World):
    """At up to `highest_rate`, training leaves `left` of the harm after 1,000 steps. Above it, training does harm."""

    trial_seconds, step_seconds = 12, 0.5

    def __init__(self, highest_rate=2, left=0.4, **spec):
        super().__init__(**{"goal": {"macs": 0.5}, "budget": {"minutes": 20}} | spec)
        self.space.recipe, self.highest_rate, self.left = TRAINED_NORMS, highest_rate, left

    def loss_after(self, step, trained):
        repaired = made_up.harm(self.space, step.plan)
        if step.recipe.rate > self.highest_rate:
            return 1.1 * repaired
        return repaired / (1 + (self.left**-5 - 1) * trained.steps / 1000) ** 0.2

    def run(self, step):
        run = super().run(step)
        if not is_training(step):
            return run
        loss = run.outcome.slice.loss = self.loss_after(step, run.outcome.slice.trained)
        figures = {"divergence": loss, "drop": loss, "drop_bound": loss + 0.2}
        if loss > step.earlier.loss:
            figures = {name: getattr(step.earlier, name) for name in figures} | {"has_files": False}
        return run.model_copy(update={"outcome": run.outcome.model_copy(update=figures)})

    @property
    def tunes(self):
        return self.state().fine_tunes

    def seconds_in_vain(self):
        return sum(tune.trained.seconds for tune in self.tunes if not tune.has_gained)


def test_the_best_trial_gets_one_fine_tune_by_the_default_recipe():
    world = World()
    winner, (tune,) = world.finish(), world.tunes
    repaired = world.state().repaired

    assert tune.step.recipe == TRAINED_NORMS and winner == tune.slices[-1] and tune.trained.seconds > 1000
    assert winner.step.trial == min(repaired, key=lambda trial: repaired[trial].divergence)


@pytest.mark.parametrize("budget", [{"minutes": 20}, {"trials": 3}])
def test_a_fine_tune_that_does_harm_is_tried_once_more_at_a_quarter_of_the_rate(budget):
    world = World(highest_rate=0.5, budget=budget)
    winner, (first, second) = world.finish(), world.tunes

    assert (first.step.recipe.rate, second.step.recipe.rate) == (1.2, 0.3) and winner == second.slices[-1]
    assert world.seconds_in_vain() < 0.2 * 1200
    assert fine_tune_warnings(world.runs, winner.step) == []


def test_a_job_with_nothing_to_gain_ends_early_and_says_so():
    world = World(highest_rate=0)
    winner = world.finish()

    assert winner.step.kind == "cut" and len(world.tunes) == 2
    assert world.elapsed < 550
    assert fine_tune_warnings(world.runs, winner.step) == [
        "The job ended early, since further fine-tuning gained nothing.",
        f"No fine-tune improved trial {winner.step.trial}, so the result has its repaired weights.",
    ]


def test_a_fine_tune_whose_curve_has_flattened_stops_and_gives_its_time_back():
    class Flattening(World):
        def loss_after(self, step, trained):
            return made_up.harm(self.space, step.plan) * (0.6 if len(self.runs) > step.slice.first else 0.7)

    world = Flattening()
    winner = world.finish()

    assert all(tune.has_stalled for tune in world.tunes) and world.elapsed < 0.55 * 1200
    assert winner.outcome.divergence == pytest.approx(0.6 * world.state().repaired[winner.step.trial].divergence)


def test_a_fine_tune_that_is_worse_at_first_but_catching_up_goes_on():
    class Recovering(World):
        def loss_after(self, step, trained):
            return made_up.harm(self.space, step.plan) * (1.4 - trained.seconds / 1000)

    world = Recovering()
    world.finish()

    assert [tune.is_finished for tune in world.tunes] == [True]


@pytest.mark.parametrize("max_drop", [0.5, 1, 2])
def test_max_drop_aims_at_what_training_will_recover(max_drop):
    world = World(goal={"max_drop": max_drop})
    winner, repaired = world.finish(), world.state().repaired

    assert 0.75 * max_drop < winner.outcome.drop_bound <= max_drop < repaired[winner.step.trial].drop_bound


def test_with_max_drop_the_second_turn_follows_what_the_first_recovered():
    poor, usual, good = winners = [World(left=left, goal={"max_drop": 1}).finish() for left in (0.95, 0.5, 0.15)]

    assert all(winner.outcome.drop_bound <= 1 for winner in winners)
    assert poor.outcome.macs > usual.outcome.macs > good.outcome.macs


def test_no_time_goes_to_a_cut_far_beyond_max_drop():
    world = World(goal={"max_drop": 0.5}, budget={"trials": 3})
    world.run_until(is_training)
    far = min(world.runs, key=lambda run: run.outcome.macs)
    far.outcome.divergence = far.outcome.drop = far.outcome.drop_bound = 50
    world.finish()

    assert world.tunes and far.step.trial not in {tune.step.trial for tune in world.tunes}


@pytest.mark.parametrize("budget", [{"trials": 3}, {"minutes": 10}])
def test_a_max_drop_that_every_cut_keeps_still_gets_its_winner_fine_tuned(budget):
    world = World(goal={"max_drop": 99}, budget=budget)
    winner = world.finish()

    assert is_training(winner.step)
    assert winner.outcome.macs == min(run.outcome.macs for run in world.runs)


def test_without_a_goal_several_points_of_the_front_are_fine_tuned_and_kept():
    world = World(goal={})
    world.finish()
    ends = [tune.slices[-1] for tune in world.tunes]

    assert len({run.outcome.macs for run in ends}) == 3
    assert {run.step.index for run in ends} <= worth_keeping(world.state())


@pytest.mark.parametrize("goal", [{"macs": 0.5}, {"max_drop": 1}, {}])
def test_every_worker_trains_a_trial_of_its_own(goal):
    world = World(goal=goal)
    world.run_until(is_training)
    while isinstance(step := world.decide(slots=3), BaseStep):
        world.runs.append(Run(step=step, status="running"))

    assert len({tune.step.trial for tune in world.tunes}) == len(world.tunes) == 3
