"""The dashboard's pages. They only read: every change goes through the REST API, from the browser."""

from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse
from sqlalchemy.orm import Session

from pruning.runtimes import runtimes
from search.records import Status
from search.spec import Goal
from service import queries
from service.dashboard.form import job_form
from service.dashboard.responses import PageRoute, page
from service.dashboard.trial_table import DEFAULT_SORT, trial_table
from service.reporting import plots, studies
from service.reporting.layers import layer_costs, layer_widths
from service.route_parameters import MAX_NUMBER, BackendDep, NumberCursor, TrialNumber
from service.schemas import Job, Upload

router = APIRouter(include_in_schema=False, route_class=PageRoute)

Text = Annotated[str, Query(max_length=200, pattern=r"^[^\x00]*$")]
_JOBS_PER_PAGE = 20
_LOG_TAIL = 100
_LOG_LINES_PER_PAGE = 2000


@router.get("/")
def jobs_page(
    request: Request, backend: BackendDep, q: Text = "", status: Status | Literal[""] = "", cursor: Text = ""
) -> HTMLResponse:
    with backend.database.read() as db:
        jobs = queries.job_page(db, _JOBS_PER_PAGE, cursor, status or None, q.strip(), None)
        workers = queries.workers(db)
    return page(
        request, "jobs.html", jobs=jobs, workers=workers, q=q, status=status, cursor=cursor, statuses=get_args(Status)
    )


@router.get("/new")
def new_job_page(
    request: Request, backend: BackendDep, earlier: Annotated[str | None, Query(alias="from")] = None
) -> HTMLResponse:
    with backend.database.read() as db:
        job = queries.job_detail(db, earlier) if earlier else None
        form = job_form(job, _uploads_of(db, job) if job else {})
    return page(request, "new.html", form=form, hub_names=backend.settings.hub_names)


@router.get("/jobs/{job_id}")
def job_page(
    request: Request,
    backend: BackendDep,
    job_id: str,
    sort: str = DEFAULT_SORT,
    page_number: Annotated[int, Query(alias="page")] = 1,
) -> HTMLResponse:
    with backend.database.read() as db:
        job = queries.job_detail(db, job_id)
        trials = queries.all_trials(db, job_id, detail=False)
        log = queries.log_tail(db, job_id, _LOG_TAIL)
    goal, best = job.spec.goal, job.best.trial if job.best else None
    drawn = job.preparation and {
        "tradeoff": plots.tradeoff(job.spec, job.preparation, trials, best),
        "history": plots.history(goal, job.preparation, trials),
    }
    return page(
        request,
        "job.html",
        job=job,
        table=trial_table(trials, sort, page_number),
        plots=drawn,
        axis=plots.goal_axis(job.spec),
        axis_names=plots.axis_names(job.spec),
        has_goal=goal != Goal(),
        sensitivity=job.preparation.sensitivity if job.preparation else {},
        log=log,
    )


@router.get("/jobs/{job_id}/importances")
def importances_fragment(request: Request, backend: BackendDep, job_id: str) -> HTMLResponse:
    with backend.database.read() as db:
        spec, preparation = queries.search_inputs(db, job_id)
        trials = queries.all_trials(db, job_id)
    scores = studies.importances(spec, preparation, trials) if preparation else {}
    return page(request, "importances.html", scores=scores, least=studies.MIN_TRIALS)


@router.get("/jobs/{job_id}/log")
def log_page(request: Request, backend: BackendDep, job_id: str, cursor: NumberCursor = 0) -> HTMLResponse:
    with backend.database.read() as db:
        job = queries.job_detail(db, job_id)
        lines = queries.log_page(db, job_id, _LOG_LINES_PER_PAGE, cursor)
    return page(request, "log.html", job=job, log=lines.items, later=lines.next)


@router.get("/jobs/{job_id}/trials/{number}")
def trial_page(
    request: Request,
    backend: BackendDep,
    job_id: str,
    number: TrialNumber,
    against: Annotated[int | None, Query(ge=0, le=MAX_NUMBER)] = None,
) -> HTMLResponse:
    numbers = [number] if against is None or against == number else [number, against]
    with backend.database.read() as db:
        job = queries.job_detail(db, job_id)
        trials = [queries.trial_detail(db, job_id, each) for each in numbers]
    widths = layer_widths(job.preparation.model, trials) if job.preparation else []
    shipped = runtimes()[job.spec.latency.runtime].shipped if job.best and job.best.dense.size_mb else None
    curves = plots.curves(trials)
    return page(request, "trial.html", job=job, trials=trials, widths=widths, curves=curves, shipped=shipped)


@router.get("/jobs/{job_id}/model")
def model_page(request: Request, backend: BackendDep, job_id: str) -> HTMLResponse:
    """The model as this job sees it: its cut options decide what is locked, and its data the sensitivity."""
    with backend.database.read() as db:
        job = queries.job_detail(db, job_id)
        upload = queries.model_detail(db, job.model)
    model = job.preparation.model if job.preparation else upload.summary
    sensitivity = job.preparation.sensitivity if job.preparation else {}
    layers = layer_costs(model, sensitivity) if model else []
    measured = {"sensitivity": sensitivity, "dropping": job.preparation.branch_sensitivity if job.preparation else {}}
    return page(request, "model.html", job=job, model=model, error=upload.error, layers=layers, **measured)


@router.get("/login")
def login_page(request: Request, failed: bool = False) -> HTMLResponse:
    return page(request, "login.html", failed=failed)


def _uploads_of(db: Session, job: Job) -> dict[str, Upload]:
    """Without those that could not be read: the form asks for them again."""
    datasets = {"dataset": job.dataset, "validation": job.validation, "test": job.test}
    uploads: dict[str, Upload] = {"model": queries.model_detail(db, job.model)}
    uploads |= {field: queries.dataset_detail(db, dataset_id) for field, dataset_id in datasets.items() if dataset_id}
    return {field: upload for field, upload in uploads.items() if not upload.error}
