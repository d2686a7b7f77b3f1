from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.service.client import checked, refusal
from tests.service.fake_engine import Script
from tests.service.servers import wait_for

BEST_FILES = {
    "model.pt2",
    "model.onnx",
    "weights.safetensors",
    "recipe.json",
    "report.json",
    "report.html",
    "changed.csv",
}


def test_a_job_runs_to_a_verified_result(api):
    job = api.ended(api.submit(trials=8, goal={"macs": 0.6}))

    assert (job["status"], job["goal_met"], job["error"]) == ("succeeded", True, None)
    assert job["best"]["verified"]
    assert job["best"] == api.read(f"/jobs/{job['id']}/best/report.json")
    assert {file["name"] for file in job["files"]} == BEST_FILES
    assert job["progress"] == {"trials_finished": 8, "trials_started": 8, "fraction": 1, "seconds_left": None}
    assert "space" not in job["preparation"]
    assert "Prepared on cpu." in api.log(job["id"])
    trials = api.trials(job["id"], "succeeded")
    assert [trial["number"] for trial in trials] == list(range(8))
    assert [result["fine_tuned"] for result in trials[job["best"]["trial"]]["results"]] == [False, True]
    assert [trial["origin"] for trial in trials] == ["allocated", "uniform", *["optuna"] * 6]
    assert sum(trial["fine_tuned"] for trial in trials) == 1
    assert api.check_files(job["id"]) > len(BEST_FILES)

    assert [bool(trial["files"]) for trial in trials] == [trial["on_front"] or trial["fine_tuned"] for trial in trials]
    off_front = next(trial["number"] for trial in trials if not trial["on_front"] and not trial["fine_tuned"])
    refusal(api.get(f"/jobs/{job['id']}/trials/{off_front}/model.pt2"), 409, "no_result")
    refusal(api.get(f"/jobs/{job['id']}/best/prunery.db"), 404, "not_found")
    refusal(api.get(f"/jobs/{job['id']}/trials/8"), 404, "not_found")


def test_a_missed_goal_still_succeeds(api):
    job = api.ended(api.submit(trials=1, goal={"macs": 0.01}))
    assert (job["status"], job["goal_met"]) == ("succeeded", False)


def test_minutes_end_a_job(api):
    job = api.ended(api.submit(budget={"minutes": 0.01}))
    assert job["status"] == "succeeded"
    assert job["elapsed_seconds"] >= 0.6


def test_bad_input_fails_the_job_before_any_trial(api):
    job = api.ended(api.submit(Script(refuse_data=True)))

    assert job["status"] == "failed"
    detail = "data.npz does not fit the model."
    assert job["error"] == {
        "code": "wrong_shape",
        "detail": detail,
        "remedy": "Resize the data, or give --size.",
        "kind": "input",
    }
    assert api.trials(job["id"]) == []
    refusal(api.get(f"/jobs/{job['id']}/best/model.pt2"), 409, "no_result")
    refusal(api.post(f"/jobs/{job['id']}/extend", json={"trials": 1}), 409, "job_failed")


def test_a_job_fails_with_the_upload_that_it_names(api):
    blocker = api.submit(Script(hang=[0]))
    wait_for(lambda: api.trials(blocker, "running"))
    request = api.request_for() | {"model": api.upload("model", b"a pickle", "old.pth")}
    job_id = checked(api.post("/jobs", json=request), 202)["id"]
    api.delete(f"/jobs/{blocker}")

    assert api.ended(job_id)["error"]["detail"] == "old.pth is not a model."
    assert refusal(api.post("/jobs", json=request), 422, "not_a_model")["errors"][0]["field"] == "model"


def test_misbehaving_trials_fail_alone(api):
    job = api.ended(api.submit(Script(crash=[1], hog=[2], diverge=[3]), trials=5))

    assert job["status"] == "succeeded"
    trials = api.trials(job["id"])
    codes = [trial["error"] and trial["error"]["code"] for trial in trials]
    assert codes == [None, "compute_crashed", "memory_limit", None, None]
    assert [point["loss"] for point in trials[3]["curve"]] == [None]
    assert job["best"]["trial"] != 3


def test_a_job_whose_every_trial_fails_says_why(api):
    job = api.ended(api.submit(Script(crash=[0]), trials=1))
    assert (job["status"], job["error"]["code"], job["error"]["kind"]) == ("failed", "compute_crashed", "server")


def test_cancel_frees_the_worker_and_keeps_the_best(api):
    job_id = api.submit(Script(hang=[2]), trials=5)
    wait_for(lambda: [trial["number"] for trial in api.trials(job_id, "running")] == [2])
    assert api.workers()[0]["activity"] == "Trial 2"
    waiting = api.upload("dataset", b"behind the trial that hangs")

    job = checked(api.post(f"/jobs/{job_id}/cancel"))
    assert api.analysed("dataset", waiting)["status"] == "ready"

    assert job["status"] == "cancelled"
    assert not job["best"]["verified"]
    assert [trial["status"] for trial in api.trials(job_id)] == ["succeeded", "succeeded", "cancelled"]
    assert api.check_files(job_id)
    assert checked(api.post(f"/jobs/{job_id}/cancel")) == job


def test_extend_takes_an_ended_job_up_again(api):
    job_id = api.ended(api.submit(trials=2))["id"]
    before = api.trials(job_id)

    assert checked(api.post(f"/jobs/{job_id}/extend", json={"trials": 3}), 202)["spec"]["budget"]["trials"] == 5
    job = api.ended(job_id)
    assert job["status"] == "succeeded"
    assert job["best"]["verified"]
    after = api.trials(job_id, "succeeded")
    assert len(after) == 5
    assert [trial["results"][0] for trial in after[:2]] == [trial["results"][0] for trial in before]
    assert api.check_files(job_id)


