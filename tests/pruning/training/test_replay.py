"""Replaying the step, with a trace of its kernels in the place of a CUDA graph."""

import pytest
import torch

from benchmarks.gpu_check.replaying import replaying, traced
from pruning.skips import collecting_skips, noted_skips
from pruning.training.recipe import GENTLE, TRAINED_NORMS
from tests.pruning.training.test_steps import images, train


def trained_with(record, recipe, tmp_path):
    with replaying(record) as replays, collecting_skips():
        return train(images, tmp_path, 25, recipe=recipe)[0].network.tensors, replays, noted_skips()


@pytest.mark.parametrize(("recipe", "expected"), [(TRAINED_NORMS, [17, 2]), (GENTLE, [22])])
def test_replays_train_as_eager_steps_do_and_frozen_norms_get_a_new_graph(recipe, expected, tmp_path):
    (eager, _, _), (replayed, replays, notes) = (trained_with(record, recipe, tmp_path) for record in (None, traced))

    assert (replays, notes) == (expected, [])
    torch.testing.assert_close(replayed, eager)


def does_nothing(function):
    return lambda: torch.zeros(())


def steps_twice(function):
    return lambda: [function(), function()][0]


def refuses(function):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("record", "cause"), [(does_nothing, "differed"), (steps_twice, "differed"), (refuses, "not permitted")]
)
def test_a_graph_that_is_wrong_or_refused_costs_only_speed_and_the_job_says_so(record, cause, tmp_path):
    (eager, _, _), (ours, replays, (note,)) = (trained_with(each, GENTLE, tmp_path) for each in (None, record))

    assert sum(replays) <= 1 and "without a CUDA graph" in note and cause in note
    torch.testing.assert_close(ours, eager, rtol=0, atol=0)
