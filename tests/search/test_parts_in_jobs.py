"""Whole jobs on models whose pooled metric hides the damage."""

import base64
import csv
import io
from itertools import pairwise

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import prunery
from prunery import InputError
from pruning.plan import DYNAMIC_INT8
from pruning.tasks.prepared_data import open_splits
from search.csv_cells import as_text
from search.local import LocalJob
from search.report import OnnxCheck
from search.spec import JobSpec
from search.steps import StepContext
from search.steps.checking import check_result

ONE_TRIAL = {"budget": {"trials": 1}, "fine_tune": False}


@pytest.fixture(autouse=True)
def seeded_and_without_the_extra_onnx(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("search.steps.verifying.check_onnx", lambda *_: OnnxCheck(written=False, reason=""))


def mlp(*widths, bias=True):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair, bias), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def fitted(model, x, y, steps=150):
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for rows in torch.randint(len(x), (steps, 256)):
        optimiser.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimiser.step()
    return model.eval()


def saved(path, **arrays):
    np.savez(path, **{name: values.numpy() for name, values in arrays.items()})
    return path


def prepared(folder, model, spec, test_rows, log=lambda line: None, **arrays):
    file = prunery.export(model, (arrays["x"][:2].clone(),), folder / "dense.pt2")
    job = LocalJob(JobSpec.model_validate(ONE_TRIAL | spec), file, folder, StepContext(progress=log))
    train, test = (
        {name: x[part] for name, x in arrays.items()} for part in (slice(-test_rows), slice(-test_rows, None))
    )
    job.prepare(saved(folder / "train.npz", **train), test=saved(folder / "test.npz", **test))
    return job


def checked(job, data, tmp_path_factory, max_drop=None, model=None):
    scratch = tmp_path_factory.mktemp("check")
    return check_result(job.best, model or job.model, data, max_drop, scratch, scratch, StepContext())


