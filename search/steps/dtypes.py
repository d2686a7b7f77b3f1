"""Checking, before the search, that a model bears the half precision that it is to be timed in."""

from typing import Any

import torch

from prunery._export import first_lines
from prunery.errors import InputError
from pruning.out_of_memory import raise_if_out_of_memory
from search.steps.prepared_job import PreparedJob


@torch.no_grad()
def check_dtype(job: PreparedJob, dense: Any) -> None:
    """Trials are scored in float32, so an overflow would otherwise show only when the winner is verified."""
    dtype = job.spec.latency.dtype
    if dtype == "float32":
        return
    remedy = f"Choose the dtype {'bfloat16, which has the range of float32, or ' * (dtype == 'float16')}float32."
    inputs = job.scorer.rows.batch(0, job.context.device).inputs
    try:
        outputs = job.stopwatch.timer.outputs(dense, inputs)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        detail = f"The dense model does not run in {dtype}: {first_lines(error)}"
        raise InputError("dtype_unsupported", detail, remedy) from error
    exact = job.dense(*(tensor.clone() for tensor in inputs))
    if any((theirs.isfinite() & ~ours.isfinite()).any() for ours, theirs in zip(outputs, exact, strict=True)):
        raise InputError("dtype_unsupported", f"The dense model overflows in {dtype}, and gives NaN or inf.", remedy)
