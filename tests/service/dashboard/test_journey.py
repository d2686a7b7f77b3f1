"""From the empty page to a pruned model, in Chromium, with the real engine."""

import ast

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import prunery
from tests.service.brief_engine import brief_settings
from tests.service.client import Api
from tests.service.servers import Server

TRIALS = 6


@pytest.fixture(scope="module")
def empty_server(browser, tmp_path_factory):
    """Only the last test starts a job."""
    with Server(brief_settings(tmp_path_factory.mktemp("home"))) as running:
        yield running


def test_a_state_dict_and_data_of_another_shape_are_refused_at_their_fields(empty_server, page, complaints, tmp_path):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)).eval()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    prunery.export(model, (torch.randn(2, 8),), tmp_path / "model.pt2")
    for width in (8, 9):
        np.savez(tmp_path / f"{width}.npz", x=np.ones((50, width), np.float32), y=np.zeros(50, np.int64))
    page.goto(f"{empty_server.url}/new")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    model_file, data_file = (page.get_by_label(label, exact=True) for label in ("Model file", "Training data"))

    model_file.set_input_files(tmp_path / "weights.pt")
    page.locator("#model-error").get_by_role("button", name="Copy").click()
    expect(page.locator("#model-error button")).to_have_text("Copied")
    statements = ast.parse(page.evaluate("navigator.clipboard.readText()")).body
    assert len(statements) == 3 and ast.unparse(statements[-1]).startswith("torch.export.save(")

    data_file.set_input_files(tmp_path / "9.npz")
    model_file.set_input_files(tmp_path / "model.pt2")
    expect(page.locator("#dataset-error")).to_contain_text("x in 9.npz is 9, but the model was exported for 8.")
    expect(page.locator("#dataset-hint")).to_have_text("Does not fit the model")
    page.get_by_role("button", name="Start the job").click()
    expect(data_file).to_be_focused()
    data_file.set_input_files(tmp_path / "8.npz")
    expect(page.locator("#dataset-hint")).to_contain_text("Ready")
    expect(page.locator("#dataset-error")).to_be_empty()


def test_from_the_empty_page_to_a_model_that_loads(empty_server, page, complaints, tmp_path):
    torch.manual_seed(0)
    # Wide enough for that many different plans, also when the timings choose multiples of 16.
    dense = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 3)).eval()
    x = torch.randn(600, 8)
    prunery.export(dense, (x[:2],), tmp_path / "small.pt2")
    np.savez(tmp_path / "train.npz", x=x.numpy())

    page.goto(empty_server.url)
    page.get_by_role("link", name="Start your first job").click()
    page.get_by_label("Model file", exact=True).set_input_files(tmp_path / "small.pt2")
    page.get_by_label("Training data", exact=True).set_input_files(tmp_path / "train.npz")
    expect(page.locator("#model-hint")).to_contain_text("Ready")
    page.get_by_role("radio", name="MACs").check()
    page.get_by_label("Minutes", exact=True).fill("")
    page.get_by_text("Timing, budget and workers").click()
    page.get_by_label("Trials", exact=True).fill(str(TRIALS))
    page.get_by_label("Fine-tune").uncheck()
    page.get_by_role("button", name="Start the job").click()

    page.wait_for_url("**/jobs/*")
    page.evaluate("window.neverReloaded = true")
    expect(page.locator("#status")).to_contain_text("Succeeded")
    expect(page.locator("#trials tbody tr")).to_have_count(TRIALS)
    expect(page.locator(".headline")).to_contain_text("Goal met")
    assert page.evaluate("window.neverReloaded")

    with Api(empty_server.url) as api:
        job = page.url.rpartition("/")[2]
        front = {trial["number"]: trial for trial in api.trials(job) if trial["on_front"]}
        assert "report.html" in [file["name"] for file in api.job(job)["files"]]
    rings = page.locator("#tradeoff .scatterlayer .trace").filter(has=page.locator("path.js-line")).locator(".point")
    expect(rings).to_have_count(len(front))
    rings.first.click(force=True)
    page.wait_for_url("**/trials/*")
    trial = front[int(page.url.rpartition("/")[2])]

    with page.expect_download() as download:
        page.get_by_role("link", name="model.pt2").click()
    download.value.save_as(tmp_path / "pruned.pt2")
    pruned = torch.export.load(tmp_path / "pruned.pt2").module()
    assert pruned(x[:5]).shape == (5, 3)
    assert _parameters(pruned) == trial["params"] < _parameters(dense)


def _parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())
