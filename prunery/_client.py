"""The way to a Prunery server from Python."""

from __future__ import annotations

import os
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from prunery._connection import Connection
from prunery._destination import SEARCH_FILES, Destination, expected_files
from prunery._job import Job, job_path
from prunery._packing import Source, pack
from prunery._progress import Display, open_display
from prunery._results import Cleaned, Result, from_json
from prunery.errors import InputError, PruneryError
from prunery.libraries import yolo

if TYPE_CHECKING:
    from torch import nn

DEFAULT_URL = "http://127.0.0.1:8000"


class Client:
    """`url` and `token` default to the variables PRUNERY_SERVER and PRUNERY_TOKEN."""

    def __init__(self, url: str | None = None, *, token: str | None = None) -> None:
        url = url or os.environ.get("PRUNERY_SERVER") or DEFAULT_URL
        self._connection = Connection(url, token or os.environ.get("PRUNERY_TOKEN"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def prune(
        self,
        model: nn.Module | str | os.PathLike[str],
        data: Source,
        *,
        out: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
        progress: bool = True,
        **options: Any,
    ) -> Result:
        """Submit a job with the `options` of `submit`, wait for it, and download the result.

        Without `out`, the files go into a new folder in the system's temporary directory.
        """
        destination = None if out is None else checked_destination(out, overwrite, model, data, options)
        job = self.submit(model, data, progress=progress, **options)
        try:
            job.wait(progress=progress)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"The job carries on. Return to it with client.job({job.id!r}).")
            raise
        return job._deliver(destination)

    def submit(
        self,
        model: nn.Module | str | os.PathLike[str],
        data: Source,
        *,
        validation: Source | None = None,
        test: Source | None = None,
        example: Any = None,
        speedup: float | None = None,
        latency_ms: float | None = None,
        size_mb: float | None = None,
        macs: float | None = None,
        params: float | None = None,
        max_drop: float | None = None,
        precision: str | None = None,
        runtime: str | None = None,
        rescale: bool | None = None,
        factorise: bool | None = None,
        trim_vocabulary: bool | None = None,
        trials: int | None = None,
        minutes: float | None = None,
        seed: int | None = None,
        name: str | None = None,
        timed_on: str | None = None,
        spec: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> Job:
        """Upload a model and its data, and start a job.

        `model` is a module, a `.pt2` file, a library's folder, a hub name or `yolo:FILE.pt`. Data is a file, a folder,
        a Dataset or a DataLoader. A module is exported on `example` (a tensor, a tuple of arguments or a dict of
        keyword arguments), by default a sample of `data`.

        `precision` is `float`, `int8` or `auto`; the last two make `onnxruntime` the default
        `runtime`. `spec` takes every other field of a job, such as `{"latency": {"batch": 8}}`.
        """
        targets = {"speedup": speedup, "latency_ms": latency_ms, "macs": macs, "params": params}
        given = {
            "goal": targets | {"size_mb": size_mb, "max_drop": max_drop},
            "budget": {"trials": trials, "minutes": minutes},
            "latency": {"runtime": runtime},
            "cuts": {"rescale": rescale, "factorise": factorise, "trim_vocabulary": trim_vocabulary},
            "precision": precision,
            "seed": seed,
            "name": name,
            "timed_on": timed_on,
        }
        request = overlay(spec or {}, given)
        sources = {"dataset": data, "validation": validation, "test": test}
        paths = [source for source in (model, *sources.values()) if isinstance(source, str | os.PathLike)]
        uploads: dict[str, str] = {}
        with tempfile.TemporaryDirectory(prefix="prunery-") as scratch, open_display(progress) as display:
            # A wrong address or token should show before minutes of exporting and uploading.
            self._connection.request("GET", "/jobs", params={"limit": 1})
            if checkpoint := yolo.checkpoint_of(model):
                display.show(f"Exporting {checkpoint.name}")
                model, size = Path(scratch, f"{checkpoint.stem}.pt2"), (request.get("data") or {}).get("size")
                request = overlay({"data": yolo.export(checkpoint, model, size)}, request)
            try:
                for role, packed in pack(model, sources, example, Path(scratch), display).items():
                    uploads[role] = self._upload(_collection(role), packed, display)
                headers = {"Idempotency-Key": uuid.uuid4().hex}
                state = self._connection.request("POST", "/jobs", json=request | uploads, headers=headers)
            except InputError:
                self._withdraw(uploads)
                raise
        return Job(self._connection, state, checkpoint, paths)

    def job(self, job_id: str) -> Job:
        return Job(self._connection, self._connection.request("GET", job_path(job_id)))

    def jobs(self, *, status: str | None = None, limit: int | None = 100) -> list[Job]:
        """The newest first."""
        states = self._connection.items("/jobs", status=status)
        return [Job(self._connection, state) for state in islice(states, limit)]

    def clean(self, *, older_than_days: float, dry_run: bool = False) -> Cleaned:
        """Delete the jobs that ended that long ago, and the models and data that no other job uses."""
        wanted = {"older_than_days": older_than_days, "dry_run": dry_run}
        return from_json(Cleaned, self._connection.request("POST", "/jobs/clean", json=wanted, repeatable=False))

    def _upload(self, collection: str, source: Path | str, display: Display) -> str:
        if isinstance(source, str):
            return self._connection.request("POST", collection, json={"name": source})["id"]
        stage, size = f"Uploading {source.name}", max(source.stat().st_size, 1)
        return self._connection.upload(collection, source, lambda sent: display.show(stage, sent / size))["id"]

    def _withdraw(self, uploads: dict[str, str]) -> None:
        """A refused job leaves nothing behind on the server."""
        for role, upload in uploads.items():
            with suppress(PruneryError):
                self._connection.request("DELETE", f"{_collection(role)}/{upload}", repeatable=False)


def checked_destination(
    out: str | os.PathLike[str], overwrite: bool, model: Any, data: Source, options: Mapping[str, Any]
) -> Destination:
    """Where a job with these `options` of `submit` can write its result."""
    latency = (options.get("spec") or {}).get("latency")
    runtime = options.get("runtime") or (latency.get("runtime") if isinstance(latency, Mapping) else None)
    destination = Destination(out, overwrite, [model, data, options.get("validation"), options.get("test")])
    destination.check([*expected_files(model, runtime), *SEARCH_FILES])
    return destination


def _collection(role: str) -> str:
    return "/models" if role == "model" else "/datasets"


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with every value of `changes` that is not None, at any depth."""
    merged = dict(base)
    for name, value in changes.items():
        if isinstance(value, Mapping):
            inner = merged.get(name) or {}
            # A section that is no mapping stays as it is, to be refused by name.
            merged[name] = overlay(inner, value) if isinstance(inner, Mapping) else inner
        elif value is not None:
            merged[name] = value
    return merged
