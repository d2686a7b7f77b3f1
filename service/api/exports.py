"""Exporting a job's trials as CSV or as an Optuna study, and its result as a page or its parts as CSV."""

from fastapi import APIRouter, Response

from service import queries
from service.refusals import Refusal
from service.reporting.html_report import render_report
from service.reporting.spreadsheet import parts_csv, trials_csv
from service.reporting.studies import study_journal
from service.route_parameters import BackendDep

router = APIRouter(prefix="/api/v1/jobs/{job_id}", tags=["jobs"], default_response_class=Response)


@router.get("/trials.csv", responses={200: {"content": {"text/csv": {}}}})
def download_trials(backend: BackendDep, job_id: str) -> Response:
    """One row for each trial, with a `ratio:GROUP` column for each group."""
    with backend.database.read() as db:
        job, trials = queries.job_detail(db, job_id), queries.all_trials(db, job_id)
        _, preparation = queries.search_inputs(db, job_id)
    return _attachment(trials_csv(job, trials, preparation).encode(), "text/csv", "trials.csv")


@router.get("/parts.csv", responses={200: {"content": {"text/csv": {}}}})
def download_parts(backend: BackendDep, job_id: str) -> Response:
    """One row for each of the job's `parts`."""
    with backend.database.read() as db:
        job = queries.job_detail(db, job_id)
    return _attachment(parts_csv(job.parts).encode(), "text/csv", "parts.csv")


@router.get("/report.html", responses={200: {"content": {"text/html": {}}}})
def download_report(backend: BackendDep, job_id: str) -> Response:
    """The report of the best so far, also where it has not been verified and `/best` has none."""
    with backend.database.read() as db:
        job, trials = queries.job_detail(db, job_id), queries.all_trials(db, job_id)
        _, preparation = queries.search_inputs(db, job_id)
    if job.best is None or preparation is None:
        raise Refusal(409, "no_result", "The job has no result.", "Wait for its first trial.")
    return _attachment(render_report(job.best, preparation, trials, job.name).encode(), "text/html", "report.html")


@router.get("/study.log", responses={200: {"content": {"application/octet-stream": {}}}})
def download_study(backend: BackendDep, job_id: str) -> Response:
    """The trials as an Optuna journal file. Open it with `optuna-dashboard study.log`."""
    with backend.database.read() as db:
        job, trials = queries.job_detail(db, job_id), queries.all_trials(db, job_id)
        spec, preparation = queries.search_inputs(db, job_id)
    if preparation is None:
        raise Refusal(409, "no_result", "The job's search has not started.", "Wait for its first trial.")
    journal = study_journal(job.name, spec, preparation, trials, job.best)
    return _attachment(journal, "application/octet-stream", "study.log")


def _attachment(content: bytes, media_type: str, name: str) -> Response:
    return Response(content, media_type=media_type, headers={"Content-Disposition": f'attachment; filename="{name}"'})
