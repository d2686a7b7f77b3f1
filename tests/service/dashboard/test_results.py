"""What the pages say of a result and of a model, in Chromium."""

import re
from unicodedata import normalize

import pytest
from playwright.sync_api import expect

from pruning.options import CutOptions
from search.spec import Goal
from tests.service.synthetic import synthetic_job

pytestmark = pytest.mark.usefixtures("without_plots")


def figures(page, label):
    return page.locator("#figures tbody tr", has=page.get_by_role("rowheader", name=label, exact=True)).locator("td")


def test_the_verified_verdict_shows_everywhere_and_each_figure_names_its_data(site, page, complaints):
    job = synthetic_job("one verdict", trials=10)
    winner, report = job.trials[job.report.trial], job.report
    winner.goal_met, winner.drop = False, 8.0
    report.verdict, report.goal_met = "unsettled", False
    report.drop, report.conclusive, report.samples_to_settle = 2.0, False, 2300
    url = f"{site.url}/jobs/{job.store(site.settings)}"
    verdict = r"Goal unsettled: .*2\.0 points lost;? [Aa]bout 2,300 test samples would settle it"

    page.goto(url)
    expect(page.locator(".headline")).to_contain_text(re.compile(verdict))
    expect(page.locator("#trials tbody tr", has_text="Best").locator("td").last).to_have_text(
        "Unsettledon the test data"
    )
    expect(page.locator("#gap")).to_contain_text("8.0 points lost on 1,000 validation samples, against 2.0 points lost")
    expect(page.locator("#result .tiles")).to_contain_text("test data")
    for heading in ("The trade-off", "Progress", "Trials"):
        expect(page.locator(f"h2:has-text('{heading}') + small")).to_contain_text("On the validation data")
    page.goto(f"{url}/trials/{winner.number}")
    expect(figures(page, "Goal").last).to_contain_text("Unsettled")
    page.goto(f"{site.url}/?q=one verdict")
    expect(page.locator("#listing tbody")).to_contain_text(re.compile(f"{verdict}Verified on the test data"))


def test_the_pages_say_why_the_search_chose_its_winner(site, api, page, complaints):
    job = api.ended(api.submit(trials=6, goal={"macs": 0.6}, fine_tune=False))
    winner, rival, *_ = sorted((t for t in api.trials(job["id"]) if t["goal_met"]), key=lambda t: t["divergence"])
    own, other = (f"{trial['divergence']:#.3g}" for trial in (winner, rival))
    url = f"{site.url}/jobs/{job['id']}"
    for address in (f"{url}/trials/{job['best']['trial']}", url):
        page.goto(address)
        expect(page.locator("#why")).to_contain_text("the lowest divergence from the dense model")
        expect(page.locator("#why")).to_contain_text(
            f"Trial {winner['number']} has {own}; trial {rival['number']} has {other}."
        )
    expect(page.locator("#trials tbody tr", has_text="Best")).to_contain_text(own)
    expect(page.locator("#gap")).to_have_count(0)


def test_the_downloads_of_two_compared_trials_have_different_names(site, api, page, complaints):
    job = api.ended(api.submit(trials=3, fine_tune=False))["id"]
    kept = [trial["number"] for trial in api.trials(job) if trial["files"]][:2]
    page.goto(f"{site.url}/jobs/{job}/trials/{kept[0]}?against={kept[1]}")
    for number, link in zip(kept, page.locator("a[download]", has_text="model.pt2").all(), strict=True):
        with page.expect_download() as download:
            link.click()
        assert download.value.suggested_filename == f"trial-{number}-model.pt2"


def test_a_latency_stands_beside_the_dense_one_that_it_was_timed_with(site, page, complaints):
    job = synthetic_job(trials=2)
    trial = job.trials[1]
    trial.latency_ms, trial.speedup, trial.timing.dense_latency_ms = 22.7, 1.52, 34.5
    page.goto(f"{site.url}/jobs/{job.store(site.settings)}/trials/1?against=0")
    expect(figures(page, "Latency").first.locator("div")).to_have_text(
        ["34.50 msbeside trial 1", "2.00 msbeside trial 0"]
    )


