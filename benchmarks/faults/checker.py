"""A user who keeps jobs coming, cancels and extends some, and remembers all that they were shown."""

import random
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sqlalchemy import select

import prunery
from search.fine_tunes import fine_tunes
from search.spec import JobSpec
from service.jobs.history import read_history
from service.settings import Settings
from service.state.backend import open_database
from service.state.tables import JobRow
from tests.nets import digits, trained
from tests.service.client import Api, checked

_TOLERATED_OVERRUN = 0.1


class Checker:
    def __init__(self, api: Api, folder: Path, minutes: float, rng: random.Random) -> None:
        x, y = digits()
        np.savez(data := folder / "digits.npz", x=x, y=y)
        model = prunery.export(trained(), (torch.from_numpy(x[:2]),), folder / "model.pt2")
        self._uploads = {
            kind: api.upload(kind, file.read_bytes(), file.name) for kind, file in (("model", model), ("dataset", data))
        }
        self._api, self._minutes, self._rng = api, minutes, rng
        self._jobs: list[str] = []
        self._open: list[str] = []
        self._results: dict[tuple[str, int, int], float] = {}
        self._verified: set[str] = set()
        self._stopped: set[str] = set()
        self.violations: list[str] = []

    def keep_busy(self, jobs: int) -> None:
        while len(self._open) < jobs:
            request = self._uploads | {
                "goal": {"macs": 0.1},
                "budget": {"minutes": self._minutes},
                "seed": len(self._jobs),
            }
            headers = {"Idempotency-Key": str(len(self._jobs))}
            self._jobs.append(checked(self._api.post("/jobs", json=request, headers=headers), 202)["id"])
            self._open.append(self._jobs[-1])

    def cancel_and_extend(self) -> None:
        """A job that is running gets back the time that it had left."""
        job = checked(self._api.post(f"/jobs/{self._rng.choice(self._open)}/cancel"))
        left = job["spec"]["budget"]["minutes"] - job["elapsed_seconds"] / 60
        if job["status"] == "cancelled":
            self._extend(job["id"], max(left, self._minutes / 3))

    def extend_a_verified_job(self) -> None:
        """It is cancelled as soon as it has a newer result, so that only the verified one can stand."""
        if ended := sorted(self._verified - {*self._open} - self._stopped):
            self._extend(job_id := self._rng.choice(ended), self._minutes)
            self._stopped.add(job_id)
            self._open.append(job_id)

    def _extend(self, job_id: str, minutes: float) -> None:
        checked(self._api.post(f"/jobs/{job_id}/extend", json={"minutes": minutes}), 202)

    def poll(self) -> bool:
        """Returns whether every job has ended."""
        for job_id in list(self._open):
            job, known = self._api.job(job_id), len(self._results)
            if job["best"] and job["best"]["verified"]:
                self._verified.add(job_id)
            elif job_id in self._verified:
                self.violations.append(f"job {job_id} lost its verified result")
            for trial in self._api.trials(job_id, "succeeded"):
                key = (job_id, trial["number"], trial["run"])
                if self._results.setdefault(key, trial["divergence"]) != trial["divergence"]:
                    self.violations.append(f"the result of {key} was replaced")
            if job["stage"] == "done":
                self._open.remove(job_id)
            elif job_id in self._stopped and len(self._results) > known:
                checked(self._api.post(f"/jobs/{job_id}/cancel"))
        return not self._open

    def check_jobs(self) -> dict[str, Any]:
        statuses, failures, files = Counter[str](), Counter[str](), 0
        for job_id in self._jobs:
            job, trials = self._api.job(job_id), self._api.trials(job_id)
            statuses[job["status"]] += 1
            files += self._api.check_files(job_id)
            failures.update(codes := [trial["error"]["code"] for trial in trials if trial["error"]])
            shown = {number for owner, number, _ in self._results if owner == job_id}
            self._check(
                job_id,
                {
                    f"it has a verified result (error: {job['error']})": job["best"] and job["best"]["verified"],
                    "that result has its files": {"model.pt2", "report.html"}
                    <= {file["name"] for file in job["files"]},
                    "it succeeded, unless cancelled": job["status"] == "succeeded" or job_id in self._stopped,
                    "no trial met a fault of ours": "internal_error" not in codes,
                    "each trial is there once": [trial["number"] for trial in trials] == list(range(len(trials))),
                    "no finished trial is lost": shown <= {t["number"] for t in trials if t["status"] == "succeeded"},
                },
            )
        return {"jobs": statuses, "results": len(self._results), "files": files, "failed_trials": failures}

    def check_slices(self, settings: Settings) -> dict[str, Any]:
        """From the database, since the API shows trials and not their slices."""
        resumed, overruns = 0, []
        with open_database(settings) as database, database.read() as db:
            for job in db.scalars(select(JobRow).where(JobRow.hardware.is_not(None))):
                longest = 0.0
                for tune in fine_tunes(read_history(db, job).runs):
                    starts = [order.slice.trained for order, _ in tune.results]
                    ends = [result.slice.trained for _, result in tune.results]
                    self._check(job.id, {"each slice begins where the last ended": starts[1:] == ends[:-1]})
                    resumed += len(starts[1:])
                    longest = max([longest, *(result.seconds for _, result in tune.results)])
                budget = JobSpec.model_validate(job.spec).budget.seconds
                overruns.append((job.elapsed - budget, _TOLERATED_OVERRUN * budget + longest))
        return {
            "slices_resumed": resumed,
            "largest_overrun_seconds": round(max(over for over, _ in overruns), 1),
            "over_budget": [f"{over:.1f} s, against {allowed:.1f}" for over, allowed in overruns if over > allowed],
        }

    def _check(self, job_id: str, claims: dict[str, Any]) -> None:
        self.violations += [f"job {job_id}: not so that {claim}" for claim, holds in claims.items() if not holds]
