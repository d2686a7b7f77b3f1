"""The steps of a job that need torch. A compute process runs them; each takes files and returns a record."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Slow, and needed by every job: a process that is forked from one with this module has it for nothing.
import torch._dynamo  # noqa: F401

from pruning import libraries
from pruning.cards import Cards
from pruning.checkpoint import MODEL_FILE
from pruning.cuda import card_at, check_card
from pruning.data.formats import describe
from pruning.options import CutOptions
from pruning.skips import noted_skips
from pruning.timing.hardware import describe_hardware
from search.records import ModelSummary, Preparation, Run, RunRequest, RunResult
from search.report import Report
from search.spec import JobSpec
from search.steps import preparing
from search.steps.context import StepContext
from search.steps.offline import inspect_model
from search.steps.prepared_job import open_job
from search.steps.recovery import within_memory
from search.steps.running import run_rung
from search.steps.verifying import verify_winner

__all__ = [
    "StepContext",
    "analyse_dataset",
    "analyse_model",
    "check_card",
    "describe_hardware",
    "prepare",
    "run_trial",
    "verify",
]


def analyse_model(source: str, out: Path, context: StepContext) -> ModelSummary:
    """`source` is a `.pt2` file; or a hub name or an archive of a library's folder, whose model is written to `out`."""
    with context.occupied():
        return inspect_model(libraries.as_archive(source, out / MODEL_FILE), CutOptions())


def analyse_dataset(path: Path, context: StepContext) -> dict[str, Any]:
    with context.occupied():
        return describe(path)


def prepare(
    spec: JobSpec,
    model: Path,
    data: Path,
    validation: Path | None,
    test: Path | None,
    out: Path,
    context: StepContext,
    cards: Cards | None = None,
) -> Preparation:
    """Fills `out` with all that a worker needs beside the model. Without `cards`, this worker serves the job alone."""
    own, others = [card_at(context.device)], cards or Cards()
    everyone = Cards(training=others.training or own, timing=others.timing + own)

    def step(context: StepContext) -> Preparation:
        return preparing.prepare(spec, model, data, validation, test, out, context, everyone)

    return within_memory("Preparing", step, context, out)


def run_trial(
    spec: JobSpec,
    model: Path,
    prepared: Path,
    order: RunRequest,
    previous: Path | None,
    out: Path,
    context: StepContext,
    resumed: Path | None = None,
) -> RunResult:
    """`previous` holds the files of the run whose weights it starts from, `resumed` those of the slice before."""

    def step(context: StepContext) -> RunResult:
        result = run_rung(*open_job(spec, model, prepared, context), order, previous, resumed, out)
        return result.model_copy(update={"warnings": noted_skips()})

    return within_memory(f"Trial {order.trial}", step, context, out)


def verify(
    spec: JobSpec,
    model: Path,
    prepared: Path,
    runs: Sequence[Run],
    winner: int,
    files: Path,
    out: Path,
    context: StepContext,
) -> Report:
    def step(context: StepContext) -> Report:
        return verify_winner(*open_job(spec, model, prepared, context), runs, winner, files, out)

    return within_memory("Verifying", step, context, out)
