"""Writing a home with the real engine, packing it small enough to commit, and restoring it on any machine.

A stored home is a folder with three files:

    database.sql    the database, with a placeholder for the hardware's name
    store.tar.xz    the stored objects
    facts.json      a token, and what the release that wrote the home says of each job
"""

import hashlib
import io
import json
import re
import socket
import sqlite3
import sys
import tarfile
import tempfile
import time
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import prunery
from pruning.timing.hardware import describe_hardware
from service.settings import Settings
from service.tokens import create_token
from tests.nets import digits
from tests.service.client import Api, Json
from tests.service.servers import Server

ROWS = 500
HARDWARE, QUEUE = "Placeholder CPU", "cpu-placeholder"
SPEEDUP = {"goal": {"speedup": 2}, "latency": {"runtime": "onnxruntime", "batch": 64}, "cuts": {"alignment": 1}}
INT8 = {"goal": {"macs": 0.5, "max_drop": 10}, "precision": "int8", "cuts": {"alignment": 1}}
RESCALED = {"goal": {"macs": 0.6}, "cuts": {"rescale": True, "max_ratio": {"*": 0.1}}}
REPORT_FIGURES = ("trial", "goal_met", "verified", "dense", "pruned", "drop_interval", "speedup", "uniform")
TRIAL_FIGURES = ("number", "status", "fine_tuned", "widths", "dropped", "metric", "macs", "params", "speedup")


class TinyNet(nn.Module):
    """The stored recipes are for this class, so it must not change."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8)
        self.branch = nn.Sequential(nn.Conv2d(8, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 8, 1))
        self.neck, self.head = nn.Conv2d(8, 12, 3), nn.Linear(48, 10)

    def forward(self, x):
        x = F.relu(self.norm(self.stem(x)))
        return self.head(F.relu(self.neck(x + self.branch(x))).flatten(1))


class PooledNet(nn.Module):
    """It takes images of any size, so it can be rescaled. It must not change either."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(1, 12, 3, padding=1), nn.BatchNorm2d(12)
        self.neck, self.head = nn.Conv2d(12, 24, 3, padding=1), nn.Linear(24, 10)

    def forward(self, x):
        return self.head(F.relu(self.neck(F.relu(self.norm(self.stem(x))))).amax((2, 3)))


def _write_inputs(folder: Path, kind: type[nn.Module]) -> tuple[Path, Path]:
    """A trained model, and the first `ROWS` digits."""
    x, y = (array[:ROWS] for array in digits())
    np.savez(folder / "digits.npz", x=x, y=y)
    torch.manual_seed(0)
    model, images, labels = kind(), torch.from_numpy(x), torch.from_numpy(y)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for rows in torch.randint(ROWS, (200, 32)):
        optimiser.zero_grad()
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimiser.step()
    return prunery.export(model.eval(), (images[:2].clone(),), folder / f"{kind.__name__}.pt2"), folder / "digits.npz"


def accuracy(model: nn.Module) -> float:
    """In percent, on the digits that no stored job has seen."""
    x, y = (torch.from_numpy(array[ROWS:]) for array in digits())
    with torch.no_grad():
        return 100 * (model(x).argmax(1) == y).float().mean().item()


