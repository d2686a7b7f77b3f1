"""Timing a candidate against the dense model. They take turns, so that a change in the machine's load hits both."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import bdtr

from pruning.timing.lock import alone_on

Inference = Callable[[], object]
_TURN_SECONDS, _SLOW_SECONDS = 0.005, 0.02
LEAST_TURNS = 6
"""With fewer, even the whole range of the turns holds their median less than 95% of the time."""


class Length(NamedTuple):
    """A timing lasts at least so many seconds, and so many turns."""

    seconds: float
    turns: int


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


def time_paired(
    dense: Inference, candidate: Inference, device: str, threads: int, length: Length, overhead_ms: float = 0
) -> PairedTiming:
    """`overhead_ms` is added to every call of each."""
    with alone_on(device) as was_alone, quiet(threads), torch.no_grad():
        took = [_warm_up(call, device) for call in (dense, candidate)]
        # A quick model gets several calls a turn, since it finds the caches cold and takes a few to fill them.
        turn = max(_TURN_SECONDS, min(max(took), _SLOW_SECONDS) * 2)
        calls = [1 if seconds > _SLOW_SECONDS else max(3, round(turn / seconds)) for seconds in took]
        pairs: list[list[float]] = []
        deadline = time.perf_counter() + length.seconds
        while len(pairs) < max(length.turns, LEAST_TURNS) or time.perf_counter() < deadline:
            pairs.append([_turn(call, count, device) for call, count in zip((dense, candidate), calls, strict=True)])
    first, second = (np.array(pairs) * 1000 + overhead_ms).T
    return PairedTiming(Estimate.of(first), Estimate.of(second), Estimate.of(first / second), was_alone)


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


def _warm_up(call: Inference, device: str) -> float:
    """Returns the seconds that a call takes."""
    first = _once(call, device)
    return first if first > 0.2 and not device.startswith("cuda") else _turn(call, 3, device)


def _turn(call: Inference, count: int, device: str) -> float:
    return float(np.median([_once(call, device) for _ in range(count)]))


def _once(call: Inference, device: str) -> float:
    if not device.startswith("cuda"):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    with torch.cuda.device(device):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        begin.record()
        call()
        end.record()
        end.synchronize()
        return begin.elapsed_time(end) / 1000
