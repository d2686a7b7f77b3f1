"""Data and models that could make a verdict wrong, through whole jobs."""

import fcntl
import tempfile
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunery
from prunery import InputError, PruneryError
from prunery._results import read_result
from pruning.cards import Cards
from pruning.modifiers.narrow import Narrow
from pruning.onnx import export
from pruning.plan import Plan
from pruning.skips import note_skip
from pruning.timing import lock
from search.local import LocalJob
from search.records import Failure
from search.report import OnnxCheck
from search.runs import Cut, Run
from search.spec import JobSpec
from search.steps import StepContext
from search.steps.sample_sizes import Workload, plan_effort
from service.cli.summaries import print_report
from tests.nets import digits

X, Y = digits()[0].reshape(-1, 64), digits()[1]
TRAIN, TEST = (X[:1400], Y[:1400]), (X[1400:], Y[1400:])
ONE_TRIAL = {"goal": {"macs": 0.5}, "budget": {"trials": 1}, "fine_tune": False}


class Standardising(nn.Module):
    """Gives NaN on a blank image."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 11))

    def forward(self, x):
        return self.layers((x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True))


@cache
def classifier():
    """Its last class never occurs."""
    torch.manual_seed(0)
    model, (x, y) = Standardising(), map(torch.from_numpy, TRAIN)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model.eval()


def exported(model, folder):
    return prunery.export(model, (torch.from_numpy(X[:2]),), folder / "model.pt2")


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return exported(classifier(), tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def without_onnx(monkeypatch, request):
    """The ONNX export beside a torch result would take most of each test's time."""
    if "break_onnx" not in request.fixturenames:
        monkeypatch.setattr("search.steps.verifying.check_onnx", lambda *_: OnnxCheck(written=False, reason=""))


@pytest.fixture
def prepare(model_file, tmp_path_factory):
    def prepared(train=TRAIN, validation=None, test=TEST, model=model_file, log=lambda line: None, **spec):
        folder, paths = tmp_path_factory.mktemp("job"), []
        for name, rows in (("train", train), ("validation", validation), ("test", test)):
            paths.append(rows and folder / f"{name}.npz")
            if rows:
                np.savez(paths[-1], x=rows[0], y=rows[1])
        job = LocalJob(JobSpec.model_validate(ONE_TRIAL | spec), model, folder, StepContext(progress=log))
        job.prepare(*paths).space.effort.steps = 40
        return job

    return prepared


def says(report, words):
    return any(words in warning for warning in report.warnings)


def test_test_rows_that_the_search_saw_are_left_out_and_counted(prepare):
    mixed = np.r_[1300:1500][::-1]
    job = prepare((X[:1350], Y[:1350]), (X[1350:1400], Y[1350:1400]), (X[mixed].astype(np.float64), Y[mixed]))
    report = job.verify(job.search())
    right = classifier()(torch.from_numpy(X[1400:1500])).argmax(1).numpy() == Y[1400:1500]

    assert (report.samples, report.dense.metric, report.conclusive) == (100, right.sum(), True)
    assert says(report, "100 of the 200 test samples are also in the training or validation data")


def test_test_data_that_the_search_saw_whole_is_refused(prepare):
    with pytest.raises(InputError, match=r"Every test sample in test\.npz is also in the training"):
        prepare(test=(X[200:400], Y[200:400]))


def test_data_that_only_repeats_itself_is_pruned_with_a_warning(prepare):
    job = prepare((np.tile(X[:20], (20, 1)), np.tile(Y[:20], 20)), test=None)

    assert says(job.preparation, "say nothing about new ones")


def test_wrong_test_labels_stop_the_job_before_the_search(prepare):
    with pytest.raises(InputError, match=r"test\.npz looks wrong.* near chance.* in another order") as error:
        prepare(test=(TEST[0], (TEST[1] + 1) % 10))

    assert "prepare test.npz like the other data" in error.value.remedy


