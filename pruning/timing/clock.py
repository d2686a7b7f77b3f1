"""Timing a candidate against the dense model. They take turns, so that a change in the machine's load hits both."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import bdtr

from pruning.timing.lock import alone_on
from pruning.timing.timer import stopwatch, take_turns

Inference = Callable[[], object]
LEAST_TURNS = 6
"""With fewer, even the whole range of the turns holds their median less than 95% of the time."""


class Length(NamedTuple):
    """A timing lasts at least so many seconds, and so many turns."""

    seconds: float
    turns: int
    needs_interval: bool = True

    @property
    def least_turns(self) -> int:
        return max(self.turns, LEAST_TURNS) if self.needs_interval else self.turns


@dataclass(frozen=True)
class Estimate:
    """A median with its 95% interval."""

    value: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, samples: np.ndarray) -> "Estimate":
        ordered, count = np.sort(samples), len(samples)
        # The median lies below the sample of this rank with a probability of at most 2.5%.
        low = max(0, int((bdtr(np.arange(count), count, 0.5) <= 0.025).sum()) - 1)
        return cls(float(np.median(ordered)), (float(ordered[low]), float(ordered[count - 1 - low])))


@dataclass(frozen=True)
class PairedTiming:
    dense_ms: Estimate
    candidate_ms: Estimate
    speedup: Estimate
    was_alone: bool
    """False if another of our processes kept computing, or held the lock while stopped."""

    @classmethod
    def of(cls, turns: np.ndarray, overhead_ms: float, was_alone: bool) -> "PairedTiming":
        """`turns` has a row of two seconds for each."""
        first, second = (turns * 1000 + overhead_ms).T
        return cls(Estimate.of(first), Estimate.of(second), Estimate.of(first / second), was_alone)


def time_paired(
    dense: Inference, candidate: Inference, device: str, threads: int, length: Length, overhead_ms: float = 0
) -> PairedTiming:
    """`overhead_ms` is added to every call of each."""
    with alone_on(device) as was_alone, quiet(threads), torch.no_grad():
        calls = [
            _on_card(call, device) if device.startswith("cuda") else stopwatch(call) for call in (dense, candidate)
        ]
        turns = take_turns(calls, length.seconds, length.least_turns)
    return PairedTiming.of(np.array(turns), overhead_ms, was_alone)


@contextmanager
def quiet(threads: int) -> Iterator[None]:
    before, collecting = torch.get_num_threads(), gc.isenabled()
    torch.set_num_threads(threads)
    gc.disable()
    try:
        yield
    finally:
        torch.set_num_threads(before)
        if collecting:
            gc.enable()


def _on_card(call: Inference, device: str) -> Callable[[], float]:
    def once() -> float:
        with torch.cuda.device(device):
            begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            begin.record()
            call()
            end.record()
            end.synchronize()
            return begin.elapsed_time(end) / 1000

    # The first call chooses kernels, and says nothing of how long the others take.
    once()
    return once
