"""A server that needs a token and starts no worker, in Chromium. The commands that its pages suggest are run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from service import tokens
from tests.service.client import Api
from tests.service.fake_engine import Script
from tests.service.servers import Program, Server, fake_settings
from tests.service.synthetic import synthetic_job


@pytest.fixture(scope="module")
def guarded(browser, tmp_path_factory):
    with Server(fake_settings(tmp_path_factory.mktemp("my home"), require_token=True), workers=0) as server:
        yield server


@pytest.fixture(scope="module")
def token(guarded):
    return tokens.create_token(guarded.settings, "someone")


@pytest.fixture
def shell(tmp_path):
    """The variables of a user's terminal, in which nothing points at this server."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PRUNERY_")}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    fake = {"PRUNERY_ENGINE": "tests.service.fake_engine", "PRUNERY_HEARTBEAT_SECONDS": "0.3"}
    return clean | fake | {"PATH": path, "HOME": str(tmp_path)}


def log_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_label("Token").press("Enter")


def test_the_hints_for_a_token_and_a_run_work_as_shown(guarded, page, complaints, shell, tmp_path):
    def run(command, **variables):
        return subprocess.run(["sh", "-c", command], env=shell | variables, capture_output=True, text=True)

    page.goto(guarded.url)
    secret = run(page.locator("#token-hint code").inner_text()).stdout.strip()
    log_in(page, secret)
    welcome = page.locator("#welcome pre").last.text_content()
    assert "PRUNERY_TOKEN: Set it to your token" in run(welcome).stderr
    page.goto(f"{guarded.url}/new")
    expect(page.locator("#command pre")).to_contain_text(welcome.splitlines()[0])
    reached = run(f"{welcome.splitlines()[0]}\nprunery jobs --server {guarded.url}", PRUNERY_TOKEN=secret)
    assert reached.stdout == "There are no jobs.\n"

    elsewhere = httpx.get(f"{guarded.url}/login", headers={"Host": "prunery.test"}, trust_env=False)
    assert "--home HOME" in elsewhere.text and guarded.settings.home.name not in elsewhere.text


@pytest.mark.usefixtures("without_plots")
def test_a_job_whose_worker_stops_says_what_it_waits_for(guarded, token, page, complaints, shell):
    with Api(guarded.url, headers={"Authorization": f"Bearer {token}"}) as api:
        on_gpu, job = api.submit(device="cuda"), api.submit(Script(hang=[1]), budget={"minutes": 5})
    page.goto(f"{guarded.url}/jobs/{on_gpu}")
    log_in(page, token)
    expect(page.locator("#waiting code")).to_have_text(re.compile(r"prunery worker --home '.*' --device cuda"))

    page.goto(f"{guarded.url}/jobs/{job}")
    command = page.locator("#waiting code").inner_text()
    with Program(["sh", "-c", f"exec {command}"], guarded.settings.home / "worker.log", env=shell):
        expect(page.locator("#result")).to_contain_text(re.compile(r"1 trial finished.* left", re.S))
    for place in ("#result", "#listing tbody tr:first-child"):
        expect(page.locator(place)).to_contain_text("Waiting for a worker")
        expect(page.locator(place)).not_to_contain_text(" left")
        page.goto(guarded.url)


def test_logging_in_leads_to_the_page_that_was_asked_for(guarded, token, page, complaints):
    url = f"{guarded.url}/jobs/{synthetic_job(trials=1).store(guarded.settings)}/log?cursor=0"
    page.goto(url)
    log_in(page, "wrong")
    expect(page.locator("#token-error")).to_contain_text("unknown")
    log_in(page, token)
    expect(page).to_have_url(url)


@pytest.mark.parametrize("wanted", ["//elsewhere.test", "/\\elsewhere.test", "https://elsewhere.test", "/\t/a.test"])
def test_logging_in_never_leads_to_another_site(wanted, guarded, token):
    response = httpx.post(f"{guarded.url}/login", data={"token": token, "next": wanted}, trust_env=False)
    assert response.headers["location"] == "/"


def test_logging_out_fits_a_small_phone_and_says_when_it_failed(guarded, token, page):
    page.set_viewport_size({"width": 320, "height": 600})
    page.goto(f"{guarded.url}/new")
    log_in(page, token)
    log_out = page.get_by_role("button", name="Log out")
    expect(log_out).to_be_visible()
    bar = page.locator("header.top").bounding_box()
    for button in page.locator("header.top .button").all():
        box = button.bounding_box()
        assert 0 <= box["y"] <= bar["height"] - box["height"] and box["x"] + box["width"] <= 320

    page.wait_for_load_state()
    page.context.set_offline(True)
    log_out.click()
    expect(page.locator("#log-out-error")).to_contain_text("You are still logged in. The server does not answer.")
    page.context.set_offline(False)
    log_out.click()
    page.wait_for_url("**/login")
