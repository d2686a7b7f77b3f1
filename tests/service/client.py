"""The REST API as a test uses it, with the fake engine's models."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, Self

import httpx

from service.launch import PrivateServer
from tests.service.fake_engine import Script
from tests.service.servers import wait_for

Json = dict[str, Any]


class Api(httpx.Client):
    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(base_url=f"{url}/api/v1", timeout=60, verify=False, trust_env=False, **options)
        self.root = url

    @classmethod
    def of(cls, server: PrivateServer) -> Self:
        return cls(server.url, headers={"Authorization": f"Bearer {server.secrets.token}"})

    def read(self, path: str, **params: Any) -> Json:
        return checked(self.get(path, params=params))

    def upload(self, kind: str, content: bytes, name: str = "upload") -> str:
        return checked(self.post(f"/{kind}s", files={"file": (name, content)}), 201)["id"]

    def request_for(self, script: Script | None = None, trials: int | None = 3, **more: Any) -> Json:
        script = script or Script()
        model = self.upload("model", script.model_dump_json().encode(), "model.pt2")
        dataset = self.upload("dataset", f"rows {script.salt}".encode(), "data.npz")
        return {"model": model, "dataset": dataset, "budget": {"trials": trials}} | more

    def submit(self, script: Script | None = None, trials: int | None = 3, **more: Any) -> str:
        return checked(self.post("/jobs", json=self.request_for(script, trials, **more)), 202)["id"]

    def job(self, job_id: str) -> Json:
        return self.read(f"/jobs/{job_id}")

    def trials(self, job_id: str, status: str | None = None) -> list[Json]:
        items = self.read(f"/jobs/{job_id}/trials", limit=10_000)["items"]
        return [trial for trial in items if status in (None, trial["status"])]

    def workers(self) -> list[Json]:
        return self.read("/workers")["items"]

    def log(self, job_id: str) -> list[str]:
        return [line["text"] for line in self.read(f"/jobs/{job_id}/log", limit=10_000)["items"]]

    def ended(self, job_id: str, seconds: float = 90) -> Json:
        return wait_for(lambda: (job := self.job(job_id))["stage"] == "done" and job, seconds)

    def analysed(self, kind: str, upload_id: str) -> Json:
        return wait_for(lambda: (found := self.read(f"/{kind}s/{upload_id}"))["status"] != "analysing" and found)

    def events(self, job_id: str, **options: Any) -> Iterator[Json]:
        with self.stream("GET", f"/jobs/{job_id}/events", **options) as response:
            event = {}
            for line in response.iter_lines():
                name, _, value = line.partition(": ")
                event[name] = json.loads(value) if name == "data" else value
                if not line:
                    yield from [event] if "data" in event else []
                    event = {}

    def check_files(self, job_id: str) -> int:
        """Download every listed file of an ended job, compare it with its checksum, and return how many there are."""
        listed = [("best", file) for file in self.job(job_id)["files"]]
        listed += [(f"trials/{trial['number']}", file) for trial in self.trials(job_id) for file in trial["files"]]
        for folder, file in listed:
            content = self.get(f"/jobs/{job_id}/{folder}/{file['name']}").raise_for_status().content
            assert (len(content), hashlib.sha256(content).hexdigest()) == (file["size"], file["sha256"])
        return len(listed)


def checked(response: httpx.Response, status: int = 200) -> Json:
    if response.is_server_error:
        response.raise_for_status()
    assert response.status_code == status, response.text
    return response.json()


def refusal(response: httpx.Response, status: int, code: str) -> Json:
    problem = response.json()
    assert (response.status_code, problem.get("code")) == (status, code), problem
    assert response.headers["content-type"] == "application/problem+json"
    assert problem["detail"] and problem["remedy"]
    return problem
