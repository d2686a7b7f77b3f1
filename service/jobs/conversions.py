"""A new job that builds and verifies an ended job's weights for another runtime or precision, with no search."""

from sqlalchemy import not_, select
from sqlalchemy.orm import Session

from pruning.runtimes import runtimes
from search.records import WEIGHTS_FOLDER
from search.runs import Step
from search.spec import Budget, JobSpec
from service.jobs.actions import check_room, existing_job
from service.jobs.rows import prepare_task_id, run_of, write_log
from service.jobs.timers import on_its_timer
from service.refusals import Refusal, not_found
from service.schemas import ConvertRequest
from service.state.backend import Backend
from service.state.database import now
from service.state.files import share_files
from service.state.tables import OPEN, FileRow, JobRow, TaskRow, TrialRow, new_id

_BUILT_FOR_A_RUNTIME = FileRow.name.startswith("dense/") | FileRow.name.startswith("int8/")


def convert(backend: Backend, job_id: str, request: ConvertRequest) -> str:
    """Returns the new job's id. It shares the other's files, and so outlasts it."""
    with backend.database.write() as db:
        earlier = existing_job(db, job_id)
        step, weights = _result_of(db, earlier, request.trial)
        check_room(backend, db)
        timed_on = request.timed_on or earlier.timed_on
        timer, spec = on_its_timer(db, timed_on, _spec_for(earlier, step, request))
        same = ("model_id", "dataset_id", "validation_id", "test_id", "device")
        job = JobRow(
            id=new_id(),
            name=f"{earlier.name[:170]} for {spec.latency.runtime}",
            status="queued",
            stage="waiting",
            timed_on=timed_on,
            timer=timer,
            spec=spec.model_dump(mode="json"),
            source={
                "job": earlier.id,
                "trial": step.trial,
                "plan": step.plan.model_dump(),
                "preparation": earlier.preparation,
            },
            owner=backend.owner,
            created_at=now(db),
            **{name: getattr(earlier, name) for name in same},
        )
        db.add(job)
        db.flush()
        own_weights = FileRow.name.startswith(f"{WEIGHTS_FOLDER}/")
        share_files(db, prepare_task_id(db, earlier), job.id, not_(_BUILT_FOR_A_RUNTIME | own_weights))
        if not share_files(
            db, weights, job.id, FileRow.name.in_(["weights.safetensors", "recipe.json"]), folder=f"{WEIGHTS_FOLDER}/"
        ):
            remedy = "Take one on the front, or one that was fine-tuned: only those keep their files."
            raise Refusal(409, "no_result", f"Trial {step.trial} has no weights.", remedy, "trial")
        write_log(db, job, f"Converting trial {step.trial} of the job {earlier.id}.")
        backend.queues.enqueue_advance(db, job.id)
    return job.id


def _result_of(db: Session, job: JobRow, trial: int | None) -> tuple[Step, str | None]:
    """A step of that trial, or of the best, and the task that has its weights."""
    if job.status in OPEN:
        raise Refusal(409, "job_running", "The job has not ended.", "Wait for it, or cancel it.")
    if job.best is None:
        raise Refusal(409, "no_result", f"The job is {job.status} and has no result.", "Extend it, or submit another.")
    trial = job.best_trial if trial is None else trial
    if (row := db.get(TrialRow, (job.id, trial))) is None:
        raise not_found("trial", trial)
    task = db.scalars(select(TaskRow).where(TaskRow.job_id == job.id, TaskRow.trial == trial).limit(1)).one()
    return run_of(task).step, job.best_task_id if trial == job.best_trial else row.task_id


def _spec_for(earlier: JobRow, step: Step, request: ConvertRequest) -> JobSpec:
    """The goal stays. A device or a dtype that the runtime lacks gives way to the default."""
    spec, runtime = JobSpec.model_validate(earlier.spec), runtimes()[request.runtime]
    precision = request.precision
    if precision == "auto":
        precision = "int8" if step.plan.scheme.rounds and runtime.schemes else "float"
    device, dtype, is_float = spec.latency.device, spec.latency.dtype, precision == "float"
    latency = {
        "runtime": runtime.name,
        "device": device if device in runtime.devices and is_float else "cpu",
        "dtype": dtype if dtype in runtime.dtypes and is_float else "float32",
    }
    changes = {"latency": spec.latency.model_copy(update=latency), "precision": precision}
    return JobSpec.checked(**dict(spec) | changes | {"budget": Budget(trials=1), "fine_tune": False})
