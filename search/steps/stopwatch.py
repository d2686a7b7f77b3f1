"""Timing candidates against a job's dense model."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from pruning.data.dataset import Dataset
from pruning.graph.network import Network
from pruning.runtimes.base import Artifact, Runtime
from pruning.timing.clock import Length
from pruning.timing.hardware import describe_hardware
from search.records import Timing
from search.spec import JobSpec

SHORT, LONG, FINAL = Length(0.3, 3), Length(1.5, 7), Length(4.0, 13)
_FINAL_SHARE, _LONGEST_FINAL = 0.025, 30.0


def final_length(spec: JobSpec) -> Length:
    """A promised speed-up gets a share of the budget: on a busy host, a few turns can be 5% off."""
    wanted = _FINAL_SHARE * (spec.budget.seconds or 0) if spec.goal.speedup else 0
    return Length(max(FINAL.seconds, min(wanted, _LONGEST_FINAL)), FINAL.turns)


class Stopwatch:
    def __init__(self, dense: Network, inputs: Sequence[Tensor], runtime: Runtime) -> None:
        self.inputs, self.runtime = inputs, runtime
        self.overhead_ms = 0.0
        """Added to every call of a draft."""
        self._dense = dense

    def time(self, network: Network, length: Length) -> Timing:
        return self.compare(self.dense_draft, self.runtime.draft(network, self.inputs), length, self.overhead_ms)

    def time_files(self, folder: Path, length: Length) -> Timing:
        """Time the shipped file against the dense model, built and loaded in the same way."""
        shipped = self.runtime.load(folder, self._dense.signature)
        return self.compare(self.runtime.compile(self._dense, self.inputs), shipped, length)

    def compare(self, dense: Artifact, candidate: Artifact, length: Length, overhead_ms: float = 0) -> Timing:
        result = self.runtime.time(dense, candidate, self.inputs, length, overhead_ms)
        return Timing(
            latency_ms=result.candidate_ms.value,
            latency_interval=result.candidate_ms.interval,
            dense_latency_ms=result.dense_ms.value,
            speedup=result.speedup.value,
            speedup_interval=result.speedup.interval,
            hardware=describe_hardware(self.runtime.device),
        )

    @cached_property
    def dense_draft(self) -> Artifact:
        return self.runtime.draft(self._dense, self.inputs)


def typical_inputs(data: Dataset, size: int) -> tuple[Tensor, ...]:
    """A batch to time. Text is padded to its longest row, so take the batch whose length is the median."""
    random = np.random.default_rng(0)
    draws = [np.resize(random.permutation(len(data))[:size], size) for _ in range(1 if data.lengths is None else 31)]
    if (lengths := data.lengths) is not None:
        draws.sort(key=lambda rows: int(lengths[rows].max()))
    return data.batch(draws[len(draws) // 2]).inputs
