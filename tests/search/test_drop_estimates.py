"""With `max_drop`, the noise of a few labels does not pick the winner."""

import numpy as np
import pytest

from search.policy.drop_estimates import drop_bounds
from search.records import Noise
from tests.search.world import World


class NoisyWorld(World):
    """The true drop is the divergence. All results share half of their noise, as they share their rows."""

    def __init__(self, seed, **spec):
        super().__init__(**spec)
        self.random = np.random.default_rng(seed)
        self.luck = self.random.normal()

    def run(self, step):
        run = super().run(step)
        outcome = run.outcome
        error = 0.5 * outcome.divergence**0.25
        outcome.drop += error * (self.luck + self.random.normal()) / 2**0.5
        outcome.drop_bound = outcome.drop + 1.645 * error
        outcome.noise = Noise(drop_error=error, test_margin=0.8 * error, part_drop=outcome.drop, part_error=error)
        return run


def runs_with(*results):
    """Each is a divergence, a drop and its error, and optionally those of the worst part."""
    world = World(goal={"max_drop": 1}, budget={"trials": len(results)}, fine_tune=False)
    world.finish()
    for run, (divergence, drop, error, *part) in zip(world.runs, results, strict=True):
        part_drop, part_error = part or (drop, error)
        run.outcome.divergence, run.outcome.drop = divergence, drop
        run.outcome.noise = Noise(drop_error=error, test_margin=0, part_drop=part_drop, part_error=part_error)
    return world.runs


def test_a_lucky_drop_takes_what_the_others_imply_and_a_precise_one_stands():
    others = (1.0, 6.0, 0.7), (0.6, 3.8, 0.6), (0.05, 0.3, 0.3)
    lucky, precise = (drop_bounds(runs_with(*others, (0.25, 0.1, error)), 1) for error in (0.5, 0.01))

    assert lucky[2] < 1 < lucky[3]
    assert precise[3] == pytest.approx(0.1, abs=0.04)


def test_the_worst_part_bounds_a_result_whose_whole_drop_is_small():
    bounds = drop_bounds(runs_with((1.0, 0.4, 0.1, 20, 2), (0.05, 0.02, 0.03, 1, 0.5)), 1)

    assert bounds[1] < 1 < 4 < bounds[0]


def test_a_result_that_harms_a_part_does_not_win_even_at_the_cost_goal():
    world = World(goal={"macs": 0.5, "max_drop": 9}, budget={"trials": 3}, fine_tune=False)
    best = world.finish()
    best.outcome.harmed = ["class 3"]

    assert world.finish().step.index != best.step.index


def test_the_winner_holds_its_limit_and_still_uses_much_of_it():
    spec = {"goal": {"max_drop": 1}, "budget": {"trials": 8}, "fine_tune": False}
    drops = np.array([NoisyWorld(seed, **spec).finish().outcome.divergence for seed in range(12)])

    assert (drops > 1).sum() == 0 and np.median(drops) > 0.25
