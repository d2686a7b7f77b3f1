"""`prunery.prune`, with nothing started."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import prunery
from prunery._functions import SOCKET_VARIABLE, Functions, serving
from prunery._results import Figures, Result
from pruning.archive.reader import read
from pruning.data_options import DataOptions
from pruning.scoring import Rows, Scorer
from pruning.tasks import user_functions
from pruning.tasks.prepared_data import open_splits, prepare_splits
from tests.service.fake_engine import Script
from tests.service.servers import is_alive, wait_for

DOCS = Path(__file__).parents[2] / "docs"
BEFORE_THE_RECIPE = """
import psutil, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import search

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 2048), nn.ReLU(), nn.Linear(2048, 3))
x = torch.randn(600, 8)
y = model(x).argmax(1)
train_loader, test_loader = (DataLoader(TensorDataset(x[part], y[part]), 50) for part in (slice(400), slice(400, 600)))
"""
AFTER_THE_RECIPE = """
assert search.MINE and not psutil.Process().children()
assert result.metric_name == "macro_f1" and result.dense.metric == 100 and result.goal_met
assert abs(result.pruned.metric - macro_f1(result.model(x[400:]).detach(), y[400:])) < 1e-6
assert sum(weight.numel() for weight in result.model.parameters()) == result.pruned.params
"""


def test_the_recipe_in_the_docs_runs_in_a_folder_with_modules_named_like_ours(tmp_path, monkeypatch):
    recipe = re.search(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)[1]
    assert "speedup=2, minutes=10" in recipe
    recipe = recipe.replace("minutes=10", "trials=1")
    (tmp_path / "script.py").write_text(BEFORE_THE_RECIPE + recipe + AFTER_THE_RECIPE)
    for name in ("search", "pruning", "service"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    monkeypatch.setenv("PRUNERY_HOME", "home")
    monkeypatch.setenv("PRUNERY_ENGINE", "tests.service.brief_engine")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{DOCS.parent}", prepend=":")
    ran = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert re.search(r"goal met.*pruned/model.pt2\n.*\n  macro_f1 +100 ", ran.stdout) and "were lost" not in ran.stderr
    stored = b"".join(file.read_bytes() for file in (tmp_path / "home").rglob("*") if file.is_file())
    assert b"macro_f1" in stored and b"f1_score" not in stored


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_returns_the_best_so_far_and_no_process_outlives_the_caller(stop, tmp_path, monkeypatch):
    (tmp_path / "model.pt2").write_text(Script().model_dump_json())
    (tmp_path / "data.npz").write_text("data")
    monkeypatch.setenv("PRUNERY_ENGINE", "tests.service.fake_engine")
    monkeypatch.setenv("PYTHONPATH", str(DOCS.parent), prepend=":")
    script = """