def test_test_labels_that_are_half_wrong_are_pointed_out_at_the_start(prepare):
    log, labels = [], TEST[1].copy()
    labels[::2] = (labels[::2] + 1) % 10
    job = prepare(test=(TEST[0], labels), log=log.append)

    assert says(job.preparation, "Check the labels and the preprocessing of test.npz")
    assert any("test samples is only" in line for line in log)


def test_one_wrong_test_row_is_not_taken_for_wrong_labels(prepare):
    assert prepare(test=(X[-1:], (Y[-1:] + 1) % 10)).preparation.samples["test"] == 1


def test_too_few_rows_give_a_cut_that_is_marked_unsettled(prepare, capsys):
    log, few = [], (X[1400:1484], Y[1400:1484])
    # Unstructured, so that no timing has a say in which trial is cheapest.
    spec = {"goal": {"max_drop": 1}, "budget": {"trials": 4}, "cuts": {"sparsity": "unstructured"}}
    job = prepare(validation=few, test=(X[-1:], Y[-1:]), log=log.append, **spec)
    assert any("84 validation samples cannot resolve a drop of 1" in line and "900" in line for line in log)
    report = job.verify(job.search())
    print_report(report, job.best)
    result = read_result(job.best)

    assert job.runs[report.trial].outcome.drop <= 1 and report.pruned.params < 0.8 * report.dense.params
    assert (report.verdict, report.goal_met, report.drop, result.conclusive) == ("unsettled", False, 0, False)
    # The exact one-sided bound of 299 unchanged rows is the first to be within 1.
    assert 299 <= result.samples_to_settle <= 320
    assert report.drop_interval == pytest.approx((-97.5, 97.5), abs=0.1)
    assert says(report, "cannot resolve") and says(report, "1 test sample cannot settle")
    assert "Goal unsettled; about" in capsys.readouterr().out


def test_validation_gets_the_rows_that_the_limit_needs(prepare):
    job = prepare((np.concatenate([X, X + 0.01, X - 0.01]), np.tile(Y, 3)), test=None, goal={"max_drop": 1})
    assert job.preparation.samples["validation"] == job.preparation.samples["test"] == 900
    assert not says(job.preparation, "cannot resolve")

    def rows(macs):
        return plan_effort(job.spec, Cards(), Workload(macs, 0, 1, 1, 1, 1)).validation

    assert rows(10**9) == 900 and rows(10**10) < 50


def test_the_dense_model_itself_meets_any_limit(prepare):
    job = prepare(test=(X[-20:], Y[-20:]), goal={"max_drop": 0})
    job.run(Cut(index=0, trial=0, plan=Plan(), origin="uniform"))
    report = job.verify(0)

    assert (report.drop_interval, report.goal_met, report.conclusive) == ((0, 0), True, True)


def test_a_row_of_totals_cannot_make_a_regression_meet_its_limit(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 1)).eval(), torch.rand(1000, 6)
    y = model(x).detach()
    rows = torch.cat([x, y + 0.05 * y.std() * torch.randn_like(y)], 1).double().numpy()
    file = prunery.export(model, (x[:2],), tmp_path / "model.pt2")

    def saved(name, rows, last=None):
        lines = ["id,a,b,c,d,e,f,target", *(",".join(map(str, [n, *row])) for n, row in enumerate(rows))]
        lines += [",".join(map(str, [last, *rows.sum(0)]))] * (last is not None)
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
        return tmp_path / name

    def verified(last):
        spec = ONE_TRIAL | {"goal": {"macs": 0.1, "max_drop": 5}, "data": {"input_columns": list("abcdef")}}
        job = LocalJob(JobSpec.model_validate(spec), file, tmp_path / last, StepContext())
        job.prepare(saved("train.csv", rows[:700]), test=saved("test.csv", rows[700:], last))
        return job.verify(job.search())

    marked, unmarked = verified("Total"), verified("300")

    assert (marked.samples, marked.goal_met, marked.conclusive) == (300, False, True) and says(marked, "is a summary")
    assert (unmarked.samples, unmarked.conclusive) == (301, False)


