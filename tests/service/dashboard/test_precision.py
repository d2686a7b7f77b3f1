"""Runtimes, int8 and the alternative on the pages, in Chromium."""

import pytest
from playwright.sync_api import expect

from service.reporting.html_report import render_report
from tests.service.client import Api
from tests.service.synthetic import synthetic_int8_job, synthetic_job


def cells(page, label):
    return page.locator(".comparison tbody tr", has_text=label).locator("td")


def report_page(job, folder):
    path = folder / "report.html"
    path.write_text(render_report(job.report, job.preparation, job.trials, job.name))
    return path.as_uri()


def test_the_form_offers_auto_wherever_there_is_int8(site, page, complaints):
    page.goto(f"{site.url}/new")
    runtime, precision = (page.get_by_label(label, exact=True) for label in ("Runtime", "Precision"))
    command = page.locator("#command pre")
    expect(runtime).to_be_visible()
    expect(command).to_contain_text("--precision auto")
    expect(precision).to_have_value("auto")

    runtime.select_option("torch")
    expect(precision).to_have_value("float")
    expect(command).not_to_contain_text("--precision")
    runtime.select_option("openvino")
    page.get_by_text("What may be cut").click()
    page.get_by_label("May shrink images").check()
    page.get_by_role("radio", name="File size").check()
    page.get_by_label("Largest file").fill("5")
    for flag in ("--precision auto", "--runtime openvino", "--rescale", "--size-mb 5"):
        expect(command).to_contain_text(flag)
    expect(command).not_to_contain_text("--speedup")

    page.get_by_text("Timing, budget and workers").click()
    page.get_by_label("Time on").select_option("cuda")
    expect(precision).to_have_value("float")


@pytest.mark.parametrize(
    ("goal", "axis"),
    [
        ({"speedup": 2}, "Speed-up over dense (x)"),
        ({"latency_ms": 1}, "Latency (ms)"),
        ({"size_mb": 0.2}, "File size (MB)"),
    ],
)
def test_the_job_and_its_report_set_int8_alone_beside_the_result(goal, axis, site, page, complaints, tmp_path):
    job = synthetic_int8_job(**goal)
    for url in (f"{site.url}/jobs/{job.store(site.settings)}", report_page(job, tmp_path)):
        page.goto(url)
        expect(page.locator(".comparison thead th")).to_have_text(["Dense", "int8 alone", "Pruned + int8"])
        expect(cells(page, "Speed-up")).to_have_text(["1.00x", "1.25x", f"{job.report.speedup:.2f}x"])
        expect(cells(page, "File size")).to_have_text(["1.20 MB", "0.350 MB", "0.200 MB"])
        expect(page.locator("#shipped")).to_contain_text(
            "model.xml: static int8 in 5 of 6 layers; shrinks its images to 75%"
        )
        plot = page.locator("#tradeoff, section:has(> svg[role=img])")
        for text in (axis, "int8 alone", "Goal"):
            expect(plot).to_contain_text(text)
    expect(page.locator("pre").first).to_contain_text('compile_model("model.xml"')


def test_trials_show_their_precision_and_what_was_only_predicted(site, page, complaints):
    job = f"{site.url}/jobs/{synthetic_int8_job().store(site.settings)}"
    page.goto(f"{job}?sort=number")
    rows = page.locator("#trials tbody tr")
    expect(rows.filter(has_text="predicted").get_by_role("link")).to_have_text(["Trial 0"])
    expect(rows.nth(1).locator("td")).to_contain_text(["static int8", "75%", "MB"])

    page.goto(f"{job}/trials/4?against=0")
    expect(page.locator(".widths td:nth-child(2) .precision")).to_have_text(["float", *["int8"] * 4, ""])
    expect(page.locator(".widths td:nth-child(3) .precision")).to_have_text(["float"] * 6)
    expect(page.locator("#figures tr", has_text="Latency")).to_contain_text("predicted")


def test_the_shipped_files_come_first_and_a_float_job_says_what_int8_would_add(site, page, complaints):
    with Api(site.url) as api:
        page.goto(f"{site.url}/jobs/{api.ended(api.submit(trials=1, latency={'runtime': 'onnxruntime'}))['id']}")
    expect(page.locator(".comparison thead th")).to_have_text(["Dense", "Pruned"])
    expect(page.locator("#with-int8 code")).to_have_text("--precision auto")
    assert page.locator("#download").get_attribute("href").endswith("/best/model.onnx")
    assert page.locator("#details a[download]").all_text_contents()[:3] == [
        "model.onnx",
        "model.onnx.data",
        "model.pt2",
    ]
    expect(page.locator("#details .snippet pre").first).to_contain_text("InferenceSession")


def test_a_job_from_before_int8_shows_none_of_it(site, page, complaints):
    page.goto(f"{site.url}/jobs/{synthetic_job().store(site.settings)}")
    expect(page.locator(".tiles dt")).to_have_text(["Accuracy", "Latency", "MACs", "Parameters"])
    expect(page.locator("#tradeoff")).to_contain_text("Dense")
    for text in ("int8", "File size", "Precision"):
        expect(page.locator("main")).not_to_contain_text(text, use_inner_text=True)