def write_home(scratch: Path, target: Path) -> None:
    """Store a home with two finished jobs (int8, rescaled), one between trials and one between two slices."""
    written, restored = scratch / "written", scratch / "restored"
    token, jobs = _run_jobs(written)
    _pack(written, target)
    restore_home(target, restored)
    with Server(Settings(home=restored), workers=0) as server, Api(server.url) as api:
        facts = {"token": token, "jobs": {state: describe_job(api, job_id) for state, job_id in jobs.items()}}
    (target / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


def restore_home(stored: Path, home: Path) -> None:
    """A job is tied to the hardware that prepared it, so the database is given this machine's name.

    Its tasks stay on a queue that no worker has, as they do when an upgrade changes how queues are named.
    """
    hardware = describe_hardware("cpu")
    script = (stored / "database.sql").read_text().replace(HARDWARE, hardware)
    home.mkdir(exist_ok=True)
    with closing(sqlite3.connect(home / "prunery.db")) as connection:
        connection.executescript(script)
    with tarfile.open(stored / "store.tar.xz") as archive:
        archive.extractall(home / "store", filter="data")


def describe_job(api: Api, job_id: str) -> Json:
    """What an upgrade must leave as it is. Each file is downloaded, and given by the checksum of what arrived."""
    job, trials = api.job(job_id), api.trials(job_id)
    paths = [f"best/{file['name']}" for file in job["files"]]
    paths += [f"trials/{trial['number']}/{file['name']}" for trial in trials for file in trial["files"]]
    return {
        "id": job_id,
        "stage": job["stage"],
        "report": {name: job["best"][name] for name in REPORT_FIGURES},
        "trials": [{name: trial[name] for name in TRIAL_FIGURES} for trial in trials],
        "files": {path: _sha256(api.get(f"/jobs/{job_id}/{path}").raise_for_status().content) for path in paths},
    }


def _run_jobs(home: Path) -> tuple[str, dict[str, str]]:
    settings = Settings(home=home)
    token, inputs = create_token(settings, "stored"), _write_inputs(home, TinyNet)
    with Server(settings) as server, prunery.Client(server.url) as client:
        finished = client.submit(*inputs, spec=INT8, trials=2, progress=False).wait(progress=False)
        pooled = _write_inputs(home, PooledNet)
        rescaled = client.submit(*pooled, spec=RESCALED, trials=1, progress=False).wait(progress=False)
        # The two take turns on the one worker, so while a trial of the second runs, a slice of the first is queued.
        tuning = client.submit(*inputs, spec=SPEEDUP, trials=2, progress=False)
        waiting = client.submit(*inputs, spec=INT8 | {"fine_tune": False}, trials=8, seed=1, progress=False)
        _await_task(home, (tuning.id, "running", 2, False))
        _outlast_a_slice(server)
        _await_task(home, (tuning.id, "queued", "train", True))
    found = {(job, kind, resumes) for job, _, kind, resumes in _open_tasks(home)}
    if found != {(tuning.id, "train", True), (waiting.id, "cut", False)}:
        sys.exit(f"The server stopped at the wrong moment, with the open tasks {found}. Run this again.")
    jobs = {"finished": finished, "rescaled": rescaled, "between trials": waiting, "fine-tuning": tuning}
    return token, {state: job.id for state, job in jobs.items()}


def _outlast_a_slice(server: Server) -> None:
    """So small a model would train to its end in one slice. Suspending its process uses up the slice's time."""
    time.sleep(0.8)
    computing = max(server.family(), key=lambda process: process.memory_full_info().uss * (not process.children()))
    computing.suspend()
    time.sleep(21)
    computing.resume()


def _await_task(home: Path, task: tuple) -> None:
    """These states last under a second."""
    while task not in _open_tasks(home):
        if _has_ended(home, task[0]):
            sys.exit(f"The job ended before it reached {task}. Run this again.")
        time.sleep(0.02)


def _has_ended(home: Path, job: str) -> bool:
    with closing(sqlite3.connect(home / "prunery.db")) as connection:
        (status,) = connection.execute("SELECT status FROM jobs WHERE id = ?", (job,)).fetchone()
    return status not in ("queued", "running")


def _open_tasks(home: Path) -> set[tuple[str, str, str | None, bool]]:
    """Each one's job, status and kind, and whether it resumes a slice. The API shows no fine-tune until it ends."""
    order = """json_extract(step, '$.kind'), json_extract(step, '$.slice.resumes') IS NOT NULL"""
    with closing(sqlite3.connect(home / "prunery.db")) as connection:
        return set(
            connection.execute(f"SELECT job_id, status, {order} FROM tasks WHERE status IN ('queued', 'running')")
        )


def _pack(home: Path, target: Path) -> None:
    objects = {}
    with closing(sqlite3.connect(home / "prunery.db")) as connection:
        # The page is large, and no later version reads it.
        connection.execute("DELETE FROM files WHERE name = 'report.html'")
        # Sorting by name puts like files side by side, where they compress best.
        for name, old in connection.execute("SELECT DISTINCT name, sha256 FROM files ORDER BY name").fetchall():
            content = _neutral(name, (home / "store" / old[:2] / old).read_bytes())
            objects[new := _sha256(content)] = content
            for table in ("files", "uploads"):
                connection.execute(
                    f"UPDATE {table} SET sha256 = ?, size = ? WHERE sha256 = ?", (new, len(content), old)
                )
        (queue,) = connection.execute("SELECT queue FROM tasks WHERE queue IS NOT NULL").fetchone()
        script = _neutral("database.sql", "\n".join(connection.iterdump()).encode()).decode().replace(queue, QUEUE)
    if re.search(rf"\b{re.escape(socket.gethostname())}\b", script):
        sys.exit("The database holds this machine's host name.")
    target.mkdir(parents=True, exist_ok=True)
    (target / "database.sql").write_text(f"{script}\n")
    with tarfile.open(target / "store.tar.xz", "w:xz") as archive:
        for sha256, content in objects.items():
            member = tarfile.TarInfo(f"{sha256[:2]}/{sha256}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _neutral(name: str, content: bytes) -> bytes:
    """The file without this machine's hardware name, and with relative paths in its stack traces."""
    if name.endswith(".pt2"):
        rewritten = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(rewritten, "w") as copy:
            for member in source.namelist():
                copy.writestr(zipfile.ZipInfo(member), _neutral(member, source.read(member)))
        return rewritten.getvalue()
    roots = [Path(torch.__file__).parents[2], Path(prunery.__file__).parents[1], Path(__file__).parents[2]]
    if name.endswith((".json", ".sql")):
        content = content.replace(describe_hardware("cpu").encode(), HARDWARE.encode())
        for root in roots:
            content = content.replace(f"{root}/".encode(), b"")
    for folder in (*roots, Path.home(), tempfile.gettempdir(), sys.base_prefix):
        if f"{folder}/".encode() in content:
            sys.exit(f"{name} holds a path in {folder}.")
    return content


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
