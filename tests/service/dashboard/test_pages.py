"""The pages in Chromium, on the real server and worker with the fake engine."""

import re
import shlex
import subprocess

import pytest
import typer
from playwright.sync_api import expect

from service import cli, tokens
from service.cli.searching import RunSpec
from service.cli.specs import build_spec
from service.reporting.html_report import render_report
from tests.service.fake_engine import Script
from tests.service.servers import Server, fake_settings
from tests.service.synthetic import synthetic_int8_job, synthetic_job

MARKUP = "=1+1</script><img src=x onerror=alert(1)><u>'\"&amp;"
PAGES = (
    "/",
    "/new?from={job}",
    "/jobs/{job}",
    "/jobs/{job}/trials/4?against=2",
    "/jobs/{job}/model",
    "/jobs/{job}/log",
)
UNLABELLED = """() => [...document.querySelectorAll("input, select, progress, button, a")]
    .filter(e => !(e.labels?.length || e.ariaLabel || (e.matches("a, button") && e.textContent.trim())))
    .map(e => e.outerHTML)"""
TOO_WIDE = """() => [document.documentElement, ...document.querySelectorAll(".card")]
    .filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.outerHTML.slice(0, 200))"""


def file(name, text):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": text.encode()}


def column(page, position):
    return page.locator(f"#trials tbody tr > :nth-child({position})").all_text_contents()


@pytest.mark.parametrize("make_job", [synthetic_job, synthetic_int8_job])
def test_names_stay_text_and_every_page_fits_a_phone(make_job, site, page, complaints, tmp_path):
    job = make_job(MARKUP)
    job.preparation.metric_name = "<u>Score</u>"
    report = tmp_path / "report.html"
    report.write_text(render_report(job.report, job.preparation, job.trials, job.name))
    job_id = job.store(site.settings)
    page.set_viewport_size({"width": 320, "height": 800})
    for url in (*(site.url + path.format(job=job_id) for path in PAGES), report.as_uri()):
        page.goto(url)
        if url.endswith(f"/jobs/{job_id}"):
            expect(page.locator("#tradeoff .ytitle")).to_have_text("<u>Score</u>")
            expect(page.locator("#importances")).to_contain_text(MARKUP)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img, main u").count() == 0, url
        assert page.evaluate(UNLABELLED) == [], url
        assert page.evaluate(TOO_WIDE) == [], url
    assert page.locator("script, link[rel=stylesheet]").count() == 0


def test_the_trials_sort_and_page_by_keyboard(site, page, complaints):
    job = synthetic_job(trials=40)
    page.goto(f"{site.url}/jobs/{job.store(site.settings)}")
    header = page.locator("#trials").get_by_role("link", name="Speed-up")
    speedups = [f"{speedup:.2f}x" for speedup in sorted(trial.speedup for trial in job.trials)]
    header.focus()
    for order, expected in (("descending", speedups[::-1]), ("ascending", speedups)):
        page.keyboard.press("Enter")
        expect(header.locator("..")).to_have_attribute("aria-sort", order)
        assert column(page, 7) == expected[:15]
    page.get_by_role("link", name="Next").press("Enter")
    expect(page.locator("#trials")).to_contain_text("Page 2 of 3")
    assert column(page, 7) == speedups[15:30]

    expect(page.locator("#tradeoff .xtitle")).to_contain_text("Speed-up")
    page.get_by_role("radio", name="Speed-up").press("ArrowRight")
    expect(page.locator("#tradeoff .xtitle")).to_contain_text("MACs")
    assert page.locator("#tradeoff .modebar-btn[data-title*=Share]").count() == 0


def test_jobs_are_filtered_and_paged(site, page, complaints):
    for index in range(21):
        synthetic_job(f"paged {index}", trials=1).store(site.settings)
    page.goto(site.url)
    names = page.locator("#listing tbody strong")
    page.get_by_label("Filter by name").press_sequentially("paged 1")
    expect(names).to_have_count(11)
    page.get_by_label("Filter by name").press("Backspace")
    expect(names).to_have_count(20)
    page.get_by_role("link", name="Older").click()
    expect(names).to_have_text(["paged 0"])
    expect(page.locator("#count")).to_have_text("21 to 21 of 21 jobs")
    page.get_by_role("link", name="Newer").click()
    expect(page.locator("#count")).to_have_text("1 to 20 of 21 jobs")
    page.get_by_label("Filter by status").select_option("failed")
    expect(page.locator("#listing")).to_contain_text("No job matches")
    expect(page.locator("#workers")).to_contain_text("Fake CPU")
    expect(page.locator("#workers")).to_contain_text("ONNX Runtime")


