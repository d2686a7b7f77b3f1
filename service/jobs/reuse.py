"""Starting a job from what an earlier one measured, where the files and all that the measuring depends on are equal."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version

from sqlalchemy import select
from sqlalchemy.orm import Session

from search.records import FILE_VERSION, Preparation
from search.spec import JobSpec
from service.jobs.rows import lock_job, prepare_task_id, write_log
from service.state.files import share_files
from service.state.fleet import live_workers, needs_of
from service.state.tables import DeviceRow, JobRow, TaskRow, UploadRow, new_id


def reuse_preparation(db: Session, job: JobRow, uploads: Sequence[UploadRow]) -> bool:
    """Returns whether the job, which the caller has locked, can now search."""
    job.preparation_key = _key(job, uploads)
    alike = select(JobRow.id).where(JobRow.preparation_key == job.preparation_key, JobRow.hardware.is_not(None))
    earlier_id = db.scalar(alike.where(JobRow.id < job.id).order_by(JobRow.id.desc()).limit(1))
    if earlier_id is None or (earlier := lock_job(db, earlier_id)) is None:
        return False
    preparation = Preparation.model_validate(earlier.preparation)
    if not _is_within_reach(JobSpec.model_validate(job.spec), preparation) or not _can_time(db, job, earlier):
        return False
    db.add(task := TaskRow(id=new_id(), kind="prepare", status="succeeded", job_id=job.id, needs={}))
    share_files(db, prepare_task_id(db, earlier), task.id)
    job.stage, job.hardware = "searching", earlier.hardware
    job.preparation = preparation.model_copy(update={"seconds": 0}).model_dump()
    write_log(db, job, f"The search begins with what the job {earlier.id} measured, on {job.hardware}.")
    return True


def _key(job: JobRow, uploads: Sequence[UploadRow]) -> str:
    """What was measured holds however far a speed goal goes, or in float a MACs or parameters goal."""
    goal = job.spec["goal"]
    free = ["speedup", "latency_ms", *["macs", "params"] * (job.spec["precision"] == "float")]
    spec = job.spec | {"goal": goal | {name: goal[name] is not None for name in free}}
    files = [(upload.sha256, upload.name) for upload in uploads]
    facts = [spec, list(job.upload_ids), files, job.device, job.timed_on, version("prunery"), FILE_VERSION]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _is_within_reach(spec: JobSpec, preparation: Preparation) -> bool:
    """If not, preparing says why."""
    space, name = preparation.space, "macs" if spec.goal.macs else "params"
    return (spec.goal.macs or spec.goal.params or 1) >= float(
        space.costs.share(name)(space.costs.encode(space.smallest))
    )


def _can_time(db: Session, job: JobRow, earlier: JobRow) -> bool:
    if job.timer:
        return db.get_one(DeviceRow, job.timer).label == earlier.hardware
    return any(map(replace(needs_of(job, timed=True), latency_hardware=earlier.hardware).met_by, live_workers(db)))
