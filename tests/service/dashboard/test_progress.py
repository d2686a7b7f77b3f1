"""A job under way, and what is downloaded from its page, in Chromium."""

import csv
import re

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage
from playwright.sync_api import expect

from service.cli.summaries import print_jobs, print_report
from service.reporting.html_report import render_report
from service.schemas import JobSummary
from tests.service.fake_engine import Script
from tests.service.servers import wait_for
from tests.service.synthetic import synthetic_job

pytestmark = pytest.mark.usefixtures("without_plots")


def downloaded(page, link):
    with page.expect_download() as download:
        page.get_by_role("link", name=link, exact=True).click()
    return download.value.path()


def csv_rows(page):
    return list(csv.DictReader(downloaded(page, "CSV").read_text().splitlines()))


def study_of(page):
    storage = JournalStorage(JournalFileBackend(str(downloaded(page, "Optuna study"))))
    return optuna.load_study(study_name=None, storage=storage)


def test_time_left_counts_the_fine_tune_and_a_cancelled_trial_keeps_its_number(site, api, page, complaints):
    job = api.submit(Script(hang=[6], tuning_seconds=20), budget={"trials": 8, "minutes": 1}, goal={"macs": 0.6})
    wait_for(lambda: [trial["number"] for trial in api.trials(job, "running")] == [6])
    page.goto(f"{site.url}/jobs/{job}")
    used, left = map(float, re.findall(r"([\d.]+) s", page.locator("#clock").inner_text()))
    # The two trials to come take no time, and the fine-tunes 27 s.
    assert left > 15 and used + left < 55
    api.post(f"/jobs/{job}/cancel").raise_for_status()
    expect(page.locator("#plots")).to_contain_text("6 trials in")

    api.post(f"/jobs/{job}/extend", json={"trials": 1}).raise_for_status()
    wait_for(lambda: 7 in [trial["number"] for trial in api.trials(job, "succeeded")])
    api.post(f"/jobs/{job}/cancel").raise_for_status()
    assert [(each.number, each.user_attrs["number"], each.state.name) for each in study_of(page).trials[5:8]] == [
        (5, 5, "COMPLETE"),
        (6, 6, "FAIL"),
        (7, 7, "COMPLETE"),
    ]


def test_a_fine_tune_in_slices_is_one_trial_that_improves(site, api, page, complaints):
    job = api.submit(Script(tuning_seconds=600), trials=1, goal={"macs": 0.6})
    wait_for(lambda: any(", train," in line for line in api.log(job)))
    page.goto(f"{site.url}/jobs/{job}")
    row = page.locator("#trials tbody tr")
    expect(page.locator("#stage")).to_have_text("Fine-tuning trial 0 · 1 trial finished")
    expect(row.locator("td").first).to_contain_text("Fine-tuning")
    expect(page.locator(".headline")).to_contain_text("Goal met on the validation data")
    behind = api.submit(trials=1)
    waiting = page.context.new_page()
    waiting.goto(site.url)
    expect(waiting.locator("#listing tbody tr").first).to_contain_text("Waiting for its turn")
    waiting.close()
    api.delete(f"/jobs/{behind}")

    # Cancelling ends the first slice early, and extending adds a second.
    metrics = [api.trials(job)[0]["metric"]]
    for action, body in (("cancel", None), ("extend", {"minutes": 0.05})):
        api.post(f"/jobs/{job}/{action}", json=body).raise_for_status()
        metrics.append(api.ended(job)["best"]["pruned"]["metric"])
        page.reload()
        expect(row).to_contain_text([re.compile(rf"Succeeded\s+Fine-tuned.*{metrics[-1]:.2f}", re.S)])
    assert metrics[0] < metrics[1] < metrics[2]
    drawn = page.evaluate("JSON.parse(document.getElementById('plot-data').textContent)")
    assert [point["metric"] for point in drawn["tradeoff"]["points"]] == metrics[-1:]
    assert [point["record"] for point in drawn["history"]["points"]] == metrics
    assert [float(each["metric"]) for each in csv_rows(page)] == metrics[-1:]
    assert [trial.values[0] for trial in study_of(page).trials] == metrics[-1:]
    page.get_by_role("link", name="Trial 0").click()
    [curve] = page.evaluate("JSON.parse(document.getElementById('plot-data').textContent)")
    assert curve["steps"] == [1, 2]


def test_every_export_marks_one_winner_with_one_verdict(site, api, page, complaints, tmp_path, capsys):
    job = synthetic_job()
    winner, report = job.trials[job.report.trial], job.report
    winner.goal_met = winner.on_front = False
    report.pruned.metric, report.drop, report.conclusive, report.samples_to_settle = 91.25, 0.75, False, 2300
    report.verdict, report.goal_met = "unsettled", False
    job_id = job.store(site.settings)
    page.goto(f"{site.url}/jobs/{job_id}")
    verdict = "unsettled; about 2,300 test samples would settle it"
    expected = {"number": winner.number, "goal_met": False, "goal_judged_on": "test", "verdict": "unsettled"}
    expected |= {"scored_on": "validation", "dense_metric": 92.0, "test_metric": 91.25, "test_drop": 0.75}
    expected |= {"conclusive": False, "samples_to_settle": 2300}

    rows = csv_rows(page)
    [row] = (row for row in rows if row["best"] == "True")
    assert {name: row[name] for name in expected} == {name: str(value) for name, value in expected.items()}
    assert {(other["goal_judged_on"], other["test_metric"]) for other in rows if other != row} == {("validation", "")}

    study = study_of(page)
    [attributes] = (trial.user_attrs for trial in study.trials if trial.user_attrs["best"])
    assert {name: attributes[name] for name in expected} == expected
    assert (study.user_attrs["best"]["trial"], study.user_attrs["dense"]["metric"]) == (winner.number, 92)

    (tmp_path / "report.html").write_text(render_report(report, job.preparation, job.trials, job.name))
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".headline")).to_contain_text(re.compile("^Goal unsettled: .* About 2,300 test samples"))
    expect(page.locator(".tiles")).to_contain_text("91.25dense 92.00; test data")
    expect(page.get_by_role("rowheader", name=re.compile("Dense|best"))).to_have_text(
        ["Dense", f"Trial {winner.number} ★ best"]
    )

    print_report(report, tmp_path)
    print_jobs([JobSummary.model_validate(api.job(job_id))])
    assert re.search(rf"Goal {verdict}\..*succeeded, goal {verdict} .*x +test ", capsys.readouterr().out, re.S)


def test_the_list_of_the_cli_says_what_a_job_waits_for(api, capsys):
    job = api.submit(device="no such device")
    print_jobs([JobSummary.model_validate(api.job(job))])
    assert f"{job}: Waiting for a worker whose device is no such device" in capsys.readouterr().out
    api.delete(f"/jobs/{job}")
