"""No container is built here. The compose file is checked, and its commands are run outside Docker."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import prunery
from service.settings import Settings
from tests.service.client import Api, checked, refusal
from tests.service.servers import Program, free_port, wait_for

DOCKER = Path(__file__).parents[2] / "docker"
PRUNERY = str(Path(sys.executable).with_name("prunery"))


def test_the_compose_file_is_valid_and_holds_our_settings(monkeypatch):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    command = ["docker-compose", "--file", DOCKER / "compose.yaml", "--profile", "gpu", "config", "--format", "json"]
    secrets = {"POSTGRES_PASSWORD": "one", "S3_SECRET": "two"}
    config = json.loads(subprocess.run(command, env=os.environ | secrets, capture_output=True, check=True).stdout)

    assert set(config["services"]) == {"api", "worker", "gpu-worker", "postgres", "store"}
    for name, value in config["services"]["gpu-worker"]["environment"].items():
        if name.startswith("PRUNERY_"):
            monkeypatch.setenv(name, value)
    settings = Settings()
    assert (settings.database_url, settings.storage_url) == (
        "postgresql://prunery:one@postgres/prunery",
        "s3://prunery",
    )
    (identity,) = json.loads(config["configs"]["s3"]["content"])["identities"]
    assert settings.storage_options["secret"] == identity["credentials"][0]["secretKey"] == "two"


def test_its_commands_prune_a_real_model_sharing_only_postgres_and_s3(team_services, tmp_path):
    services = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
    shared = team_services[0].new_database() | team_services[1].new_store() | {"require_token": True}
    settings = {name: Settings(home=tmp_path / name, port=free_port(), **shared) for name in ("api", "worker")}
    url = f"http://127.0.0.1:{settings['api'].port}"

    def run(name, *command):
        return subprocess.run(command, env=settings[name].environment(), capture_output=True, text=True)

    def is_healthy(name):
        return run(name, sys.executable, DOCKER / "healthcheck.py").returncode == 0

    assert not is_healthy("api")
    with ExitStack() as stack:
        for name in settings:
            command = [PRUNERY, *(word.replace("0.0.0.0", "127.0.0.1") for word in services[name]["command"])]
            stack.enter_context(Program(command, tmp_path / f"{name}.log", env=settings[name].environment()))
        secret = run("api", PRUNERY, "token", "create", "team").stdout.strip()
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3))
        prunery.export(model, (torch.randn(2, 8),), tmp_path / "model.pt2")
        np.savez(tmp_path / "data.npz", x=torch.randn(400, 8).numpy())
        wait_for(lambda: is_healthy("api"))

        api = stack.enter_context(Api(url))
        refusal(api.get("/jobs"), 401, "token_required")
        api.headers["Authorization"] = f"Bearer {secret}"
        files = {"model": tmp_path / "model.pt2", "dataset": tmp_path / "data.npz"}
        request = {kind: api.upload(kind, path.read_bytes(), path.name) for kind, path in files.items()}
        request |= {"goal": {"macs": 0.5}, "budget": {"trials": 2}, "fine_tune": False}
        job = api.ended(checked(api.post("/jobs", json=request), 202)["id"], seconds=300)

        assert (job["status"], job["goal_met"]) == ("succeeded", True), job["error"]
        assert api.check_files(job["id"])
        assert is_healthy("worker")
        (tmp_path / "pruned.pt2").write_bytes(api.get(f"/jobs/{job['id']}/best/model.pt2").content)
    assert torch.export.load(tmp_path / "pruned.pt2").module()(torch.randn(5, 8)).shape == (5, 3)