def test_extend_raises_the_limits_of_a_running_job(api):
    job_id = api.submit(Script(hang=[0]), trials=2)
    extend = f"/jobs/{job_id}/extend"

    assert checked(api.post(extend, json={"trials": 3}), 202)["spec"]["budget"] == {"trials": 5, "minutes": None}
    refusal(api.post(extend, json={"minutes": 3}), 409, "no_such_limit")
    refusal(api.post(extend, json={"trials": 10_000}), 422, "budget_too_large")
    refusal(api.post(extend, json={}), 422, "invalid_request")


def test_an_idempotency_key_makes_one_job(api):
    request, headers = api.request_for(trials=1), {"Idempotency-Key": "nightly 7"}
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: api.post("/jobs", json=request, headers=headers), range(8)))

    assert len({checked(answer, 202)["id"] for answer in answers}) == 1
    refusal(api.post("/jobs", json=request | {"seed": 1}, headers=headers), 409, "idempotency_conflict")


@pytest.mark.parametrize(
    ("change", "code", "field", "words"),
    [
        ({"goal": {"macs": 50}}, "invalid_request", "goal.macs", "Did you mean 0.5?"),
        ({"goal": {"speedpu": 2}}, "invalid_request", "goal", "Did you mean 'speedup'?"),
        ({"budget": {"trials": 10**6}}, "invalid_request", "budget.trials", "10000"),
        ({"model": "/etc/passwd"}, "invalid_request", "model", "pattern"),
        ({"dataset": "nothing"}, "unknown_dataset", "dataset", "'nothing'"),
    ],
)
def test_a_malformed_job_is_refused_by_field(api, change, code, field, words):
    problem = refusal(api.post("/jobs", json=api.request_for() | change), 422, code)
    assert problem["errors"][0]["field"] == field
    assert words in problem["detail"]


def test_lists_page_and_filter(api):
    request = api.request_for(trials=3, device="absent")
    names = ["100% <b>paged</b>", "100 paged", "=paged"]
    ids = [checked(api.post("/jobs", json=request | {"name": name}), 202)["id"] for name in names]
    api.post(f"/jobs/{ids[1]}/cancel")

    first = api.read("/jobs", q="PAGED", limit=2)
    second = api.read("/jobs", q="PAGED", limit=2, cursor=first["next"])
    assert [job["name"] for job in first["items"] + second["items"]] == names[::-1]
    assert second["next"] is None
    assert [job["id"] for job in api.read("/jobs", q="0%")["items"]] == [ids[0]]
    assert [job["id"] for job in api.read("/jobs", model=request["model"], status="cancelled")["items"]] == [ids[1]]


def test_trials_and_the_log_page(api):
    job_id = api.ended(api.submit(trials=3))["id"]

    first = api.read(f"/jobs/{job_id}/trials", limit=2)
    rest = api.read(f"/jobs/{job_id}/trials", cursor=first["next"], detail=False)
    assert [(trial["number"], len(trial["ratios"])) for trial in first["items"] + rest["items"]] == [
        (0, 3),
        (1, 3),
        (2, 0),
    ]
    first = api.read(f"/jobs/{job_id}/log", limit=2)
    rest = api.read(f"/jobs/{job_id}/log", cursor=first["next"])
    assert [line["text"] for line in first["items"] + rest["items"]] == api.log(job_id)


def test_events_follow_a_job_and_resume(api):
    job_id = api.submit(trials=4)
    live = list(api.events(job_id))

    assert live[0]["event"] == "job"
    assert live[-1] == {"event": "end", "data": {"status": "succeeded"}, "": ""}
    assert [event["data"]["text"] for event in live if event["event"] == "log"] == api.log(job_id)
    latest = {event["data"]["number"]: event["data"]["metric"] for event in live if event["event"] == "trial"}
    assert latest == {trial["number"]: trial["metric"] for trial in api.trials(job_id)}

    ids = [event["id"] for event in api.events(job_id) if "id" in event]
    resumed = [event["id"] for event in api.events(job_id, headers={"Last-Event-ID": ids[2]}) if "id" in event]
    assert resumed == ids[3:]
    assert [event["event"] for event in api.events(job_id, params={"after": "now"})] == ["job", "end"]


def test_a_small_job_is_not_starved_and_its_clock_leaves_out_queueing(api):
    large = api.submit(Script(seconds=0.7), trials=1000)
    wait_for(lambda: api.trials(large, "succeeded"))
    small = api.ended(api.submit(trials=1, fine_tune=False))

    assert small["status"] == "succeeded"
    submitted, ended = (datetime.fromisoformat(small[name]) for name in ("created_at", "finished_at"))
    ends = [datetime.fromisoformat(trial["finished_at"]) for trial in api.trials(large, "succeeded")]
    assert sum(submitted < end < ended for end in ends) < 9
    lasted = ended - datetime.fromisoformat(small["started_at"])
    assert small["elapsed_seconds"] < lasted.total_seconds() - 0.7


def test_metrics_count_jobs_workers_and_requests(api):
    api.submit(device="absent")
    wait_for(api.workers)
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(api.get(f"{api.root}/metrics").text)
        for sample in family.samples
    }
    assert samples["prunery_jobs", "queued"] == 1
    assert samples["prunery_workers", "cpu"] == 1
    assert samples["prunery_requests_total", "POST", "submit_job", "202"] >= 1


def test_the_name_filter_folds_case_beyond_ascii_and_takes_no_pattern(api):
    job = api.submit(name="Übung [1] 50%", device="absent")
    assert [found["id"] for found in api.read("/jobs", q="üBUNG [1] 50%")["items"]] == [job]
    assert api.read("/jobs", q="ü.ung")["items"] == []
