"""Each verdict on the command line, over REST and in Python."""

import csv
import json
import re
from pathlib import Path

import pytest

import prunery
from prunery._results import read_result
from service.cli.summaries import print_report
from tests.service.client import Api
from tests.service.fake_engine import Script
from tests.service.fake_engine.parts import fake_parts
from tests.service.servers import wait_for
from tests.service.synthetic import synthetic_job

RUN = ("run", "model.pt2", "--data", "data.npz", "--out", "out", "--trials", 1, "--no-fine-tune")
HARMED = "Harmed: =class 7: recall 92.00 to 65.00, a drop of 27.00 (19.00 to 35.00) on 312 samples."


def table(api, job_id, name):
    return list(csv.DictReader(api.get(f"/jobs/{job_id}/{name}").raise_for_status().text.splitlines()))


@pytest.mark.parametrize(
    ("script", "goal", "verdict", "code", "lines"),
    [
        ({}, ("--max-drop", 9), "met", 0, ["Goal met."]),
        ({"harms": ["=class 7"]}, ("--max-drop", 9), "missed", 3, [HARMED, "Goal missed; pruning harms =class 7."]),
        ({"is_unsettled": True}, ("--max-drop", 9), "unsettled", 4, ["Goal unsettled; about 2,300 test samples would"]),
        ({}, (), None, 0, ["Worst part: class rare: recall 92.00 to 59.00", "Changed answers: 41."]),
    ],
    ids=["met", "missed", "unsettled", "no goal"],
)
def test_a_job_has_one_verdict_everywhere(cli, folder, fake_server, script, goal, verdict, code, lines):
    (folder / "model.pt2").write_text(Script(**script).model_dump_json())
    ran = cli(*RUN, *goal, "--server", fake_server)
    assert ran.code == code and all(line in ran.out for line in lines), ran.out
    assert ("Goal" in ran.out) == bool(verdict) and (folder / "out" / "changed.csv").exists()
    job_id, names = re.search(r"Job (\w+)", ran.err)[1], [part.name for part in fake_parts(script.get("harms", []))]
    assert cli("download", job_id, "--wait", "--out", "again", "--server", fake_server).code == code

    with prunery.Client(fake_server) as client:
        job, result = client.job(job_id), read_result(Path("out"))
    assert (job.verdict, result.verdict) == (verdict, verdict)
    assert job.state["goal_met"] is result.goal_met is (verdict == "met")
    assert job.parts == result.parts and [part.name for part in job.parts] == names
    assert re.findall(r"goal (\w+)", repr(result)) == [verdict] * bool(verdict)
    assert ("harmed: =class 7" if "harms" in script else "worst part: class rare") in result._repr_html_()

    with Api(fake_server) as api:
        [listed] = api.get("/jobs", params={"q": job_id}).json()["items"]
        event = json.loads(re.search(r"event: job\ndata: (.*)", api.get(f"/jobs/{job_id}/events").text)[1])
        [row], parts = table(api, job_id, "trials.csv"), table(api, job_id, "parts.csv")
    for brief in (listed, event):
        assert (brief["verdict"], len(brief["parts"]), brief["best"]["changed"]) == (verdict, 10, None)
        assert brief["parts"][0]["harmed"] == ("harms" in script)
    assert (row["verdict"], row["goal_met"]) == ((verdict, str(verdict == "met")) if verdict else ("", ""))
    assert row["harmed"] == "'=class 7" * ("harms" in script)
    assert [part["name"] for part in parts] == [re.sub("^=", "'=", name) for name in names]
    assert (parts[0]["drop_low"], parts[0]["drop_high"]) == ("-27.0", "93.0")


def test_a_cancelled_job_claims_no_verified_verdict(cli, fake_server):
    with Api(fake_server) as api:
        job_id = api.submit(Script(hang=[1]), trials=2, goal={"macs": 0.9})
        wait_for(lambda: api.job(job_id)["best"])
        job = api.post(f"/jobs/{job_id}/cancel").json()
        assert {row["verdict"] for row in table(api, job_id, "trials.csv")} == {""}
    assert (job["verdict"], job["goal_met"], job["best"]["goal_met"]) == (None, None, True)
    ran = cli("download", job_id, "--wait", "--out", "out", "--server", fake_server)
    assert ran.code == 1 and "Goal met on the validation data." in ran.out
    assert "not verified, goal met on the validation data" in repr(read_result(Path("out")))


def test_a_report_without_a_job_prints_and_a_thousand_harmed_parts_take_a_few_lines(capsys):
    parts = fake_parts([f"class h{index}" for index in range(1000)])
    print_report(synthetic_job().report.model_copy(update={"trial": None, "verdict": "missed", "parts": parts}))
    out = capsys.readouterr().out
    assert out.count("Harmed: class h") == 10 and "Harmed: 990 more" in out and "None" not in out
    assert "Goal missed; pruning harms class h0 and other parts." in out


@pytest.mark.parametrize(
    ("goal", "goal_met", "verdict"),
    [({"macs": 0.5}, True, "met"), ({"max_drop": 0}, False, "missed"), ({}, True, None)],
)
def test_a_folder_whose_report_has_no_verdict_gets_one(tmp_path, goal, goal_met, verdict):
    stored = synthetic_job().report.model_dump(exclude={"verdict", "parts", "changed"})
    stored |= {"goal_met": goal_met, "spec": {"goal": {"speedup": None} | goal}}
    (tmp_path / "report.json").write_text(json.dumps(stored))
    result = read_result(tmp_path)
    assert (result.verdict, result.goal_met, result.parts) == (verdict, verdict == "met", [])