import prunery, prunery._progress
prunery._progress.SECONDS_BETWEEN_LINES = 0
print(prunery.prune("model.pt2", "data.npz", home="home", out="out", macs=0.5, trials=5000))
"""
    with (tmp_path / "log").open("w") as log:
        caller = psutil.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=log, stderr=log)
    try:
        wait_for(lambda: "best" in (tmp_path / "log").read_text() or caller.poll() is not None)
        started = caller.children(recursive=True)
        caller.send_signal(stop)
        status = caller.wait(60)
    finally:
        if caller.poll() is None:
            caller.kill()
    assert len(started) > 1
    wait_for(lambda: not any(map(is_alive, started)))
    if stop == signal.SIGINT:
        assert status == 0 and re.search("(?s)best model so far.*not verified", (tmp_path / "log").read_text())
        assert json.loads((tmp_path / "out/report.json").read_text())["pruned"]["macs"]


def test_mistakes_are_refused_before_anything_starts(tmp_path):
    with pytest.raises(TypeError, match="speed_up"):
        prunery.prune("model.pt2", "data.npz", home=tmp_path / "home", speed_up=2)
    with pytest.raises(prunery.InputError, match="metric is a str"):
        prunery.prune("model.pt2", "data.npz", home=tmp_path / "home", metric="f1")
    with pytest.raises(prunery.InputError, match="no file or folder"):
        prunery.prune("model.pt2", tmp_path / "data.npz", home=tmp_path / "home")
    assert not list(tmp_path.iterdir())


class Tagger(nn.Linear):
    def forward(self, x):
        return {"logits": super().forward(x), "extra": (x.sum(1, keepdim=True), None)}


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """A network, and a folder with one-hot classes and with marks that no built-in task can read."""
    folder, x = tmp_path_factory.mktemp("tagger"), torch.randn(300, 4)
    np.savez(folder / "marks.npz", x=x, y=np.random.default_rng(0).integers(0, 9, (300, 5)))
    np.savez(folder / "classes.npz", x=x, y=np.eye(3, dtype=np.float32)[np.arange(300) % 3])
    return read(prunery.export(Tagger(4, 3), x[:1], folder / "model.pt2")), folder


@pytest.fixture
def prepared(tagger, tmp_path, monkeypatch, request):
    def prepare(data, metric=None, loss=None):
        server = serving(Functions(metric, loss, None))
        address = server.__enter__()
        request.addfinalizer(lambda: server.__exit__(None, None, None))
        monkeypatch.setenv(SOCKET_VARIABLE, str(address))
        prepare_splits(tagger[0], tagger[1] / data, None, None, DataOptions(task=address.name), 0, tmp_path)
        return open_splits(tmp_path)

    return prepare


def test_a_metric_sees_all_rows_as_the_model_and_the_loader_gave_them(tagger, prepared):
    network, seen = tagger[0], []
    splits = prepared("marks.npz", metric=lambda *given: seen.append(given) or given[0]["logits"].max())
    rows, whole = Rows.sample(splits.test, 99, 7, None, 0), splits.test.batch(np.arange(len(splits.test)))
    scored = Scorer(network, splits.task, rows, "cpu", 0).score(lambda x: [y - 1 for y in network(x)]).comparison
    outputs, targets = seen[0]
    assert outputs["extra"][1] is None and sorted(targets.tolist()) == sorted(whole.target.tolist())
    assert scored.dense_metric == pytest.approx(network(*whole.inputs)[0].max().item())
    assert scored.drop == pytest.approx(1) and splits.task.metric_name == "metric"


@pytest.mark.parametrize("scale", [-0.001, 1, 5000])
def test_the_interval_of_a_metric_follows_its_scale(tagger, prepared, scale):
    splits = prepared("marks.npz", metric=lambda *_: scale)
    scorer = Scorer(tagger[0], splits.task, Rows.sample(splits.train, 200, 200, None, 0), "cpu", 0)
    assert scorer.dense_score.drop_bound == pytest.approx(3 * abs(scale) / len(scorer.rows), rel=0.05)


def test_a_loss_gives_its_own_value_and_gradient_and_the_task_still_scores(tagger, prepared):
    def loss(outputs, targets):
        return -(outputs["logits"].softmax(1) * targets).sum()

    splits = prepared("classes.npz", loss=loss)
    batch, logits = splits.train.batch(np.arange(5)), torch.randn(5, 3, requires_grad=True)
    outputs = [logits, torch.ones(5, 1)]
    ours, expected = splits.task.label_loss(outputs, batch), loss({"logits": logits}, batch.target)
    assert_close((ours, *torch.autograd.grad(ours, logits)), (expected, *torch.autograd.grad(expected, logits)))
    assert splits.task.name == "classification" and splits.task.always_uses_labels
    assert [label for _, label in splits.task.collect(outputs, batch)] == batch.target.argmax(1).tolist()


@pytest.mark.parametrize(
    ("loss", "message"), [(lambda outputs, _: outputs.logits, "AttributeError"), (lambda *_: 1.0, "scalar tensor")]
)
def test_a_faulty_loss_is_found_before_the_search(loss, message, prepared):
    with pytest.raises(prunery.InputError, match=f"Your loss failed.*{message}"):
        prepared("classes.npz", loss=loss)


def test_outputs_too_large_for_a_metric_are_refused_before_the_search(prepared, monkeypatch):
    monkeypatch.setattr(user_functions, "_MOST_OUTPUT_BYTES", 160)
    with pytest.raises(prunery.InputError, match="only 10 fit"):
        prepared("marks.npz", metric=lambda *_: 1)


def test_another_worker_refuses_a_job_that_needs_the_functions(tagger, prepared, monkeypatch):
    splits = prepared("marks.npz", metric=lambda *_: 1)
    monkeypatch.setenv(SOCKET_VARIABLE, "python:another")
    with pytest.raises(prunery.InputError, match="only that call can run it"):
        Scorer(tagger[0], splits.task, Rows.sample(splits.test, 9, 9, None, 0), "cpu", 0).score(tagger[0])


def test_a_result_is_shown_as_text_and_can_be_saved_elsewhere(tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/model.pt2").write_text("weights")
    figures = Figures(91.5, 2000, 1000, 1.5), Figures(90.25, 900, 400, 0.75)
    result = Result(tmp_path / "first", 1, True, True, "<b>f1", *figures, 2.0, ["<script>\x1b[2J"], {}, verdict="met")
    assert re.search(r"2.00x, goal met.*\n.*\n  <b>f1 +91.5 +90.25\n", repr(result)) and "\x1b" not in repr(result)
    page = result._repr_html_()
    assert "<td>&lt;b&gt;f1</td><td>91.5</td>" in page and "<li>&lt;script&gt;" in page
    assert (result.save(tmp_path / "second").folder / "model.pt2").read_text() == "weights"
    with pytest.raises(prunery.InputError, match="not empty"):
        result.save(tmp_path / "second")