def changed_rows(job):
    with (job.best / "changed.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(8, 48, 48, 4), nn.Linear(8, 1)

    def forward(self, x):
        return {"value": self.critic(x), "action": self.actor(x).argmax(1)}


def test_a_policy_whose_actions_change_misses_its_goal_and_fine_tuning_reaches_them(tmp_path):
    x, model = torch.randn(3000, 8), Policy().eval()
    fitted(model.actor, x, (x @ torch.randn(8, 4)).sin().argmax(1))
    job = prepared(tmp_path, model, {"goal": {"macs": 0.15, "max_drop": 1}, "fine_tune": True}, 1000, x=x)
    job.preparation.space.effort.steps = 2000
    report = job.verify(job.search())
    before, after = model(x[-1000:])["action"], prunery.load(job.best)(x[-1000:])["action"]
    action = next(part for part in report.parts if part.name == "output action")

    assert (report.verdict, report.goal_met, action.harmed) == ("missed", False, True)
    assert action.drop == pytest.approx(100 * (before != after).float().mean().item())
    assert [(int(row["row"]), int(row["dense"]), int(row["pruned"])) for row in changed_rows(job)] == [
        (row, before[row], after[row]) for row in (before != after).nonzero()[:, 0].tolist()
    ]
    assert report.changed.count == (before != after).sum() and len(report.changed.examples) == 12
    assert job.runs[-1].outcome.divergence < 0.9 * job.runs[0].outcome.divergence


@pytest.mark.parametrize("labelled", [True, False])
def test_calibration_and_training_see_the_rows_of_a_rare_class(tmp_path, labelled):
    x = torch.randn(8000, 6)
    y = (x[:, :2].square().sum(1) > 7).long()
    model = fitted(mlp(6, 32, 2), x, y, 300)
    spec = {"goal": {"macs": 0.5}, "data": {"task": None if labelled else "agreement"}}
    job = prepared(tmp_path, model, spec, 1000, x=x, **{"y": y} if labelled else {})
    splits = open_splits(job.prepared / "data")

    def rare_share(data):
        return model(data.batch(np.arange(len(data))).inputs[0]).argmax(1).float().mean()

    assert rare_share(splits.validation) < 0.05 and rare_share(splits.train) > 0.15
    assert job.preparation.samples["train"] + job.preparation.samples["validation"] == 7000


def test_dynamic_int8_is_scored_in_the_batches_that_are_timed(tmp_path, monkeypatch):
    monkeypatch.setattr("pruning.runtimes.onnx_runtime.OnnxRuntime.schemes", (DYNAMIC_INT8,))
    x = torch.randn(2000, 8)
    y = (x @ torch.randn(8, 3)).argmax(1)
    model = fitted(mlp(8, 32, 3, bias=False), x, y)
    x[-100::200] *= 300
    x[-300] *= 300
    spec = {"goal": {"macs": 0.9}, "precision": "int8", "latency": {"batch": 200}, "cuts": {"alignment": 1}}
    job = prepared(tmp_path, model, spec, 600, x=x, y=y)
    report = job.verify(job.search())
    session = onnxruntime.InferenceSession(job.best / "model.onnx")

    def accuracy(batch):
        name = session.get_inputs()[0].name
        outputs = np.concatenate([session.run(None, {name: rows.numpy()})[0] for rows in x[-600:].split(batch)])
        return 100 * (outputs.argmax(1) == y[-600:].numpy()).mean()

    assert report.pruned.metric == pytest.approx(accuracy(200)) and accuracy(200) < accuracy(20) - 15


def test_too_little_test_data_is_pointed_out_before_the_search(tmp_path):
    x, log = torch.randn(5000, 8), []
    prepared(tmp_path, mlp(8, 16, 2).eval(), {"goal": {"max_drop": 1}}, 200, log.append, x=x)

    assert any("200 test samples cannot settle a drop of 1" in line and "takes about 900" in line for line in log)
    assert not any("validation samples cannot" in line for line in log)


def test_check_agrees_with_the_job_and_fails_where_the_data_has_shifted(tmp_path, tmp_path_factory):
    x = torch.randn(5000, 1, 4, 4)
    y = (x.flatten(1) @ torch.randn(16, 3)).argmax(1)
    model = fitted(nn.Sequential(nn.Flatten(), mlp(16, 64, 3)), x, y, 300)
    shifted = x[-1000:].clone()
    shifted[:, :, :2] /= 10
    shifted_y = model(shifted).argmax(1)
    # The job never sees the lower half lit, so it keeps nothing for that.
    x[:, :, 2:] = 0
    y = model(x).argmax(1)
    job = prepared(tmp_path, model, {"goal": {"macs": 0.25, "max_drop": 5}}, 1000, x=x, y=y)
    report = job.verify(job.search())
    same = checked(job, tmp_path / "test.npz", tmp_path_factory)

    assert (report.verdict, same.verdict, same.shipped) == ("met", "met", "model.pt2")
    for name in ("drop", "drop_bound", "drop_interval", "parts", "samples"):
        assert getattr(same, name) == getattr(report, name), name
    assert (same.pruned.macs, same.changed.count) == (report.pruned.macs, report.changed.count)
    picture = Image.open(io.BytesIO(base64.b64decode((example := report.changed.examples[0]).picture.split(",")[1])))
    assert np.corrcoef(np.ravel(picture), x[-1000 + example.row].flatten())[0, 1] > 0.999

    assert checked(job, tmp_path / "test.npz", tmp_path_factory, report.drop + 0.01).verdict == "unsettled"
    worse = checked(job, saved(tmp_path / "shifted.npz", x=shifted, y=shifted_y), tmp_path_factory)
    assert worse.verdict == "missed" and worse.drop > 5

    other = prunery.export(
        nn.Sequential(nn.Flatten(), nn.Linear(16, 5)).eval(), (x[:2].clone(),), tmp_path / "other.pt2"
    )
    with pytest.raises(InputError, match=r"returns 1 of sizes \[3\], but .* \[5\]"):
        checked(job, tmp_path / "test.npz", tmp_path_factory, model=other)


def test_a_changed_row_cannot_be_a_formula_in_a_spreadsheet():
    cells = ["=1+1", " @x", "-2+3+cmd|' /C calc'!A0", "-0.5, 1e-05, …", -3, "fine"]

    assert as_text(cells) == ["'=1+1", "' @x", "'-2+3+cmd|' /C calc'!A0", "-0.5, 1e-05, …", -3, "fine"]
