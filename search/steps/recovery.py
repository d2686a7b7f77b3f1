"""Running a step again with fewer rows at a time, when memory runs out."""

import gc
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from prunery._export import first_lines
from prunery.errors import PruneryError
from pruning.out_of_memory import is_out_of_memory
from pruning.skips import note_skip
from search.steps.context import StepContext
from search.steps.prepared_job import close_job

T = TypeVar("T")
_DIVISORS = (1, 4, 16)


def is_last_try(context: StepContext) -> bool:
    return context.rows_divisor == _DIVISORS[-1]


def within_memory(stage: str, step: Callable[[StepContext], T], context: StepContext, out: Path) -> T:
    """`stage` names the step in messages. `out` is the folder that it writes, which is emptied for another try."""
    for divisor in _DIVISORS:
        with context.occupied():
            if divisor > 1:
                warning = (
                    f"{stage} ran out of memory, so it was done again with batches and calibration data "
                    f"1/{divisor} the size."
                )
                context.progress(warning)
                note_skip(warning)
            try:
                return step(replace(context, rows_divisor=divisor))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                cause = first_lines(error)
        # Only out here has the traceback let go of the failed try's tensors.
        close_job()
        gc.collect()
        torch.cuda.empty_cache()
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True, exist_ok=True)
    raise PruneryError(
        "out_of_memory",
        f"{stage} ran out of memory on {context.device}, even with batches 1/{_DIVISORS[-1]} the size: {cause}",
        "End other programs that use that memory, or use a device with more. A smaller --batch or input may help.",
    )