def test_the_form_shows_each_error_beside_its_field(site, api, page, complaints):
    page.goto(f"{site.url}/new")
    start = page.get_by_role("button", name="Start the job")
    start.click()
    expect(page.locator("#dataset-error")).to_contain_text("Choose the data")

    page.get_by_label("Model file", exact=True).set_input_files(file("pickle.pt2", "no model"))
    expect(page.locator("#model-error")).to_have_text("pickle.pt2 is not a model. Export it with torch.export.")
    page.get_by_role("radio", name="Hub name").check()
    page.get_by_label("Hub model").fill("timm:resnet18")
    page.get_by_label("Training data", exact=True).set_input_files(file("train.npz", "rows"))
    page.get_by_label("Test data (optional)", exact=True).set_input_files(file("mistake.npz", "other rows"))
    page.get_by_role("button", name="Remove the test data").click()
    page.get_by_role("radio", name="MACs").check()
    share = page.get_by_label("Share of MACs to keep")
    share.fill("40")
    page.get_by_text("Timing, budget and workers").click()
    page.get_by_label("Trials", exact=True).fill("2")
    start.click()
    expect(page.locator('[id="goal.macs-error"]')).to_contain_text("Did you mean 0.4?")
    expect(share).to_be_focused()
    assert len(complaints) == 1 and "422" in complaints.pop()

    share.fill("0.4")
    share.press("Enter")
    page.wait_for_url("**/jobs/*")
    job = api.ended(page.url.rpartition("/")[2])
    assert (job["model_name"], job["spec"]["goal"]["macs"], job["test"]) == ("timm:resnet18", 0.4, None)
    assert (job["spec"]["precision"], job["spec"]["latency"]["runtime"]) == ("auto", "onnxruntime")


@pytest.mark.parametrize(
    "changes",
    [{}, {"goal": {"latency_ms": 0.8, "size_mb": 0.09}, "precision": "int8", "cuts": {"rescale": True}}],
    ids=["float", "int8"],
)
def test_run_again_repeats_the_request_from_the_form_the_cli_and_curl(changes, site, api, page, complaints):
    settings = {
        "name": "it's $HOME",
        "goal": {"params": 0.3, "max_drop": 2},
        "seed": 7,
        "fine_tune": False,
        "latency": {"runtime": "onnxruntime", "batch": 4},
        "cuts": {"keep": ["a.*", "b"], "max_ratio": {"c": 0.5}, "depth": False},
        "data": {"mean": [0.5, 0.25], "classes": "present"},
    }
    first = api.ended(api.submit(trials=1, **settings | changes))
    page.goto(f"{site.url}/jobs/{first['id']}")
    page.get_by_role("link", name="Run again").click()
    expect(page.locator("#command pre")).to_contain_text("prunery run")
    words = shlex.split(page.locator("#command pre").text_content().replace("\\\n", ""))
    flags = typer.main.get_command(cli.app).commands["run"].make_context("run", words[2:]).params
    assert build_spec(RunSpec, None, flags) == RunSpec(**first["spec"], name=first["name"])
    page.get_by_role("radio", name="curl").check()
    command = page.locator("#command pre").text_content()
    subprocess.run(["sh", "-c", command], check=True, capture_output=True, env={"PATH": "/usr/bin:/bin"})
    page.get_by_role("button", name="Start the job").click()
    page.wait_for_url("**/jobs/*")
    jobs = api.read("/jobs", model=first["model"])["items"]
    assert [(job["name"], job["dataset"], job["spec"]) for job in jobs] == [
        (first["name"], first["dataset"], first["spec"])
    ] * 3


