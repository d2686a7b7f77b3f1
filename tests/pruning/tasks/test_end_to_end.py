"""Whole jobs, from the user's files to a verified smaller model, for each kind of data."""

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
from tests.pruning.data.samples import byte_tokenizer, pack, picture


def trained(model, loss, inputs, y, steps):
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model(*inputs), y).backward()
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
    model = trained(nn.Sequential(*layers), F.cross_entropy, (x[:40],), masks[:40], steps=40)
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
    model = trained(nn.Sequential(*layers), F.mse_loss, (x[:400],), y[:400], steps=100)
    for name, rows in (("train", slice(400)), ("test", slice(400, None))):
        table = torch.cat([x, y], 1)[rows]
        np.savetxt(tmp_path / f"{name}.csv", table, delimiter=";", header="a;b;c;Target", comments="")

    report, pruned = run_job(model, x[:2], tmp_path, tmp_path / "train.csv", tmp_path / "test.csv")

    dense_error, error = (F.mse_loss(module(x[400:]), y[400:]).sqrt().item() for module in (model, pruned))
    assert (report.metric_name, report.higher_is_better) == ("RMSE", False)
    assert (report.dense.metric, report.pruned.metric) == pytest.approx((dense_error, error), rel=1e-3)
    assert report.drop == pytest.approx(100 * (error / dense_error - 1), abs=0.1)
    assert report.drop < 20


def fine_tune(exported, folder, data, test, params):
    """Run a job with fine-tuning, and check that its winner was trained and came closer to the dense model."""
    spec = JobSpec(goal={"params": params}, budget={"trials": 2}, seed=0)
    job = LocalJob(spec, exported, folder, StepContext(threads=1))
    job.prepare(data, test=test).space.effort.steps = 300
    winner = job.search()
    tuned = job.runs[winner]
    repaired = next(run for run in job.runs if run.step.trial == tuned.step.trial)
    assert (repaired.step.kind, tuned.step.kind) == ("cut", "train")
    # The curve samples the steps, so it may stop a few short of the last.
    assert tuned.outcome.curve[-1].step > 280
    assert tuned.outcome.divergence < 0.8 * repaired.outcome.divergence
    report = job.verify(winner)
    assert report.goal_met
    return report, torch.export.load(job.best / "model.pt2").module()


class TinyTransformer(nn.Module):
    def __init__(self, width=16, heads=4):
        super().__init__()
        self.head_width = width // heads
        self.embedding = nn.Embedding(256, width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256), nn.GELU(), nn.Linear(256, width))
        self.classifier = nn.Linear(width, 3)

    def forward(self, input_ids, attention_mask):
        x, real = self.embedding(input_ids), attention_mask.bool()
        query, key, value = (
            layer(x).unflatten(2, (-1, self.head_width)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value, real[:, None, None])
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        x = x + self.mlp(x)
        return self.classifier((x * real[..., None]).sum(1) / real.sum(1, keepdim=True))


def test_a_transformer_is_fine_tuned_on_a_table_of_texts(tmp_path):
    """The label says which of a, b and c a text has most of. Texts differ in length, so batches are padded."""
    torch.manual_seed(0)
    tokenizer, labels = byte_tokenizer(), torch.arange(400) % 3
    letters = torch.multinomial(1 + 5 * F.one_hot(labels, 6).float(), 12, replacement=True)
    texts = ["".join("abcxyz"[letter] for letter in row[: 8 + number % 5]) for number, row in enumerate(letters)]
    ids = torch.tensor([tokenizer.encode(text.ljust(12)).ids for text in texts])
    mask = (torch.arange(12) < torch.tensor([len(text) for text in texts])[:, None]).long()
    model = trained(TinyTransformer(), F.cross_entropy, (ids[:300], mask[:300]), labels[:300], steps=30)
    for name, rows in (("train", range(300)), ("test", range(300, 400))):
        (tmp_path / f"{name}.csv").write_text("text,label\n" + "".join(f"{texts[i]},{labels[i]}\n" for i in rows))
    exported = prunery.export(
        model,
        (ids[:2], mask[:2]),
        tmp_path / "dense.pt2",
        dynamic={"input_ids": [1], "attention_mask": [1]},
        extras={"tokenizer.json": tokenizer.to_str()},
    )

    report, pruned = fine_tune(exported, tmp_path, tmp_path / "train.csv", tmp_path / "test.csv", params=0.4)

    accuracy = 100 * (pruned(ids[300:], mask[300:]).argmax(1) == labels[300:]).float().mean().item()
    assert (report.metric_name, report.pruned.metric) == ("accuracy", pytest.approx(accuracy))
    assert report.pruned.metric > report.dense.metric - 5 > 75


class TinyDetector(nn.Module):
    """Predicts one box for each cell of a 4x4 grid on a 32x32 image, laid out like YOLOv8's output."""

    def __init__(self):
        super().__init__()
        stages = [nn.Conv2d(3, 8, 2, 2), nn.Conv2d(8, 16, 2, 2), nn.Conv2d(16, 24, 2, 2), nn.Conv2d(24, 24, 1)]
        self.layers = nn.Sequential(*(nn.Sequential(stage, nn.SiLU()) for stage in stages), nn.Conv2d(24, 6, 1))
        self.register_buffer("corners", 8.0 * torch.stack([torch.arange(16) % 4, torch.arange(16) // 4]))

    def forward(self, images):
        raw = self.layers(images).flatten(2).sigmoid()
        return torch.cat([self.corners + 8 * raw[:, :2], 10 * raw[:, 2:4], raw[:, 4:]], 1)


def test_a_detector_is_fine_tuned_on_yolo_labels(tmp_path):
    """Each image has one red or green square somewhere inside one cell."""
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    pixels, wanted, members = torch.randint(0, 60, (200, 32, 32, 3)).byte(), torch.zeros(200, 6, 16), {}
    for row in range(200):
        cell, kind, side = random.integers(16), row % 2, random.integers(4, 9)
        left, top = 8 * np.array([cell % 4, cell // 4]) + random.integers(9 - side, size=2)
        pixels[row, top : top + side, left : left + side, kind] = 255
        x, y = left + side / 2, top + side / 2
        wanted[row, :, cell] = torch.tensor([x, y, side, side, kind == 0, kind == 1])
        split = "train" if row < 160 else "test"
        members[f"{split}/images/{row}.png"] = picture(pixels[row].numpy())
        members[f"{split}/labels/{row}.txt"] = f"{kind} {x / 32} {y / 32} {side / 32} {side / 32}\n".encode()

    def loss(predicted, wanted):
        boxes = (predicted - wanted)[:, :4].square().sum(1)[wanted[:, 4:].any(1)].mean()
        return 0.1 * boxes + 10 * F.binary_cross_entropy(predicted[:, 4:], wanted[:, 4:])

    images = pixels.permute(0, 3, 1, 2) / 255
    model = trained(TinyDetector(), loss, (images[:160],), wanted[:160], steps=200)
    exported = prunery.export(model, images[:2], tmp_path / "dense.pt2")

    report, pruned = fine_tune(exported, tmp_path, pack(members, tmp_path / "data.zip"), None, params=0.3)

    def best_cell(predictions):
        return predictions[:, 4:].amax(1).argmax(1)

    assert (best_cell(pruned(images[160:])) == best_cell(wanted[160:])).sum() >= 36
    assert (report.metric_name, report.samples) == ("mAP", 40)
    assert report.pruned.metric > report.dense.metric - 10 > 30
