"""Letting go of the files that a job no longer needs."""

from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session

from search.fine_tunes import fine_tunes, leading_fine_tune, superseded
from search.policy import standings
from search.records import STATE_FILE
from service.jobs.history import History
from service.jobs.rows import publish_change
from service.state.files import release_files
from service.state.tables import FileRow, JobRow, TaskRow


def release_earlier_slices(db: Session, job: JobRow, history: History) -> None:
    """Of each fine-tune, only the latest training state and the best model stay. `history` may be a little old."""
    tunes = fine_tunes(history.runs)
    saved = {step.index for tune in tunes for step, _ in tune.results}
    of_job = TaskRow.job_id == job.id
    states = select(TaskRow.id).where(of_job, TaskRow.run.in_(saved - {tune.saved for tune in tunes}))
    release_files(db, states, FileRow.name == STATE_FILE)
    replaced = (superseded(tunes) & saved) - {run.step.source for run in history.runs if run.is_open}
    models = select(TaskRow.id).where(of_job, TaskRow.run.in_(replaced), TaskRow.id != job.best_task_id)
    release_files(db, models, FileRow.name != STATE_FILE)


def release_spare_files(db: Session, job: JobRow, history: History) -> None:
    """At a job's end. Keep the files of the best, the front and the fine-tuned, and those that extending it needs."""
    kept = standings.worth_keeping(history.state()) | {job.best_run}
    tunes = fine_tunes(history.runs)
    # An extension carries on the leader, or all of the last round's if it gives back just the time that was left.
    leader, budget = leading_fine_tune(tunes), history.runs[-1].step.round.budget
    unfinished = [
        tune for tune in tunes if tune.saved is not None and (tune is leader or tune.step.round.budget == budget)
    ]
    resumable = [tune.saved for tune in unfinished]
    for tune in unfinished:
        # It may yet fall back on its best point, or on the weights that it began with.
        kept |= {*tune.standing, tune.slices[0].step.source}
    _release_models(db, job, {run.step.index for run in history.runs if run.has_files} - kept)
    of_job = TaskRow.job_id == job.id
    release_files(db, select(TaskRow.id).where(of_job, TaskRow.run.not_in(resumable)), FileRow.name == STATE_FILE)
    release_files(db, select(TaskRow.id).where(of_job, TaskRow.kind == "verify", TaskRow.id != job.best_task_id))


def _release_models(db: Session, job: JobRow, runs: Collection[int]) -> None:
    tasks = db.scalars(select(TaskRow).where(TaskRow.job_id == job.id, TaskRow.run.in_(runs))).all()
    release_files(db, [task.id for task in tasks], FileRow.name != STATE_FILE)
    for task in tasks:
        task.outcome = (task.outcome or {}) | {"has_files": False}
    for task in {task.trial: task for task in tasks}.values():
        publish_change(db, job, task)
