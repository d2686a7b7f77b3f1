"""A worker's local copies of stored files, and the call into the engine that each kind of task makes."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import select

from search.records import STATE_FILE
from service.jobs.history import read_history
from service.jobs.rows import prepare_task_id, run_of
from service.state.backend import Backend
from service.state.fleet import cards_for, live_workers
from service.state.store import store_errors
from service.state.tables import OPEN, FileRow, JobRow, TaskRow

CACHED_JOBS = 4


@dataclass(frozen=True)
class StepCall:
    step: str
    arguments: dict[str, Any]
    seconds: float


class Workspace:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._task = backend.scratch / "task"
        self.out = self._task / "out"
        # By job, least recently used first. A job's paths stay the same, since the engine caches by them.
        self._copies: dict[str, dict[str, Path]] = {}

    def set_up(self, task: TaskRow, job: JobRow | None, upload: tuple[str, str] | None) -> StepCall:
        """Fetch what the task needs. `upload` is the kind and name of the upload that it analyses."""
        self.clear()
        with store_errors():
            self.out.mkdir(parents=True)
        if job is None:
            assert task.upload_id and upload
            return self._analysis(task.upload_id, *upload)
        seconds = self._backend.settings.max_step_seconds
        shared: dict[str, Any] = {"spec": job.spec, "model": self._upload(job, "model"), "out": self.out}
        if task.kind == "prepare" and (source := self._source(job)):
            self._backend.files.fetch(job.id, inherited := self._task / "in")
            taken = {"inherited": inherited, "preparation": source["preparation"], "plan": source["plan"]}
            return StepCall("prepare_conversion", shared | taken, seconds)
        if task.kind == "prepare":
            data = {role: self._upload(job, role) for role in ("data", "validation", "test")}
            with self._backend.database.read() as db:
                cards = cards_for(job, live_workers(db))
            return StepCall("prepare", shared | data | {"cards": cards.model_dump()}, seconds)
        with self._backend.database.read() as db:
            row = db.get_one(JobRow, job.id)
            shared["preparation"], runs = row.preparation, read_history(db, row).runs if task.kind == "verify" else []
        shared["prepared"] = self._prepared(job)
        if task.kind == "run":
            step = run_of(task).step.started_at(job.elapsed)
            earlier = {
                "source": None if step.source is None else self._model_files(job, step.source),
                "resumed": None if step.resumes is None else self._training_state(job, step.resumes),
            }
            training = (task.step or {}).get("seconds") or 0
            return StepCall("run", shared | earlier | {"step": step.model_dump()}, seconds + training)
        winner = (task.step or {})["winner"]
        result = {"runs": [run.model_dump() for run in runs], "winner": winner, "files": self._model_files(job, winner)}
        return StepCall("verify", shared | result, seconds)

    def clear(self) -> None:
        shutil.rmtree(self._task, ignore_errors=True)

    def drop_ended_jobs(self) -> bool:
        """Delete the copies of jobs that have ended. Returns whether the last one went in this call."""
        if not self._copies:
            return False
        with self._backend.database.read() as db:
            unfinished = set(db.scalars(select(JobRow.id).where(JobRow.id.in_(self._copies), JobRow.status.in_(OPEN))))
        for job_id in self._copies.keys() - unfinished:
            self._drop(job_id)
        return not self._copies

    def drop_deleted_jobs(self) -> None:
        """Safe during a task. A copy may be a hard link, so deleting a job frees no space until its copies go too."""
        cached = set(self._copies.copy())
        with self._backend.database.read() as db:
            existing = set(db.scalars(select(JobRow.id).where(JobRow.id.in_(cached))))
        for job_id in cached - existing:
            shutil.rmtree(self._folder(job_id), ignore_errors=True)

    def _analysis(self, upload_id: str, kind: str, name: str) -> StepCall:
        seconds = self._backend.settings.max_analysis_seconds
        paths = self._backend.files.fetch(upload_id, self._task / "in")
        if kind == "dataset":
            return StepCall("analyse_dataset", {"path": paths[0]}, seconds)
        return StepCall("analyse_model", {"name": paths[0] if paths else name, "out": self.out}, seconds)

    def _source(self, job: JobRow) -> dict[str, Any] | None:
        with self._backend.database.read() as db:
            return db.get_one(JobRow, job.id).source

    def _upload(self, job: JobRow, role: str) -> Path | None:
        copies = self._copies_of(job)
        if role in job.upload_ids and role not in copies:
            copies[role] = self._backend.files.fetch(job.upload_ids[role], self._folder(job.id) / role)[0]
        return copies.get(role)

    def _prepared(self, job: JobRow) -> Path:
        copies = self._copies_of(job)
        if "prepared" not in copies:
            folder = self._folder(job.id) / "prepared"
            with self._backend.database.read() as db:
                task_id = prepare_task_id(db, job)
            self._backend.files.fetch(task_id, folder)
            copies["prepared"] = folder
        return copies["prepared"]

    def _model_files(self, job: JobRow, run: int) -> Path:
        folder = self._task / "in"
        self._backend.files.fetch(self._task_id(job, TaskRow.run == run), folder, FileRow.name != STATE_FILE)
        return folder

    def _training_state(self, job: JobRow, run: int) -> Path:
        folder = self._task / "resumed"
        self._backend.files.fetch(self._task_id(job, TaskRow.run == run), folder, FileRow.name == STATE_FILE)
        return folder

    def _task_id(self, job: JobRow, *conditions: Any) -> str:
        with self._backend.database.read() as db:
            query = select(TaskRow.id).where(TaskRow.job_id == job.id, TaskRow.status == "succeeded", *conditions)
            return db.scalars(query).one()

    def _copies_of(self, job: JobRow) -> dict[str, Path]:
        self._copies[job.id] = self._copies.pop(job.id, {})
        while len(self._copies) > CACHED_JOBS:
            self._drop(next(iter(self._copies)))
        return self._copies[job.id]

    def _drop(self, job_id: str) -> None:
        del self._copies[job_id]
        shutil.rmtree(self._folder(job_id), ignore_errors=True)

    def _folder(self, job_id: str) -> Path:
        return self._backend.scratch / job_id
