"""The form can say all that a request can, and a job has one best trial wherever one looks."""

import csv
import io
import json
import random

import pytest
from playwright.sync_api import expect

from pruning.options import Options
from service.reporting.spec_flags import SPEC_FIELDS
from service.schemas import JobRequest
from tests.service.fake_engine import Script
from tests.service.servers import wait_for

pytestmark = pytest.mark.usefixtures("without_plots")

# What is typed, and what the job must then have. Fields that exclude each other are spread over the requests.
FIRST = {
    "goal.speedup": ("3", 3),
    "goal.size_mb": ("0.3", 0.3),
    "goal.max_drop": ("0,5", 0.5),
    "budget.trials": ("2", 2),
    "budget.minutes": ("1.5", 1.5),
    "seed": ("7", 7),
    "name": ("It's <b>mine</b>", "It's <b>mine</b>"),
    "device": ("absent", "absent"),
    "timed_on": ("pi", "pi"),
    "fine_tune": (False, False),
    "precision": ("int8", "int8"),
    "latency.runtime": ("openvino", "openvino"),
    "latency.batch": ("4", 4),
    "latency.threads": ("2", 2),
    "cuts.criterion": ("l1", "l1"),
    "cuts.keep": ("a.*\nb", ["a.*", "b"]),
    "cuts.keep_operators": ("linear", ["linear"]),
    "cuts.max_ratio": ("c=d = 0.5\ne=1", {"c=d": 0.5, "e": 1}),
    "cuts.alignment": ("8", 8),
    "cuts.depth": (False, False),
    **dict.fromkeys(("cuts.rescale", "cuts.factorise", "cuts.trim_vocabulary"), (True, True)),
    "data.task": ("ranking", "ranking"),
    "data.output": ("logits", "logits"),
    "data.classes": ("present", "present"),
    "data.label_map": ("big cat=1\ndog=0", {"big cat": 1, "dog": 0}),
    "data.size": ("8x16", [8, 16]),
    "data.resize": ("pad", "pad"),
    "data.input_range": ("0, 255", [0, 255]),
    "data.mean": ("0.123456789012, 0.5", [0.123456789012, 0.5]),
    "data.std": ("0.25", [0.25]),
    "data.input_columns": ("Length, in cm\nWidth", ["Length, in cm", "Width"]),
    "data.label_column": ("Art", "Art"),
    "data.delimiter": ("tab", "\t"),
    "data.header": ("false", False),
    "data.skip_rows": ("0", 0),
    "data.decimal": (",", ","),
    "data.sheet": ("Blatt 2", "Blatt 2"),
    "data.encoding": ("cp1250", "cp1250"),
    "data.pixel_range": ("0 4095", [0, 4095]),
    "data.max_length": ("64", 64),
    "data.prefix": ("summarize: ", "summarize: "),
    "data.box_format": ("detr", "detr"),
}
REQUESTS = [
    FIRST,
    {"goal.latency_ms": ("5", 5), "latency.device": ("cuda", "cuda"), "latency.dtype": ("float16", "float16")},
    {
        "goal.macs": ("0.4", 0.4),
        "cuts.keep_code": (True, True),
        "cuts.stock": (True, True),
        "data.delimiter": (" ", " "),
    },
    {"goal.params": ("0.2", 0.2), "cuts.sparsity": ("unstructured", "unstructured")},
]


def fields_of(kind, prefix=""):
    for name, field in kind.model_fields.items():
        yield from fields_of(type(field.default), f"{name}.") if isinstance(field.default, Options) else [prefix + name]


def test_the_requests_below_and_the_flags_cover_the_whole_spec():
    fields = set(fields_of(JobRequest)) - {"model", "dataset", "validation", "test"}
    assert {path for request in REQUESTS for path in request} == fields == set(SPEC_FIELDS.values())


