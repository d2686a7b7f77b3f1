import hashlib
import json
import random
import socket

import fsspec
import pytest

from service.api.multipart import file_name
from tests.service.client import checked, refusal
from tests.service.fake_engine import Script
from tests.service.servers import wait_for

FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
PART = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nrows\r\n'


def stored(deployment):
    settings = deployment.settings
    options = settings.storage_options | {"use_listings_cache": False}
    files, root = fsspec.url_to_fs(settings.storage_url or str(settings.home / "store"), **options)
    return {path.rpartition("/")[2] for path in files.find(root)}


def test_a_large_upload_reaches_the_worker_whole(api):
    content = random.Random(0).randbytes(35 * 2**20)
    answer = checked(api.post("/datasets", files={"file": ("../../données.npz", content)}), 201)

    assert answer["sha256"] == hashlib.sha256(content).hexdigest()
    assert api.analysed("dataset", answer["id"])["summary"] == {"name": "données.npz", "bytes": len(content)}
    assert api.read("/datasets", limit=1)["items"][0]["id"] == answer["id"]
    refusal(api.get(f"/models/{answer['id']}"), 404, "not_found")
    assert api.delete(f"/datasets/{answer['id']}").status_code == 204


def test_a_hub_model_is_fetched_by_a_worker(api):
    model = checked(api.post("/models", json={"name": "timm:resnet18"}), 201)
    assert api.analysed("model", model["id"])["sha256"]
    request = api.request_for(trials=1) | {"model": model["id"]}
    assert api.ended(checked(api.post("/jobs", json=request), 202)["id"])["status"] == "succeeded"


@pytest.mark.parametrize("name", ["model.pt2", "/tmp/model.pt2", "hf:/tmp/model", "hf:../model", "timm:local-dir:/tmp"])
def test_a_name_cannot_be_a_path(api, name):
    refusal(api.post("/models", json={"name": name}), 422, "invalid_request")


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (PART, "invalid_upload"),
        (PART + PART + b"--edge--", "invalid_upload"),
        (PART.replace(b'name="file"', b'name="data"', 1) + b"--edge--", "invalid_upload"),
        (PART.replace(b'; filename="a"', b"") + b"--edge--", "invalid_upload"),
        (b"no form at all", "invalid_upload"),
        (PART.replace(b"rows", b"") + b"--edge--", "empty_file"),
    ],
    ids=["cut short", "two files", "other field", "text", "garbage", "empty"],
)
def test_a_broken_form_is_refused(api, body, code):
    refusal(api.post("/datasets", content=body, headers=FORM), 422, code)


def test_an_upload_past_the_limit_is_refused(api, deployment):
    with socket.create_connection(("127.0.0.1", deployment.settings.port)) as connection:
        head = f"Host: localhost\r\nContent-Type: {FORM['Content-Type']}\r\nContent-Length: {2**40}"
        connection.sendall(f"POST /api/v1/datasets HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")

    undeclared = iter([PART, *[bytes(2**20)] * 41])
    refusal(api.post("/datasets", content=undeclared, headers=FORM), 413, "upload_too_large")
    assert {path.name for path in deployment.settings.home.glob("scratch/*/*") if path.is_file()} <= {"heartbeat"}


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (b" " * (2**20 + 1), 413, "request_too_large"),
        (b"[" * 40 + b"]" * 40, 422, "invalid_json"),
        (b"[" * 100_000, 422, "invalid_json"),
        (b'{"name": "\\ud800"}', 422, "invalid_json"),
        (b'{"seed": NaN}', 422, "invalid_json"),
    ],
    ids=["long", "deep", "very deep", "half a character", "nan"],
)
def test_json_has_limits(api, body, status, code):
    refusal(api.post("/jobs", content=body), status, code)


def test_json_needs_no_content_type(api):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert api.post("/jobs", content=json.dumps(api.request_for()), headers=headers).status_code == 202


def test_deleting_frees_only_what_nothing_else_uses(api, deployment):
    request = api.request_for(Script(salt="shared"), trials=2)
    first, second = (api.ended(checked(api.post("/jobs", json=request), 202)["id"]) for _ in range(2))
    checksums = {file["sha256"] for job in (first, second) for file in job["files"] if "model.pt2" in file["name"]}
    checksums.add(api.read(f"/models/{request['model']}")["sha256"])
    assert len(checksums) == 2

    assert api.delete(f"/jobs/{first['id']}").status_code == 204
    refusal(api.get(f"/jobs/{first['id']}"), 404, "not_found")
    refusal(api.delete(f"/models/{request['model']}"), 409, "in_use")
    assert checksums <= stored(deployment)
    assert api.check_files(second["id"])

    assert api.delete(f"/jobs/{second['id']}").status_code == 204
    assert api.delete(f"/models/{request['model']}").status_code == 204
    wait_for(lambda: not checksums & stored(deployment))


@pytest.mark.parametrize(
    ("given", "kept"),
    [("C:\\data\\a.npz", "a.npz"), ("..", "upload"), ("a\0\n.zip", "a.zip"), ("é" * 300 + ".csv", "é" * 98 + ".csv")],
)
def test_a_file_name_is_made_harmless(given, kept):
    assert file_name(given) == kept
