"""What is typed into the forms, and what they send, in Chromium."""

import pytest
from playwright.sync_api import expect

from search.spec import Budget
from tests.service.fake_engine import Script
from tests.service.servers import wait_for
from tests.service.synthetic import synthetic_job


@pytest.fixture(scope="module")
def earlier(site):
    job = synthetic_job(trials=3)
    job.spec.budget = Budget(minutes=2.271733971)
    return job.store(site.settings)


def open_form(page, site, earlier):
    page.goto(f"{site.url}/new?from={earlier}")
    for summary in ("What may be cut", "How to read the data", "Timing, budget and workers"):
        page.get_by_text(summary).click()


def sent_by(page, button, path):
    """The body of the request that a button sends. It is held back, so that no job starts."""
    page.route(f"**{path}", lambda route: None)
    with page.expect_request(f"**{path}") as request:
        page.get_by_role("button", name=button).click()
    return request.value.post_data_json


def test_after_back_the_form_sends_and_the_plot_draws_what_is_shown(site, earlier, page, complaints):
    open_form(page, site, earlier)
    page.get_by_role("radio", name="Parameters").check()
    page.get_by_label("Share of parameters").fill("0.3")
    page.goto(f"{site.url}/jobs/{earlier}")
    page.get_by_role("radio", name="MACs").check()
    page.goto(f"{site.url}/jobs/{earlier}/log")

    page.go_back()
    expect(page.locator("#history .point").first).to_be_attached()
    expect(page.locator("#tradeoff .xtitle")).to_contain_text(page.locator("#axis label:has(:checked)").inner_text())
    page.go_back()
    kind = page.locator("[name=kind]:checked").input_value()
    shown = float(page.locator(f'[id="goal.{kind}"]:visible').input_value())
    assert sent_by(page, "Start the job", "/api/v1/jobs")["goal"] == {kind: shown, "max_drop": 3}


def test_values_are_read_as_they_were_meant(site, earlier, page, complaints):
    open_form(page, site, earlier)
    expect(page.get_by_label("Minutes", exact=True)).to_have_value("2.27")
    typed = {"Image size": "8x8", "Mean": "[0.5, 0.5, 0.5]", "Standard deviation": "0.2,0.3,1", "Workers": "GPU"}
    for label, text in typed.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_label("Largest drop").clear()
    page.get_by_label("Largest drop").press_sequentially("0,5")
    job = sent_by(page, "Start the job", "/api/v1/jobs")
    assert job["data"] == {"size": [8, 8], "mean": [0.5, 0.5, 0.5], "std": [0.2, 0.3, 1]}
    assert (job["device"], job["goal"]["max_drop"]) == ("cuda", 0.5)


def test_what_is_unclear_or_out_of_range_is_asked_about_in_the_forms_words(site, earlier, page, complaints):
    open_form(page, site, earlier)
    unclear = {
        "hub": ("resnet18", "Say where it comes from: timm:resnet18, torchvision:resnet18 or hf:resnet18."),
        "data.mean": ("0,5", "Write decimals with a point"),
        "data.size": ("large", "Enter a side in pixels"),
        "budget.trials": ("1,000", "Write 1000 or 1.000."),
        "device": ("cuda:1", "A job cannot pick one card."),
    }
    refused_by_the_server = {
        "data.mean": ("", ""),
        "data.size": ("1x2x3", "Enter a side in pixels"),
        "budget.trials": ("2.5", "Enter a whole number that is at least 1 and at most 10,000."),
        "goal.speedup": ("1", "Enter a number that is above 1 and at most 1,000."),
        "device": ("", ""),
    }
    for source, fields in (("Hub name", unclear), ("File", refused_by_the_server)):
        page.get_by_role("radio", name=source, exact=True).check()
        for field, (text, _) in fields.items():
            page.locator(f'[id="{field}"]').fill(text)
        page.get_by_role("button", name="Start the job").click()
        for field, (_, question) in fields.items():
            expect(page.locator(f'[id="{field}-error"]')).to_contain_text(question)
    assert len(complaints) == 1 and "422" in complaints.pop()


@pytest.mark.usefixtures("without_plots")
def test_extending_by_nothing_is_asked_about_and_a_zero_beside_an_amount_is_none(site, earlier, page, complaints):
    page.goto(f"{site.url}/jobs/{earlier}")
    page.get_by_role("button", name="Extend", exact=True).click()
    page.get_by_label("More minutes").fill("0")
    page.get_by_role("button", name="Extend the job").click()
    expect(page.locator("#extend .error")).to_have_text("Enter more minutes or more trials, above 0.")
    page.get_by_label("More trials").fill("4")
    assert sent_by(page, "Extend the job", "/extend") == {"trials": 4}


def test_an_upload_outlasts_a_late_script_and_a_moment_offline(site, api, page):
    # The one worker is kept busy, so that the upload waits to be read.
    busy = api.submit(Script(hang=[0]))
    wait_for(lambda: api.trials(busy, "running"))
    held = []
    page.route("**/new.js", lambda route: held.append(route))
    with page.expect_request("**/new.js"):
        page.goto(f"{site.url}/new", wait_until="commit")
    rows = {"name": "train.npz", "mimeType": "application/octet-stream", "buffer": b"rows"}
    page.get_by_label("Training data", exact=True).set_input_files(rows)
    held[0].continue_()
    expect(page.locator("#dataset-hint")).to_contain_text("A worker is reading it")
    with page.expect_event("requestfailed"):
        page.context.set_offline(True)
    page.context.set_offline(False)
    api.post(f"/jobs/{busy}/cancel")
    expect(page.locator("#dataset-hint")).to_contain_text("Ready")
