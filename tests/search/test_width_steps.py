"""A simulated card, on which a layer takes as long as if its widths were rounded up to a step."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

import prunery
from pruning.runtimes.base import Runtime
from pruning.timers import LocalTimer
from pruning.timing.clock import Estimate, PairedTiming
from search.steps.latency_probes import time_aimed_plans


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    torch.manual_seed(0)
    folder, x, widths = tmp_path_factory.mktemp("wide"), torch.randn(600, 16), [16, 256, 512, 384, 256]
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    np.savez(folder / "x.npz", x=x)
    return prunery.export(nn.Sequential(*layers, nn.Linear(256, 4)), (x[:2],), folder / "model.pt2"), folder / "x.npz"


@pytest.mark.parametrize("step", [8, 64, 128])
def test_the_search_finds_the_step_with_few_probes_and_its_widths_sit_on_it(step, wide, start, monkeypatch):
    drafts = []

    def draft(timer, source):
        matrices = (weight for weight in source.network.tensors.values() if weight.ndim == 2)
        drafts.append(sum(math.prod(math.ceil(size / step) * step for size in weight.shape) for weight in matrices))
        return drafts[-1] / 1e4

    def time(timer, dense, candidate, *_):
        return PairedTiming(*(Estimate(value, (value, value)) for value in (dense, candidate, dense / candidate)), True)

    monkeypatch.setattr(Runtime, "is_on_card", True)
    monkeypatch.setattr(LocalTimer, "draft", draft)
    monkeypatch.setattr(LocalTimer, "time", time)
    monkeypatch.setattr("search.policy.schedule.measure", lambda state: None)
    before_aiming = []
    monkeypatch.setattr(
        "search.steps.search_space.time_aimed_plans",
        lambda *given: before_aiming.append(len(drafts)) or time_aimed_plans(*given),
    )
    job = start(*wide, goal={"speedup": 1.6}, budget={"trials": 3}, fine_tune=False)
    (probes,), aimed, winner = before_aiming, len(drafts) - before_aiming[0], job.runs[job.search()]
    narrowest = {choice.options[0] for choice in job.preparation.space.choices}

    assert narrowest == {step} and probes <= 1 + 4 + 2
    assert 1 <= aimed <= 3 and job.runs[0].outcome.timing.speedup >= 1.6
    assert all(width % step == 0 for width in winner.step.plan.of("narrow").values())
    assert 1.6 <= winner.outcome.timing.speedup < 1.6 * 1.15
