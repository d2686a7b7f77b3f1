"""The steps of a job that need torch. A compute process runs them; each takes files and returns a record."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Slow, and needed by every job: a process that is forked from one with this module has it for nothing.
import torch._dynamo  # noqa: F401

from pruning import hub
from pruning.checkpoint import MODEL_FILE
from pruning.data.readers import describe
from pruning.options import CutOptions
from pruning.timing.hardware import describe_hardware
from search import preparing
from search.job import open_job
from search.offline import inspect_model
from search.records import ModelSummary, Order, Outcome, Preparation, Report, Run
from search.running import run_order
from search.spec import JobSpec
from search.verifying import verify_winner
from search.workplace import Workplace

__all__ = ["Workplace", "analyse_dataset", "analyse_model", "describe_hardware", "prepare", "run_trial", "verify"]


def analyse_model(source: str, out: Path, place: Workplace) -> ModelSummary:
    """`source` is a file, or a hub name, whose model is written to `out`."""
    with place.occupied():
        if not hub.is_hub_name(source):
            return inspect_model(Path(source), CutOptions())
        out.mkdir(parents=True, exist_ok=True)
        hub.fetch(source, out / MODEL_FILE)
        return inspect_model(out / MODEL_FILE, CutOptions())


def analyse_dataset(path: Path, place: Workplace) -> dict[str, Any]:
    with place.occupied():
        return describe(path)


def prepare(
    spec: JobSpec, model: Path, data: Path, validation: Path | None, test: Path | None, out: Path, place: Workplace
) -> Preparation:
    """Fills `out` with all that a worker needs beside the model."""
    with place.occupied():
        return preparing.prepare(spec, model, data, validation, test, out, place)


def run_trial(
    spec: JobSpec, model: Path, prepared: Path, order: Order, previous: Path | None, out: Path, place: Workplace
) -> Outcome:
    """`previous` holds the files of the run that the order carries on from."""
    with place.occupied():
        return run_order(*open_job(spec, model, prepared, place), order, previous, out)


def verify(
    spec: JobSpec,
    model: Path,
    prepared: Path,
    runs: Sequence[Run],
    winner: int,
    files: Path,
    out: Path,
    place: Workplace,
) -> Report:
    with place.occupied():
        return verify_winner(*open_job(spec, model, prepared, place), runs, winner, files, out)
