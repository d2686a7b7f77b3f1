"""Preparing a job that takes over another's data, analysis and weights, and measures them in its own runtime."""

import shutil
import time
from pathlib import Path

from pruning.plan import FLOAT, Plan, Scheme
from search.records import FILE_VERSION, Preparation
from search.space import SchemeOption
from search.spec import JobSpec
from search.steps.context import StepContext
from search.steps.dtypes import check_dtype
from search.steps.prepared_job import PreparedJob, close_job, open_job
from search.steps.stopwatch import SHORT


def prepare_conversion(
    spec: JobSpec, model: Path, inherited: Path, earlier: Preparation, plan: Plan, out: Path, context: StepContext
) -> Preparation:
    start = time.monotonic()
    shutil.copytree(inherited, out, dirs_exist_ok=True)
    job = open_job(spec, model, out, earlier, context)
    close_job()
    context.progress(f"Building and timing the dense model in {spec.latency.runtime}")
    check_dtype(job, dense := job.stopwatch.dense_file)
    timing, scheme = job.stopwatch.compare(dense, dense, SHORT), _scheme_for(job, plan.scheme)
    figures = {"latency_ms": timing.latency_ms, "size_mb": job.stopwatch.dense_size_mb}
    space = {"schemes": [SchemeOption(scheme=scheme)], "int8_alone": None, "timings": [], "call_overhead_ms": 0}
    changes = {
        "conversion": plan.with_scheme(scheme),
        "file_version": FILE_VERSION,
        "dense": earlier.dense.model_copy(update=figures),
        "baselines": {},
        "hardware": timing.hardware,
        "seconds": time.monotonic() - start,
        "space": earlier.space.model_copy(update=space),
    }
    return earlier.model_copy(update=changes)


def _scheme_for(job: PreparedJob, searched: Scheme) -> Scheme:
    """The layers that the search kept in float stay so."""
    if job.spec.precision == "float":
        return FLOAT
    return searched if searched.rounds else job.schemes[0]
