"""That training from a CUDA graph gives what eager steps give."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.gpu_check import Setting, examples, require
from benchmarks.gpu_check.jobs import Finding, prepared
from pruning import cuda_graphs
from pruning.skips import collecting_skips, noted_skips
from pruning.training import distil
from pruning.training.recipe import TRAINED_NORMS

_STEPS = 30
_TOLERANCE = 0.1
"""Of how far training moves the weights."""


def traced(function: Callable[[], Any]) -> Callable[[], Any]:
    """A CPU's stand-in for a graph. Like one, it holds the calls of kernels and none of the Python around them."""
    return torch.no_grad()(make_fx(function)())


@contextmanager
def replaying(record: Callable | None, has_streams: bool = False) -> Iterator[list[int]]:
    """Train from what `record` gives, or eagerly. Yields the number of replays of each recording."""
    replays: list[int] = []

    def counted(function: Callable[[], Any]) -> Callable[[], Any]:
        replay, place = record(function), len(replays)
        replays.append(0)

        def count() -> Any:
            replays[place] += 1
            return replay()

        return count

    with ExitStack() as stack:
        stack.enter_context(patch.object(distil, "_can_replay", lambda *_: True))
        stack.enter_context(patch.object(cuda_graphs, "record", counted))
        if record is None:
            stack.enter_context(patch.object(distil, "ReplayedStep", lambda step: step))
        if not has_streams:
            stack.enter_context(patch.object(cuda_graphs, "on_side_stream", nullcontext))
        yield replays


def replay(setting: Setting) -> Finding:
    solo = prepared(examples.cnn(setting), setting, goal={"macs": 0.5}, budget={"trials": 1})
    is_on_card, trained = setting.kind == "cuda", []
    with solo.context.occupied(), collecting_skips():
        job = solo.open()
        plan = job.cutter.widths.uniform(0.3)
        for record in (None, cuda_graphs.record if is_on_card else traced):
            cut = job.cutter.cut(plan)
            config = distil.DistilConfig(job.splits.train, job.splits.task, 32, None, _STEPS, 0, TRAINED_NORMS)
            with replaying(record, is_on_card) as replays:
                distil.distil(job.analysis, cut, config, setting.folder / "state")
            trained.append(_matrices(cut.network))
        require(len(replays) == 2 and min(replays) > 1, f"It did not replay in both phases. {' '.join(noted_skips())}")
    eager, replayed = trained
    error = float((replayed - eager).norm() / (eager - _matrices(job.cutter.cut(plan).network)).norm())
    require(error < _TOLERANCE, f"Replayed training ends {error:.0%} away from eager training.")
    return f"{sum(replays)} replays of 2 graphs end {error:.1%} away from eager steps.", {"error": error}


def _matrices(network: Any) -> torch.Tensor:
    return torch.cat([weight.detach().flatten() for weight in network.module.parameters() if weight.ndim > 1])
