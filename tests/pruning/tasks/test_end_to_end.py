"""Whole jobs, from the user's files to a verified smaller model, for the tasks other than classification."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import nn

import prunery
from search.local import LocalJob
from search.spec import JobSpec
from search.steps import StepContext
from tests.pruning.data.samples import pack, picture


def trained(model, loss, x, y, steps):
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return model.eval()


def run_job(model, example, folder, data, test, **options):
    spec = JobSpec(goal={"params": 0.6}, budget={"trials": 2}, fine_tune=False, data=options)
    job = LocalJob(spec, prunery.export(model, example, folder / "dense.pt2"), folder, StepContext(threads=1))
    job.prepare(data, test=test)
    report = job.verify(job.search())
    assert report.goal_met
    assert report.pruned.params <= 0.6 * report.dense.params
    return report, torch.export.load(job.best / "model.pt2").module()


def test_segmentation_from_images_and_masks(tmp_path):
    torch.manual_seed(0)
    masks = torch.randint(0, 3, (60, 4, 4)).repeat_interleave(4, 1).repeat_interleave(4, 2)
    pixels = (80 + 90 * F.one_hot(masks) + 35 * torch.randn(60, 16, 16, 3)).clamp(0, 255).byte()
    x = (pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 1), nn.ReLU(), nn.Conv2d(16, 3, 1)]
    model = trained(nn.Sequential(*layers), F.cross_entropy, x[:40], masks[:40], steps=40)
    members = {}
    for row in range(60):
        split = "train" if row < 40 else "test"
        members[f"{split}/images/{row}.png"] = picture(pixels[row].numpy())
        members[f"{split}/masks/{row}.png"] = picture(Image.fromarray(masks[row].byte().numpy()))

    report, pruned = run_job(model, x[:2], tmp_path, pack(members, tmp_path / "data.zip"), None, mean=0.5, std=0.25)

    def miou(module):
        return 100 * jaccard_score(masks[40:].flatten(), module(x[40:]).argmax(1).flatten(), average="macro")

    assert (report.metric_name, report.samples) == ("mIoU", 20)
    assert (report.dense.metric, report.pruned.metric) == pytest.approx((miou(model), miou(pruned)), abs=0.1)
    assert report.pruned.metric > report.dense.metric - 5 > 70
    assert json.loads((tmp_path / "best/preprocessing.json").read_text())["std"] == [0.25]


def test_regression_from_a_spreadsheet(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(600, 3)
    y = (x[:, 0].abs() + x[:, 1] - 0.5 * x[:, 2] + 0.2 * torch.randn(600))[:, None]
    layers = [nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)]
    model = trained(nn.Sequential(*layers), F.mse_loss, x[:400], y[:400], steps=100)
    for name, rows in (("train", slice(400)), ("test", slice(400, None))):
        table = torch.cat([x, y], 1)[rows]
        np.savetxt(tmp_path / f"{name}.csv", table, delimiter=";", header="a;b;c;Target", comments="")

    report, pruned = run_job(model, x[:2], tmp_path, tmp_path / "train.csv", tmp_path / "test.csv")

    dense_error, error = (F.mse_loss(module(x[400:]), y[400:]).sqrt().item() for module in (model, pruned))
    assert (report.metric_name, report.higher_is_better) == ("RMSE", False)
    assert (report.dense.metric, report.pruned.metric) == pytest.approx((dense_error, error), rel=1e-3)
    assert report.drop == pytest.approx(100 * (error / dense_error - 1), abs=0.1)
    assert report.drop < 20