def test_a_timing_that_gave_up_waiting_for_the_lock_is_in_the_report(prepare, monkeypatch, tmp_path):
    job = prepare()
    winner = job.search()
    monkeypatch.setattr(lock, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(lock, "_ignore_gate_until", [0.0])
    # Lock files of its own, so that no other job on this host is held up.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(lock, "_locks", cache(lambda device: (lock._DeviceLock(device),)))
    assert not says(job.verify(winner), "did not pause")

    never_pauses = lock._DeviceLock("cpu")
    never_pauses.enter(fcntl.LOCK_SH)

    assert says(job.verify(winner), "did not pause for a timing")


def test_rows_that_the_model_gives_nan_on_are_left_out_and_counted(prepare):
    def blanked(start, stop, value):
        x = X[start:stop].copy()
        x[::50] = value
        return x, Y[start:stop]

    splits = blanked(0, 1200, 0), blanked(1200, 1400, 0), blanked(1400, 1700, 1)
    job = prepare(*splits, goal={"macs": 0.1}, fine_tune=True)
    report = job.verify(job.search())

    assert report.samples == 294 and report.pruned.metric > 80
    assert job.runs[-1].outcome.divergence < job.runs[0].outcome.divergence
    for counts in ("24 of 1,200 training", "4 of 200 validation", "6 of 300 test"):
        assert says(report, f"gives NaN on {counts} samples")


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = classifier()
        self.register_buffer("mask", torch.tensor([[0] * 10 + [-torch.inf]]))

    def forward(self, x):
        return self.model(x) + self.mask


@pytest.mark.parametrize("task", ["classification", "output-agreement"])
def test_a_class_masked_by_minus_infinity_does_no_harm(prepare, tmp_path, task):
    job = prepare(model=exported(Masked().eval(), tmp_path), goal={"macs": 0.1}, fine_tune=True, data={"task": task})
    job.preparation.space.effort.steps = 200
    job.search()
    repaired, tuned = job.runs[0].outcome, job.runs[-1].outcome

    assert 70 < tuned.metric < 99.9 and not repaired.warnings and not tuned.warnings
    assert 0 < tuned.divergence < repaired.divergence


@pytest.fixture
def break_onnx(monkeypatch):
    def refuse(*arguments):
        raise PruneryError("onnx_unsupported", "ONNX cannot express the model.", "Choose the runtime torch.")

    return lambda: monkeypatch.setattr(export, "to_onnx", refuse)


def test_a_result_that_its_runtime_cannot_hold_does_not_meet_the_goal(prepare, break_onnx):
    job = prepare(latency={"runtime": "onnxruntime"})
    winner = job.search()
    break_onnx()
    report = job.verify(winner)

    assert (report.goal_met, report.shipped, report.onnx.written) == (False, "model.pt2", False)
    assert says(report, "there is no model.onnx to ship")


def test_what_a_trial_skipped_reaches_the_report_only_if_it_wins(prepare, monkeypatch):
    job, repair = prepare(budget={"trials": 2}), Narrow.apply

    def skipping(*arguments):
        if arguments[-1]:
            note_skip(f"Run {len(job.runs)} skipped something.")
        return repair(*arguments)

    monkeypatch.setattr(Narrow, "apply", skipping)
    winner = job.search()
    error = Failure(code="out_of_memory", detail="It ran out of memory.", remedy="")
    job.runs.append(Run(step=job.runs[0].step.model_copy(update={"trial": 2}), status="failed", error=error))
    report = job.verify(winner)

    assert [line for line in report.warnings if "skipped something" in line] == [f"Run {winner} skipped something."]
    assert says(report, "without 1 of its 3 trials, which failed. It ran out of memory.")