@pytest.mark.parametrize("typed", REQUESTS, ids=lambda typed: next(iter(typed)))
def test_each_field_can_be_set_and_survives_back_and_run_again(typed, site, api, page, complaints):
    def start():
        page.get_by_role("button", name="Start the job").click()
        page.wait_for_url("**/jobs/*")
        job = api.post(f"/jobs/{page.url.rpartition('/')[2]}/cancel").json()
        return job["spec"] | {name: job[name] for name in ("name", "device", "timed_on")}

    earlier = api.submit(trials=1, latency={"runtime": "onnxruntime"})
    page.goto(f"{site.url}/new?from={earlier}")
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    page.locator(f"[name=kind][value={next(iter(typed)).removeprefix('goal.')}]").check()
    for path, (text, _) in typed.items():
        control = page.locator(f'[id="{path}"]')
        is_select = control.evaluate("control => control.tagName") == "SELECT"
        (control.set_checked if isinstance(text, bool) else control.select_option if is_select else control.fill)(text)
    if "latency.device" in typed:
        expect(page.locator("#waiting")).to_contain_text(f"prunery worker --home {site.settings.home} --device cuda")
    sent = start()

    for path, (_, value) in typed.items():
        part, _, name = path.rpartition(".")
        assert (sent[part] if part else sent)[name] == value, path
    page.get_by_role("link", name="Run again").click()
    assert start() == sent
    page.go_back()
    assert start() == sent


def test_an_error_leads_to_the_field_that_mends_it(site, api, page, complaints):
    page.goto(f"{site.url}/jobs/{api.ended(api.submit(Script(refuse_data=True)))['id']}")
    page.get_by_role("link", name="Run again, and set size").click()
    expect(page.get_by_label("Image size")).to_be_focused()
    page.get_by_label("Task", exact=True).fill("rankng")
    page.get_by_role("button", name="Start the job").click()
    expect(page.locator('[id="data.task-error"]')).to_contain_text("Did you mean 'ranking'? The tasks are")
    assert "422" in complaints.pop()


@pytest.mark.parametrize("seed", [0, 1])
def test_the_page_the_download_and_the_exports_name_one_trial_with_one_set_of_figures(
    seed, site, api, page, complaints
):
    def press(opener, confirm, **fields):
        page.get_by_role("button", name=opener, exact=True).click()
        for label, text in fields.items():
            page.get_by_label(f"More {label}").fill(text)
        with page.expect_response(lambda response: response.request.method == "POST"):
            page.get_by_role("button", name=confirm).click()

    chance, script = random.Random(seed), Script(seconds=0.1, tuning_seconds=0.3, salt=f"best {seed}")
    job_id = searching = api.ended(api.submit(script, trials=2, goal={"macs": 0.5}, seed=seed))["id"]
    for action in chance.sample(["extend", "cancel", "cancel", "convert"], 4):
        page.goto(f"{site.url}/jobs/{searching}")
        job_id, started = searching, len(api.trials(searching))
        if action == "convert":
            press("Convert", "Convert the job")
            page.wait_for_url(lambda url: searching not in url)
            job_id = page.url.rpartition("/")[2]
        else:
            press("Extend", "Extend the job", trials="2" if action == "extend" else "500")
        if action == "cancel":
            wanted = started + chance.randint(3, 8)
            wait_for(lambda wanted=wanted: len(api.trials(searching, "succeeded")) >= wanted)
            press("Cancel", "Cancel the job")
        job = api.ended(job_id)

        report = api.get(f"/jobs/{job_id}/best/report.json").json()
        number, metric = report["trial"], report["pruned"]["metric"]
        [row] = [
            row
            for row in csv.DictReader(io.StringIO(api.get(f"/jobs/{job_id}/trials.csv").text))
            if row["best"] == "True"
        ]
        assert report["verified"] and job["best"] == report
        assert api.get(f"/jobs/{job_id}/trials/{number}/report.json").json()["pruned"]["metric"] == metric
        assert (int(row["number"]), float(row["metric"]), float(row["test_metric"])) == (number, metric, metric)
        page.goto(f"{site.url}/jobs/{job_id}")
        expect(page.locator("#result")).to_contain_text(f"Trial {number}, verified")
        expect(page.locator("#result")).to_contain_text(f"{metric:.2f}")
        assert json.loads(page.locator("#plot-data").text_content())["tradeoff"]["best"] == number
        models = {api.get(f"/jobs/{job_id}/{at}/model.pt2").text for at in ("best", f"trials/{number}")}
        assert models == {page.request.get(site.url + page.locator("#download").get_attribute("href")).text()}
