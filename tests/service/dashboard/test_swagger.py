"""The API page in Chromium. `complaints` fails a test on any blocked script, or any request to another host."""

import re

from playwright.sync_api import expect

from service import tokens
from tests.service.client import Api
from tests.service.servers import Server, fake_settings
from tests.service.synthetic import synthetic_job


def try_it_out(page, operation_id, **parameters):
    """Sends a request from the page, and returns the row that shows the response."""
    operation = page.locator(f".opblock[id$='-{operation_id}']")
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    for name, value in parameters.items():
        operation.get_by_placeholder(name, exact=True).fill(value)
    operation.get_by_role("button", name="Execute").click()
    return operation.locator(".live-responses-table tbody tr")


def test_every_operation_is_listed_and_can_be_tried(site, page, complaints):
    job_id = synthetic_job("tried out", trials=1).store(site.settings)
    with Api(site.url) as api:
        paths = api.read(f"{site.url}/openapi.json")["paths"]
    policy = page.goto(f"{site.url}/docs").headers["content-security-policy"]
    assert re.search(r"default-src 'self';.*; script-src 'self' 'sha256-\S+'$", policy)

    listed = page.locator(".opblock-summary-path")
    expect(listed).to_have_count(sum(map(len, paths.values())))
    assert set(listed.evaluate_all("all => all.map(each => each.dataset.path)")) == set(paths)
    expect(try_it_out(page, "get_job", job_id=job_id)).to_contain_text(re.compile(r'^200.*"tried out"', re.DOTALL))


def test_it_writes_with_a_login_or_with_a_bearer_token(page, complaints, tmp_path):
    settings = fake_settings(tmp_path, require_token=True)
    job_id = synthetic_job(trials=1).store(settings)
    with Server(settings, workers=0) as server:
        page.goto(f"{server.url}/docs")
        page.get_by_label("Token").fill(tokens.create_token(settings, "logged in"))
        page.get_by_label("Token").press("Enter")
        expect(try_it_out(page, "cancel_job", job_id=job_id).locator(".response-col_status")).to_have_text("200")

        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill(tokens.create_token(settings, "bearer"))
        page.locator(".modal-ux button[type=submit]").click()
        page.locator(".modal-ux .btn-done").click()
        page.context.clear_cookies()
        expect(try_it_out(page, "delete_job", job_id=job_id).locator(".response-col_status")).to_have_text("204")
        page.close()
