"""The dashboard's pages. They only read: every change goes through the REST API, from the browser."""

from functools import partial
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse
from sqlalchemy.orm import Session

from pruning.runtimes import runtimes
from pruning.runtimes.options import RuntimeName
from search.records import Status
from search.spec import Goal
from service import devices, queries
from service.dashboard.form import job_form, number_wanted
from service.dashboard.hints import completed, fields_named_in, token_hint
from service.dashboard.login import local_address
from service.dashboard.misfit import misfit
from service.dashboard.paging import earlier_log_cursor, job_position
from service.dashboard.responses import PageRoute, page
from service.dashboard.trial_table import DEFAULT_SORT, trial_table
from service.reporting import plots, studies
from service.reporting.layers import kept_by_layer, layer_costs
from service.reporting.model_view import job_view, timed_in_runtime
from service.reporting.winner import why_it_won, wide_gap
from service.route_parameters import MAX_NUMBER, BackendDep, NumberCursor, TrialNumber
from service.schemas import ExtendRequest, Job, JobTrial, Upload
from service.state.devices import live_devices, waiting_for_device
from service.state.fleet import live_workers, waiting_for
from service.state.tables import DeviceRow, JobRow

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
        position = job_position(db, _JOBS_PER_PAGE, cursor, status or None, q.strip())
        fleet = {"workers": queries.workers(db), "devices": devices.connected(db)}
    filters = {"q": q, "status": status, "cursor": cursor, "statuses": get_args(Status)}
    return page(request, "jobs.html", jobs=jobs, position=position, **fleet, **filters)


@router.get("/new")
def new_job_page(
    request: Request, backend: BackendDep, earlier: Annotated[str | None, Query(alias="from")] = None
) -> HTMLResponse:
    with backend.database.read() as db:
        job = queries.job_detail(db, earlier) if earlier else None
        form = job_form(job, _uploads_of(db, job) if job else {}, [device.name for device in live_devices(db)])
    return page(request, "new.html", form=form, hub_names=backend.settings.hub_names)


@router.get("/new/misfit")
def misfit_of_uploads(backend: BackendDep, model: Text, dataset: Text) -> str | None:
    """Null also while either has yet to be read."""
    with backend.database.read() as db:
        summary, data = queries.model_detail(db, model).summary, queries.dataset_detail(db, dataset)
    return misfit(summary, data.name, data.summary) if summary and data.summary else None


@router.get("/new/waiting")
def wait_for_fleet(
    request: Request, backend: BackendDep, runtime: RuntimeName, latency_device: Text, device: Text, timed_on: Text
) -> str | None:
    """What such a job would wait for."""
    spec = {"fine_tune": True, "latency": {"runtime": runtime, "device": latency_device}}
    job = JobRow(spec=spec, device=device or None, timed_on=timed_on or None, owner=backend.owner)
    with backend.database.read() as db:
        job.timer = timed_on if db.get(DeviceRow, timed_on) else None
        notice = waiting_for_device(db, job) or waiting_for(job, live_workers(db))
    return notice and completed(notice, request)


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
        reasons, training = _reasons(db, job, trials), queries.trials_in_training(db, job_id)
        goal, best = job.spec.goal, job.best.trial if job.best else None
        winner = [] if best is None else [queries.trial_detail(db, job_id, best)]
    widths = kept_by_layer(job.spec, job.preparation.model, winner) if job.preparation and winner else []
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
        training=training,
        runtimes=runtimes(),
        mending=fields_named_in(job.error.remedy) if job.error and job.error.kind == "input" else [],
        widths=widths,
        winner=winner,
        number_wanted=partial(number_wanted, request=ExtendRequest),
        **reasons,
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
        earlier = earlier_log_cursor(db, job_id, _LOG_LINES_PER_PAGE, cursor) if cursor else None
    return page(request, "log.html", job=job, log=lines.items, earlier=earlier, later=lines.next)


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
        shows_best = job.best is not None and job.best.trial in numbers
        reasons = _reasons(db, job, queries.all_trials(db, job_id, detail=False) if shows_best else [])
        training = queries.trials_in_training(db, job_id)
    widths = kept_by_layer(job.spec, job.preparation.model, trials) if job.preparation else []
    shipped = runtimes()[job.spec.latency.runtime].shipped if job.best and job.best.dense.size_mb else None
    tuning = {"training": training, "curves": plots.curves(trials, training)}
    return page(request, "trial.html", job=job, trials=trials, widths=widths, shipped=shipped, **tuning, **reasons)


@router.get("/jobs/{job_id}/model")
def model_page(request: Request, backend: BackendDep, job_id: str) -> HTMLResponse:
    """The model as this job sees it: its cut options decide what is locked, and its data the sensitivity."""
    with backend.database.read() as db:
        job = queries.job_detail(db, job_id)
        upload = queries.model_detail(db, job.model)
        _, preparation = queries.search_inputs(db, job_id)
    model = upload.summary and job_view(upload.summary, job.spec.cuts, preparation)
    if model and job.spec.latency.runtime != "torch":
        model = timed_in_runtime(model, job.best.dense_layer_ms if job.best else {})
    sensitivity = job.preparation.sensitivity if job.preparation else {}
    layers = layer_costs(model, sensitivity) if model else []
    measured = {"sensitivity": sensitivity, "dropping": job.preparation.branch_sensitivity if job.preparation else {}}
    return page(request, "model.html", job=job, model=model, error=upload.error, layers=layers, **measured)


@router.get("/login")
def login_page(
    request: Request, backend: BackendDep, failed: bool = False, wanted: Annotated[str, Query(alias="next")] = "/"
) -> HTMLResponse:
    hint = token_hint(request, backend.settings)
    return page(request, "login.html", failed=failed, wanted=local_address(wanted), hint=hint)


def _reasons(db: Session, job: Job, trials: list[JobTrial]) -> dict[str, str]:
    spec, preparation = queries.search_inputs(db, job.id)
    if not (preparation and job.best):
        return {"why": "", "gap": ""}
    return {"why": why_it_won(spec, preparation, trials, job.best), "gap": wide_gap(preparation, trials, job.best)}


def _uploads_of(db: Session, job: Job) -> dict[str, Upload]:
    """Without those that could not be read: the form asks for them again."""
    datasets = {"dataset": job.dataset, "validation": job.validation, "test": job.test}
    uploads: dict[str, Upload] = {"model": queries.model_detail(db, job.model)}
    uploads |= {field: queries.dataset_detail(db, dataset_id) for field, dataset_id in datasets.items() if dataset_id}
    return {field: upload for field, upload in uploads.items() if not upload.error}
