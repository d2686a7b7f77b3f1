"""A job on a server."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from prunery._connection import Connection
from prunery._destination import Destination
from prunery._manifest import unchanged
from prunery._pretrained import PRETRAINED, PRETRAINED_ZIP
from prunery._progress import open_display
from prunery._results import Part, Result, Trial, from_json, read_parts, read_result
from prunery._verdicts import Verdict
from prunery.errors import InputError, ServerError
from prunery.libraries import yolo

DOWNLOAD_ATTEMPTS = 3


class Job:
    """Get one from a `Client`. Its properties show the state as of the last call to the server."""

    def __init__(
        self,
        connection: Connection,
        state: dict[str, Any],
        yolo_checkpoint: Path | None = None,
        inputs: Sequence[Any] = (),
    ) -> None:
        self._connection, self._yolo_checkpoint, self._inputs = connection, yolo_checkpoint, inputs
        self.state = state
        """All that `GET /jobs/{id}` gives."""

    def __repr__(self) -> str:
        verdict = f", verdict={self.verdict!r}" if self.verdict else ""
        return f"Job(id={self.id!r}, name={self.state['name']!r}, status={self.status!r}{verdict})"

    @property
    def id(self) -> str:
        return self.state["id"]

    @property
    def status(self) -> str:
        """`queued`, `running`, `succeeded`, `failed` or `cancelled`."""
        return self.state["status"]

    @property
    def verdict(self) -> Verdict | None:
        """None until the job has ended with a verified result, and without a goal."""
        return self.state["verdict"]

    @property
    def parts(self) -> list[Part]:
        """Those of the verified result, the worst first. A job from `Client.jobs` has ten until it is refreshed."""
        return read_parts(self.state)

    @property
    def url(self) -> str:
        """The job's page on the dashboard."""
        return f"{self._connection.url}{job_path(self.id)}"

    def refresh(self) -> Self:
        self.state = self._connection.request("GET", job_path(self.id))
        return self

    def wait(self, *, progress: bool = True) -> Self:
        """Return when the job has succeeded or been cancelled, and raise its error if it failed."""
        with open_display(progress) as display:
            self._connection.follow(f"{job_path(self.id)}/events", display.show_event)
        if self.refresh().status == "failed":
            error = self.state["error"]
            kind = InputError if error["kind"] == "input" else ServerError
            raise kind(error["code"], error["detail"], error["remedy"])
        return self

    def cancel(self) -> Self:
        """Stop the job. Its best model so far stays."""
        self.state = self._connection.request("POST", f"{job_path(self.id)}/cancel")
        return self

    def extend(self, *, trials: int | None = None, minutes: float | None = None) -> Self:
        """Add to the budget, and carry on if the job had ended."""
        more = {"trials": trials, "minutes": minutes}
        self.state = self._connection.request("POST", f"{job_path(self.id)}/extend", json=more, repeatable=False)
        return self

    def convert(
        self, runtime: str, *, precision: str = "auto", trial: int | None = None, timed_on: str | None = None
    ) -> "Job":
        """A new job, which builds and verifies the best weights, or a trial's, for another runtime or precision."""
        wanted = {"runtime": runtime, "precision": precision, "trial": trial, "timed_on": timed_on}
        state = self._connection.request("POST", f"{job_path(self.id)}/convert", json=wanted, repeatable=False)
        return Job(self._connection, state, self._yolo_checkpoint, self._inputs)

    def delete(self, *, keep_uploads: bool = False) -> None:
        """Its model and data go too, unless another job uses them. A running job is stopped."""
        self._connection.request("DELETE", job_path(self.id), params={"uploads": not keep_uploads}, repeatable=False)

    def trials(self) -> list[Trial]:
        return [from_json(Trial, item) for item in self._connection.items(f"{job_path(self.id)}/trials")]

    def download(self, folder: str | os.PathLike[str], *, trial: int | None = None, overwrite: bool = False) -> Result:
        """Fetch the best model so far, or that of one trial. `overwrite` replaces only an earlier result's files."""
        destination = self._destination(folder, overwrite)
        coming = {(file["name"], file["sha256"]) for file in self._files(trial)}
        names = dict(coming - unchanged(destination.folder, coming))
        destination.check([PRETRAINED if name == PRETRAINED_ZIP else name for name in names])
        return self._deliver(destination, trial)

    def _destination(self, folder: str | os.PathLike[str], overwrite: bool) -> Destination:
        datasets = filter(None, (self.state[role] for role in ("dataset", "validation", "test")))
        uploads = [f"/models/{self.state['model']}", *(f"/datasets/{each}" for each in datasets)] if overwrite else []
        checksums = [self._connection.request("GET", upload)["sha256"] for upload in uploads]
        return Destination(folder, overwrite, self._inputs, checksums)

    def _deliver(self, destination: Destination | None, trial: int | None = None) -> Result:
        """To a destination that was checked before the search, or else to a new temporary folder."""
        destination = destination or Destination(tempfile.mkdtemp(prefix="prunery-"), overwrite=False)
        with destination.staged() as scratch:
            # A running job may find a better model between two files.
            if not any(self._fetch(trial, scratch) for _ in range(DOWNLOAD_ATTEMPTS)):
                raise ServerError(
                    "download_changed",
                    "The files that arrived do not match the server's checksums.",
                    "Download again when the job has ended.",
                )
        if self._yolo_checkpoint:
            yolo.write_back(self._yolo_checkpoint, destination.folder)
        return read_result(destination.folder)

    def _files_path(self, trial: int | None) -> str:
        return f"{job_path(self.id)}/best" if trial is None else f"{job_path(self.id)}/trials/{trial:d}"

    def _files(self, trial: int | None) -> list[dict[str, Any]]:
        path = self._files_path(trial)
        files = (self.refresh().state if trial is None else self._connection.request("GET", path))["files"]
        if not files:
            owner = f"Job {self.id} ({self.status})" if trial is None else f"Trial {trial}"
            remedy = (
                "Wait for its first result." if trial is None else "Choose a trial on the front, which keep theirs."
            )
            if trial is None and self.status not in ("queued", "running"):
                remedy = "It ended before its first result. Submit it again."
            raise InputError("no_result", f"{owner} has no model to download.", remedy)
        return files

    def _fetch(self, trial: int | None, scratch: Path) -> bool:
        path, files = self._files_path(trial), self._files(trial)
        for leftover in scratch.iterdir():
            leftover.unlink()
        return all(
            self._connection.download(f"{path}/{quote(file['name'])}", scratch / Path(file["name"]).name)
            == file["sha256"]
            for file in files
        )


def job_path(job_id: str) -> str:
    if not (job_id.isascii() and job_id.isalnum()):
        raise InputError("not_found", f"{job_id!r} is not a job's id.", "List the jobs to find it.")
    return f"/jobs/{job_id}"
