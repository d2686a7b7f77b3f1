import json

import pytest

from prunery.errors import InputError
from service.settings import Settings
from service.tokens import create_token, list_tokens, revoke_token
from tests.service.client import Api, checked, refusal
from tests.service.servers import Server


@pytest.fixture(scope="module")
def guarded(new_settings):
    settings = new_settings(require_token=True, hub_names=False, max_queued_jobs=2, log_format="json")
    with Server(settings, workers=0) as server:
        yield server


def client_with(server, secret):
    return Api(server.url, headers={"Authorization": f"Bearer {secret}"})


@pytest.mark.parametrize(("host", "needed"), [("127.0.0.1", False), ("::1", False), ("0.0.0.0", True), ("rack", True)])
def test_only_loopback_needs_no_token(host, needed):
    assert Settings(host=host).needs_token is needed


def test_loopback_refuses_foreign_names(api):
    refusal(api.get("/jobs", headers={"Host": "127.0.0.1.example.com"}), 403, "foreign_host")
    for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
        refusal(api.post("/jobs", json={}, headers={"Origin": origin}), 403, "foreign_origin")
    for headers in ({"Host": "localhost:8000"}, {"Host": "[::1]:8000"}, {"Origin": api.root}):
        assert api.get("/jobs", headers=headers).status_code == 200


def test_every_route_needs_a_token(guarded):
    with client_with(guarded, create_token(guarded.settings, "routes")) as api:
        paths = api.read(f"{api.root}/openapi.json")["paths"]
    assert paths.pop("/healthz") and len(paths) > 10
    with Api(guarded.url) as nobody, client_with(guarded, "prunery_wrong") as impostor:
        for path, operations in paths.items():
            for method in operations:
                refusal(nobody.request(method, guarded.url + path), 401, "token_required")
                refusal(impostor.request(method, guarded.url + path), 401, "token_required")
        assert nobody.get(f"{guarded.url}/").headers["location"] == "/login"
        assert nobody.get(f"{guarded.url}/login").status_code == 200


def test_a_read_only_token_reads_until_it_is_revoked(guarded):
    secret = create_token(guarded.settings, "reader", read_only=True)
    with pytest.raises(InputError, match="already"):
        create_token(guarded.settings, "reader")
    assert [token.read_only for token in list_tokens(guarded.settings) if token.name == "reader"] == [True]

    with client_with(guarded, secret) as api:
        assert api.get("/jobs").status_code == 200
        refusal(api.delete("/jobs/any"), 403, "read_only")
        revoke_token(guarded.settings, "reader")
        refusal(api.get("/jobs"), 401, "token_required")
    with pytest.raises(InputError, match="no token"):
        revoke_token(guarded.settings, "reader")


def test_a_login_needs_its_csrf_token_to_write(guarded):
    secret = create_token(guarded.settings, "browser")
    with Api(guarded.url) as api:
        assert api.post(f"{api.root}/login", data={"token": "wrong"}).headers["location"] == "/login?failed=1"
        assert api.post(f"{api.root}/login", data={"token": secret}).headers["location"] == "/"
        cookies, csrf = dict(api.cookies), {"X-CSRF-Token": api.cookies["prunery_csrf"]}
        assert secret not in str(cookies)
        assert api.get("/jobs").status_code == 200
        refusal(api.delete("/jobs/any"), 403, "csrf_failed")
        refusal(api.delete("/jobs/any", headers=csrf), 404, "not_found")
        assert api.post(f"{api.root}/logout", headers=csrf).status_code == 204
    with Api(guarded.url, cookies=cookies) as api:
        refusal(api.get("/jobs"), 401, "token_required")


def test_the_operators_limits_hold_and_no_secret_is_kept(guarded):
    secret = create_token(guarded.settings, "writer")
    with client_with(guarded, secret) as api:
        refusal(api.post("/models", json={"name": "timm:resnet18"}), 403, "hub_names_off")
        request = api.request_for()
        jobs = [checked(api.post("/jobs", json=request), 202) for _ in range(2)]
        assert "Waiting for a worker" in jobs[0]["waiting_for"]
        refusal(api.post("/jobs", json=request), 429, "queue_full")
        api.post(f"/jobs/{jobs[0]['id']}/cancel")
        checked(api.post("/jobs", json=request), 202)

    lines = [json.loads(line) for line in guarded.log.read_text().splitlines()]
    assert any(line.get("token") == "writer" and line["status"] == 429 for line in lines)
    files = [path for path in guarded.settings.home.rglob("*") if path.is_file()]
    assert not any(secret.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize("how", ["revoking", "logging out"])
def test_an_open_event_stream_closes_when_its_access_ends(guarded, how):
    secret = create_token(guarded.settings, how)
    with client_with(guarded, secret) as api, Api(guarded.url) as browser:
        browser.post(f"{api.root}/login", data={"token": secret})
        jobs = api.read("/jobs", status="queued")["items"]
        job_id = jobs[0]["id"] if jobs else api.submit()
        events = (api if how == "revoking" else browser).events(job_id)
        assert next(events)["event"] == "job"
        if how == "revoking":
            revoke_token(guarded.settings, how)
        else:
            browser.post(f"{api.root}/logout", headers={"X-CSRF-Token": browser.cookies["prunery_csrf"]})
        with client_with(guarded, create_token(guarded.settings, f"after {how}")) as other:
            checked(other.post(f"/jobs/{job_id}/cancel"))
        # The stream ends without a word of what happened since.
        assert "cancelled" not in str(list(events))
