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
from pruning.plan import Plan
from pruning.skips import noted_skips
from pruning.timing.hardware import describe_hardware
from search.model_summary import ModelSummary
from search.records import Preparation, RunResult
from search.report import Report
from search.runs import Run, Step
from search.spec import JobSpec
from search.steps import converting, preparing
from search.steps.context import StepContext
from search.steps.offline import inspect_model
from search.steps.prepared_job import open_job
from search.steps.recovery import within_memory
from search.steps.running import run_step
from search.steps.verifying import verify_winner

__all__ = [
    "StepContext",
    "analyse_dataset",
    "analyse_model",
    "check_card",
    "describe_hardware",
    "prepare",
    "prepare_conversion",
    "run",
    "verify",
]


def analyse_model(name: str, out: Path, context: StepContext) -> ModelSummary:
    """`name` is that of a `.pt2` file; or of a hub model or a library's zipped folder, which is exported to `out`."""
    with context.occupied():
        return inspect_model(libraries.as_archive(name, out / MODEL_FILE), CutOptions())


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

    def attempt(context: StepContext) -> Preparation:
        return preparing.prepare(spec, model, data, validation, test, out, context, everyone)

    return within_memory("Preparing", attempt, context, out)


def prepare_conversion(
    spec: JobSpec, model: Path, inherited: Path, preparation: Preparation, plan: Plan, out: Path, context: StepContext
) -> Preparation:
    """`inherited` has the data and the weights of the job that `preparation` and `plan` come from."""

    def attempt(context: StepContext) -> Preparation:
        return converting.prepare_conversion(spec, model, inherited, preparation, plan, out, context)

    return within_memory("Preparing", attempt, context, out)


def run(
    spec: JobSpec,
    model: Path,
    prepared: Path,
    preparation: Preparation,
    step: Step,
    source: Path | None,
    resumed: Path | None,
    out: Path,
    context: StepContext,
) -> RunResult:
    """`source` holds the files of the run whose weights it starts from, `resumed` those of the slice before."""

    def attempt(context: StepContext) -> RunResult:
        job = open_job(spec, model, prepared, preparation, context)
        return run_step(job, preparation, step, source, resumed, out).model_copy(update={"warnings": noted_skips()})

    return within_memory(f"Trial {step.trial}", attempt, context, out)


def verify(
    spec: JobSpec,
    model: Path,
    prepared: Path,
    preparation: Preparation,
    runs: Sequence[Run],
    winner: int,
    files: Path,
    out: Path,
    context: StepContext,
) -> Report:
    def attempt(context: StepContext) -> Report:
        return verify_winner(
            open_job(spec, model, prepared, preparation, context), preparation, runs, winner, files, out
        )

    return within_memory("Verifying", attempt, context, out)
