"""Whole jobs on a real model, without the service."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import prunery
from prunery import InputError
from pruning.training.recipe import TrainingRecipe
from pruning.training.teacher_student import TeacherStudent
from search.local import LocalJob
from search.policy.standings import worth_keeping
from search.spec import Budget, JobSpec
from search.steps.context import StepContext
from tests.nets import digits, trained
from tests.shortcuts import use_real_timings


def finish(job):
    report = job.verify(job.search())
    return report, torch.export.load(job.best / "model.pt2").module()


def test_a_macs_goal_gives_a_model_that_loads_and_does_what_the_report_says(start):
    job = start(goal={"macs": 0.25}, budget={"trials": 5}, steps=300)
    report, model = finish(job)
    x, y = map(torch.from_numpy, digits())
    with FlopCounterMode(display=False) as counter:
        model(x[:1])

    assert report.goal_met and report.verified and report.onnx.written
    assert counter.get_total_flops() / 2 == report.pruned.macs <= 0.25 * report.dense.macs
    assert sum(tensor.numel() for tensor in model.parameters()) == report.pruned.params
    assert (model(x).argmax(1) == y).float().mean() > 0.93
    assert json.loads((job.best / "report.json").read_text())["format_version"] == 1
    first = [run for run in job.runs if run.step.kind == "cut"]
    assert [run.step.origin for run in first] == ["allocated", "uniform", "optuna", "optuna", "optuna"]
    assert all(run.outcome.macs <= 0.25 * report.dense.macs for run in first)
    assert job.runs[-1].step.kind == "train"
    assert job.runs[-1].outcome.divergence < min(run.outcome.divergence for run in first)
    assert job.runs[-1].step.index in worth_keeping(job.state)


def test_a_seed_fixes_the_plans_and_extending_carries_on(start):
    def plans(job):
        job.search()
        return [run.step.plan for run in job.runs]

    spec = {"goal": {"params": 0.4}, "budget": {"trials": 5}, "fine_tune": False}
    job, other = start(**spec), start(**spec, seed=1)
    first = plans(job)

    assert plans(start(**spec)) == first != plans(other)
    job.spec = job.spec.model_copy(update={"budget": Budget(trials=7)})
    extended = plans(job)
    assert extended[:5] == first
    assert len({str(plan) for plan in extended}) == 7


@pytest.mark.parametrize("is_given", [False, True])
def test_only_a_test_split_of_our_own_is_cut_short_to_fit_the_budget(files, tmp_path, monkeypatch, is_given):
    monkeypatch.setattr("search.steps.sample_sizes._TEST", 1)
    x, y = digits()
    np.savez(tmp_path / "test.npz", x=x[:100] + 1e-3, y=y[:100])
    spec = JobSpec.model_validate({"goal": {"macs": 0.5}, "budget": {"trials": 1}, "fine_tune": False})
    job = LocalJob(spec, files[0], tmp_path, StepContext())
    job.prepare(files[1], test=tmp_path / "test.npz" if is_given else None)
    report = finish(job)[0]

    assert report.samples == job.preparation.samples["test"] == (100 if is_given else 48)
    assert any("only 48 of the 200 test samples" in warning for warning in report.warnings) != is_given


def test_max_drop_picks_by_the_confidence_bound(start):
    job = start(goal={"max_drop": 3}, budget={"trials": 6})
    winner = job.search()

    table = job.state.scores
    assert job.runs[winner].outcome.drop < table[winner].drop_bound <= 3
    assert all(score.drop_bound > 3 for score in table.values() if score.cost < table[winner].cost)
    assert job.runs[winner].outcome.macs < job.preparation.dense.macs


def test_no_goal_maps_the_trade_off(start):
    job = start(budget={"trials": 6})
    report, _ = finish(job)
    shares = [run.outcome.macs / report.dense.macs for run in job.runs]

    assert max(shares) - min(shares) > 0.25
    trained_macs = {run.step.trial: run.outcome.macs for run in job.runs if run.step.kind == "train"}
    # The front is one of latency, so two of its points may have the same MACs.
    assert len({str(run.step.plan) for run in job.runs if run.step.kind == "train"}) > 1
    assert report.pruned.macs == trained_macs[report.trial] < report.dense.macs


def test_a_speed_up_out_of_reach_gives_the_nearest_model_and_says_so(start):
    job = start(goal={"speedup": 500}, budget={"trials": 3}, latency={"runtime": "onnxruntime"}, fine_tune=False)
    report, _ = finish(job)

    assert not report.goal_met
    assert any("The goal was 500x" in warning for warning in report.warnings)
    assert (job.best / "model.onnx").exists()


class Padded(nn.Module):
    """Nearly all of its time goes to a branch that adds next to nothing."""

    def __init__(self):
        super().__init__()
        self.model = trained()
        self.branch = nn.Sequential(
            nn.Linear(10, 1024), *(nn.Linear(1024, 1024) for _ in range(6)), nn.Linear(1024, 10)
        )

    def forward(self, x):
        logits = self.model(x)
        return logits + self.branch(logits)


def test_a_speed_goal_is_met_by_real_timings(start, tmp_path, monkeypatch):
    """The only cut on offer makes it over ten times as fast, so no load on the machine can undo that."""
    use_real_timings(monkeypatch)
    path = prunery.export(Padded().eval(), (torch.randn(2, 1, 8, 8),), tmp_path / "padded.pt2")
    settings = {"cuts": {"alignment": 1024, "keep": ["model"]}, "latency": {"runtime": "onnxruntime", "batch": 4}}
    report, _ = finish(start(path, goal={"speedup": 2}, budget={"trials": 2}, fine_tune=False, **settings))

    assert report.verdict == "met" and report.speedup > 3 and report.pruned.params < report.dense.params / 100


def test_zeros_hold_through_fine_tuning_in_a_channels_last_resnet(start, tmp_path):
    dense = copy.deepcopy(trained()).to(memory_format=torch.channels_last)
    prunery.export(dense, (torch.randn(2, 1, 8, 8),), tmp_path / "last.pt2")
    job = start(tmp_path / "last.pt2", goal={"params": 0.2}, budget={"trials": 3}, cuts={"sparsity": "unstructured"})
    report, model = finish(job)

    assert job.runs[-1].outcome.curve and report.goal_met
    assert sum(int((tensor == 0).sum()) for tensor in model.parameters()) == report.sparsity.zeros
    assert report.sparsity.zero_share >= 0.8
    assert report.sparsity.compressed_bytes < report.sparsity.dense_compressed_bytes / 2
    assert not model.get_parameter("blocks.0.conv1.weight").is_contiguous()
    assert any("do not get faster" in warning for warning in report.warnings)
    assert report.drop < 5


def test_a_fixed_batch_stays_fixed_with_a_warning(start, tmp_path):
    torch.export.save(torch.export.export(trained(), (torch.randn(7, 1, 8, 8),)), tmp_path / "fixed.pt2")
    report, model = finish(start(tmp_path / "fixed.pt2", goal={"macs": 0.5}, budget={"trials": 2}))

    assert report.timed_shapes == [[7, 1, 8, 8]]
    assert any("fixed batch of 7" in warning for warning in report.warnings)
    assert model(torch.randn(7, 1, 8, 8)).shape == (7, 10)


def test_fine_tuning_that_goes_wrong_is_undone(start, monkeypatch):
    monkeypatch.setattr(TrainingRecipe, "peak_rate", lambda self, steps: 500.0)
    job = start(goal={"macs": 0.7}, budget={"trials": 1})
    job.search()

    assert job.runs[-1].outcome.divergence == pytest.approx(job.runs[0].outcome.divergence, rel=1e-3)


def test_running_out_of_memory_halves_the_batch(start, monkeypatch):
    sizes, loss = [], TeacherStudent.loss

    def cramped(self, batch, teacher_outputs):
        sizes.append(len(batch.inputs[0]))
        if sizes[-1] > 8:
            raise torch.OutOfMemoryError
        return loss(self, batch, teacher_outputs)

    monkeypatch.setattr(TeacherStudent, "loss", cramped)
    job = start(goal={"macs": 0.5}, budget={"trials": 1}, steps=4)
    job.search()

    assert sizes[0] > 16 >= sizes[1] > 8 >= sizes[2]
    assert job.runs[-1].outcome.curve


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("timed_on", ["cpu", "cuda"])
def test_a_job_on_cuda_gives_a_model_for_the_cpu(files, tmp_path, timed_on):
    spec = JobSpec.model_validate({"goal": {"macs": 0.5}, "budget": {"trials": 3}, "latency": {"device": timed_on}})
    job = LocalJob(spec, files[0], tmp_path, StepContext("cuda:0"))
    job.prepare(files[1])
    report, model = finish(job)

    assert report.goal_met and report.drop < 3
    assert model(torch.randn(3, 1, 8, 8)).shape == (3, 10)


def test_a_goal_below_what_the_structure_allows_is_refused(start):
    with pytest.raises(
        InputError, match=r"keep 1e-05 of the MACs, but 0\.0\d+ of them remain.*\nAsk for macs of at least"
    ):
        start(goal={"macs": 0.00001})


def test_a_model_with_nothing_to_cut_says_why(start, tmp_path):
    path = prunery.export(
        nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), (torch.randn(2, 1, 8, 8),), tmp_path / "m.pt2"
    )
    np.savez(tmp_path / "x.npz", x=digits()[0])

    with pytest.raises(InputError, match="1: it is part of the model's output"):
        start(path, tmp_path / "x.npz")
