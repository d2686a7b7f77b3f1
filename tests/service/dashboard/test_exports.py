"""What can be taken away, and pages as plain HTTP."""

import csv
import io

import httpx
import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from service.reporting.studies import MIN_TRIALS, importances
from tests.service.client import refusal
from tests.service.synthetic import synthetic_int8_job, synthetic_job

FORMULA = '=HYPERLINK("x","<b>")'


def csv_rows(api, job_id):
    return list(csv.DictReader(io.StringIO(api.get(f"/jobs/{job_id}/trials.csv").text)))


def exported_study(api, job_id, folder):
    path = folder / "study.log"
    path.write_bytes(api.get(f"/jobs/{job_id}/study.log").raise_for_status().content)
    return optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(str(path))))


def test_the_csv_has_every_ratio_and_no_formula(site, api):
    job = synthetic_job(FORMULA)
    job.trials[1].drop = -0.25
    response = api.get(f"/jobs/{job.store(site.settings)}/trials.csv")
    assert response.headers["content-disposition"] == 'attachment; filename="trials.csv"'
    rows = list(csv.DictReader(io.StringIO(response.text)))
    for row, trial in zip(rows, job.trials, strict=True):
        assert float(row["metric"]) == trial.metric
        assert {name: float(row[f"ratio:{name}"]) for name in trial.ratios} == trial.ratios
    assert (rows[4]["job"], rows[4]["dropped"]) == (f"'{FORMULA}", f"'{FORMULA}.block")
    assert rows[1]["drop"] == "-0.25"
    assert not any(cell.startswith("=") for row in rows for cell in (*row, *row.values()))


def test_the_csv_has_precision_scale_and_size_only_where_the_job_does(site, api):
    def rows(job):
        return csv_rows(api, job.store(site.settings))

    job, columns = synthetic_int8_job(), ("precision", "scale", "size_mb", "latency_predicted")
    assert [[row[name] for name in columns] for row in rows(job)[:2]] == [
        ["float", "1.0", "", "True"],
        ["static", "0.75", str(job.trials[1].size_mb), "False"],
    ]
    assert rows(synthetic_job())[0].keys().isdisjoint(columns)


def test_optuna_opens_the_study(site, api, tmp_path):
    job = synthetic_job("exported")
    job.trials[0].metric = float("nan")
    study = exported_study(api, job.store(site.settings), tmp_path)
    assert (study.study_name, study.metric_names) == ("exported", ["accuracy", "speedup"])
    assert [(trial.params, trial.values) for trial in study.trials] == [
        (trial.ratios, [trial.metric, trial.speedup] if trial.number else None) for trial in job.trials
    ]


def test_there_is_no_study_before_the_search(api):
    job = api.submit(device="no such device")
    refusal(api.get(f"/jobs/{job}/study.log"), 409, "no_result")
    assert len(api.get(f"/jobs/{job}/trials.csv").text.splitlines()) == 1
    api.delete(f"/jobs/{job}")


def test_importances_find_the_group_that_decides():
    job = synthetic_job("g", trials=80)
    for trial in job.trials:
        trial.fine_tuned, trial.metric, trial.speedup = False, 92 - trial.ratios["g.2"], 2
    scores = importances(job.spec, job.preparation, job.trials)
    assert max(scores, key=scores.get) == "g.2"
    assert sum(scores.values()) == pytest.approx(1)
    assert importances(job.spec, job.preparation, job.trials[: MIN_TRIALS - 1]) == {}


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/nope", 404),
        ("/jobs/{job}/nope", 404),
        ("/jobs/nosuchjob", 404),
        ("/new?from=nosuchjob", 404),
        ("/jobs/{job}/trials/999", 404),
        ("/jobs/{job}/trials/0?against=999", 404),
        ("/jobs/{job}/trials/first", 422),
        ("/jobs/{job}?page=last", 422),
        ("/?status=sleeping", 422),
    ],
)
def test_a_wrong_address_gets_a_page_and_not_json(site, path, status):
    response = httpx.get(site.url + path.format(job=synthetic_job().store(site.settings)), trust_env=False)
    assert response.status_code == status
    assert "See all jobs" in response.text


def test_the_api_answers_a_wrong_address_in_json(api):
    refusal(api.get("/nope"), 404, "not_found")
