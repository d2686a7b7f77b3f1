"""The worst parts and the changed rows, on the job's page and in report.html, in Chromium."""

import pytest
from playwright.sync_api import expect

from service.reporting.html_report import render_report
from tests.service.fake_engine.parts import fake_changes, fake_parts
from tests.service.synthetic import synthetic_job

pytestmark = pytest.mark.usefixtures("without_plots")

MARKUP = "<img src=x onerror=alert(1)>"


def test_the_page_and_the_report_lead_with_the_verdict_and_show_what_changed(site, page, complaints, tmp_path):
    job = synthetic_job(trials=3)
    report = job.report
    report.verdict, report.goal_met = "missed", False
    report.parts, report.changed = fake_parts([MARKUP], others=1000), fake_changes(MARKUP)
    report.changed.examples[0].picture = "https://example.invalid/tracker.png"
    (tmp_path / "report.html").write_text(render_report(report, job.preparation, job.trials, job.name), "utf-8")
    page.set_viewport_size({"width": 390, "height": 800})

    for address in (f"{site.url}/jobs/{job.store(site.settings)}", (tmp_path / "report.html").as_uri()):
        page.goto(address)
        headline = page.locator(".headline").text_content()
        assert headline.startswith("Goal missed: ") and headline.endswith(f"Pruning harms {MARKUP}")
        rows = page.locator("#parts tbody tr")
        expect(rows).to_have_count(10)
        expect(rows.first).to_contain_text(f"{MARKUP} Harmed")
        dense, pruned = (bar.bounding_box()["width"] for bar in rows.first.locator(".meter i").all())
        assert pruned / dense == pytest.approx(65 / 92, abs=0.01)
        expect(page.locator("#changed tbody tr").first).to_contain_text(MARKUP)
        assert [picture.evaluate("each => each.naturalWidth") for picture in page.locator("main img").all()] == [8]
        assert page.locator("#changed a").get_attribute("href").endswith("changed.csv")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
