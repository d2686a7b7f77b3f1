"""What comes with a result and was not asked for, such as model.onnx in a job for torch. It never costs the result."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from prunery._export import first_lines
from prunery.errors import PruneryError
from pruning.graph.network import Network
from pruning.onnx.export import largest_difference
from pruning.out_of_memory import raise_if_out_of_memory
from pruning.runtimes.base import Source
from pruning.runtimes.onnx_runtime import OnnxRuntime
from pruning.skips import note_skip
from search.report import OnnxCheck
from search.steps.prepared_job import PreparedJob
from search.steps.recovery import is_last_try

T = TypeVar("T")
log = logging.getLogger(__name__)

_LARGE_GRAPH = 1500
"""Nodes. Beyond them torch's current ONNX exporter takes minutes: too long for a file that is only an extra."""


def extra(job: PreparedJob, make: Callable[[], T], loss: str, files: Iterable[Path] = ()) -> T | None:
    """What `make` returns. If it fails, its `files` are removed, and the report has the sentence `loss` and why."""
    try:
        return make()
    except Exception as error:  # Exporters, runtimes and libraries may raise anything.
        _give_up(job, error, loss, files)
        return None


@torch.no_grad()
def check_onnx(job: PreparedJob, source: Source, pruned: Network, out: Path) -> OnnxCheck:
    """Every result gets a model.onnx if ONNX can express it, whichever runtime it was searched for."""
    runtime = OnnxRuntime()
    try:
        if not (out / runtime.shipped).exists():
            runtime.build(replace(source, is_draft=len(pruned.graph.nodes) > _LARGE_GRAPH), out)
        got = runtime.load(out, pruned.signature)(*source.inputs)
        expected = pruned(*(tensor.clone() for tensor in source.inputs))
        return OnnxCheck(written=True, max_difference=largest_difference(got, expected))
    except Exception as error:
        if job.runtime.shipped == runtime.shipped:
            raise
        files = [out / name for name in (runtime.shipped, *runtime.companions)]
        return OnnxCheck(written=False, reason=_give_up(job, error, f"There is no {runtime.shipped}.", files))


def _give_up(job: PreparedJob, error: Exception, loss: str, files: Iterable[Path]) -> str:
    """Returns the reason."""
    if not is_last_try(job.context):
        raise_if_out_of_memory(error)
    log.debug(loss, exc_info=error)
    for path in files:
        path.unlink(missing_ok=True)
    reason = error.detail if isinstance(error, PruneryError) else first_lines(error)
    note_skip(f"{loss} {reason}")
    return reason