def test_the_model_page_of_an_unstructured_job_shows_weights_and_counts_non_zero_ones(site, page, complaints):
    job = synthetic_job("fc", trials=1, groups=3)
    job.spec.goal, job.spec.cuts = Goal(params=0.2), CutOptions(sparsity="unstructured", keep=["fc.2"])
    job.report.spec = job.spec.model_dump()
    job.trials[0].widths = {"fc.0": 9000, "fc.1": 45_000}
    url = f"{site.url}/jobs/{job.store(site.settings)}"
    page.goto(f"{url}/model")
    groups, locks = (page.locator("section", has=page.get_by_role("heading", name=n)) for n in ("Groups", "locked"))
    expect(groups.locator("tbody tr > :nth-child(-n+2)")).to_have_text(["fc.0", "90000", "fc.1", "90000"])
    expect(locks.locator("tbody tr")).to_contain_text(["the job's options keep fc.2 whole"])
    expect(locks.locator("tbody tr")).to_have_count(1)
    page.goto(f"{url}/trials/0")
    expect(page.locator(".widths td")).to_have_text(["9 k of 90 k", "45 k of 90 k", "90 k of 90 k"])
    expect(figures(page, "Non-zero parameters")).to_have_count(2)
    page.goto(url)
    for part in ("#result", "#trials thead"):
        expect(page.locator(part)).to_contain_text("Non-zero parameters")


def test_the_model_page_follows_keep_before_the_job_is_prepared(site, api, page, complaints):
    job = api.job(api.submit(device="no such device", cuts={"keep": ["layer1"]}))
    api.analysed("model", job["model"])
    page.goto(f"{site.url}/jobs/{job['id']}/model")
    groups = page.locator("section", has=page.get_by_role("heading", name="Groups"))
    expect(groups.locator("tbody th")).to_have_text(["layer0", "layer2"])
    expect(page.locator("main")).to_contain_text("the job's options keep layer1 whole")
    api.delete(f"/jobs/{job['id']}")


def test_the_filter_ignores_case_and_how_an_accent_is_stored(site, page, complaints):
    for name in ("Übung (1)", normalize("NFD", "ÜBUNG (2)"), "Ubung (3)"):
        synthetic_job(name, trials=1).store(site.settings)
    page.goto(site.url)
    page.get_by_label("Filter by name").fill("übung (")
    expect(page.locator("#count")).to_have_text("2 jobs")
    expect(page.locator("#listing tbody strong")).to_contain_text(["(2)", "(1)"])


def test_the_log_pages_both_ways_and_a_wrong_address_is_a_page(site, page):
    job = synthetic_job(trials=1).store(site.settings)
    page.goto(f"{site.url}/jobs/{job}/log?cursor=1")
    page.get_by_role("link", name="Earlier lines").click()
    expect(page.locator("main")).to_contain_text("Preparing made up")
    assert page.goto(f"{site.url}/nope").status == 404
    expect(page.get_by_role("link", name="See all jobs")).to_be_visible()


def test_importances_do_not_credit_a_group_with_what_fine_tuning_gained(site, page, complaints):
    job = synthetic_job("g", trials=80)
    for trial in job.trials:
        repaired = trial.results[0]
        repaired.metric, repaired.speedup, trial.speedup = 80 - trial.ratios["g.2"], 2, 2
        trial.fine_tuned = trial.ratios["g.3"] < 0.1
        trial.metric = 91 if trial.fine_tuned else repaired.metric
    page.goto(f"{site.url}/jobs/{job.store(site.settings)}")
    expect(page.locator("#importances tbody th").first).to_have_text("g.2")