def test_a_job_is_cancelled_extended_and_deleted(site, api, page, complaints):
    job = api.submit(Script(seconds=0.3), trials=1000)
    page.goto(f"{site.url}/jobs/{job}")
    expect(page.locator("#download")).to_be_visible()
    page.get_by_role("button", name="Cancel", exact=True).press("Enter")
    page.get_by_role("button", name="Cancel the job").press("Enter")
    expect(page.locator("#status")).to_contain_text("Cancelled")
    expect(page.locator("#download")).to_be_visible()

    before = len(api.trials(job))
    page.get_by_role("button", name="Extend", exact=True).click()
    page.get_by_label("More trials").fill("2")
    page.get_by_role("button", name="Extend the job").click()
    expect(page.locator("#status")).to_contain_text("Succeeded")
    assert before < len(api.trials(job)) <= before + 2

    page.get_by_role("button", name="Delete", exact=True).click()
    page.get_by_role("button", name="Delete the job").click()
    page.wait_for_url(f"{site.url}/")
    assert api.get(f"/jobs/{job}").status_code == 404


def test_a_failed_job_shows_cause_and_remedy(site, api, page, complaints):
    page.goto(f"{site.url}/jobs/{api.submit(Script(refuse_data=True))}")
    expect(page.locator("#result")).to_contain_text(
        re.compile(r"data.npz does not fit the model\..*Resize the data", re.S)
    )
    page.get_by_role("link", name="Model", exact=True).click()
    expect(page.locator("main")).to_contain_text("layer2")


def test_updates_resume_after_a_restart_with_the_same_zoom_and_order(site, api, page, complaints):
    job = api.submit(Script(seconds=0.3), trials=1000)
    page.goto(f"{site.url}/jobs/{job}")
    page.locator("#trials").get_by_role("link", name="Speed-up").click()
    expect(page.locator("th[aria-sort]")).to_contain_text("Speed-up")
    area = page.locator("#tradeoff .nsewdrag")
    area.drag_to(area, source_position={"x": 100, "y": 60}, target_position={"x": 300, "y": 200}, force=True)
    page.wait_for_function("() => tradeoff.layout.xaxis.range[0] > 1")
    ranges = "[tradeoff._fullLayout.xaxis.range, tradeoff._fullLayout.yaxis.range]"
    zoom = page.evaluate(ranges)

    site.stop()
    try:
        expect(page.locator("#offline")).to_be_visible()
    finally:
        site.start()
    stopped_at = len(api.trials(job))
    page.wait_for_function(
        "n => tradeoff.data.some(trace => trace.customdata.some(trial => trial > n))", arg=stopped_at
    )
    expect(page.locator("#offline")).to_be_hidden()
    assert page.evaluate(ranges) == zoom
    speedups = [float(text[:-1]) for text in column(page, 7) if text.endswith("x")]
    assert len(speedups) > 2 and speedups == sorted(speedups, reverse=True)
    api.post(f"/jobs/{job}/cancel")
    assert all("net::ERR_" in complaint or "503" in complaint for complaint in complaints)
    complaints.clear()


def test_a_token_logs_in_and_a_read_only_one_gets_no_controls(page, complaints, tmp_path):
    settings = fake_settings(tmp_path, require_token=True)
    job = synthetic_job(trials=1).store(settings)

    def log_in(token):
        page.get_by_label("Token").fill(token)
        page.get_by_label("Token").press("Enter")

    with Server(settings, workers=0) as server:
        page.goto(server.url)
        log_in("wrong")
        expect(page.get_by_role("alert")).to_contain_text("unknown")
        log_in(tokens.create_token(settings, "reader", read_only=True))
        page.get_by_role("link", name="made up").click()
        expect(page.get_by_role("link", name="Model", exact=True)).to_be_visible()
        assert page.get_by_role("button", name="Delete", exact=True).count() == 0
        page.get_by_role("button", name="Log out").click()
        page.wait_for_url("**/login")

        log_in(tokens.create_token(settings, "writer"))
        page.get_by_role("link", name="made up").click()
        assert page.url.endswith(job)
        page.get_by_role("button", name="Delete", exact=True).click()
        page.get_by_role("button", name="Delete the job").click()
        expect(page.get_by_role("link", name="Start your first job")).to_be_visible()
        page.close()
