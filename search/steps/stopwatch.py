"""Timing candidates against a job's dense model."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.export.passes import move_to_device_pass

from pruning.archive.writer import flat_callable
from pruning.data.dataset import Dataset
from pruning.graph.network import Network, Signature
from pruning.options import LatencyOptions
from pruning.scoring import Model
from pruning.timing.clock import PairedTiming, time_paired
from pruning.timing.hardware import describe_hardware
from pruning.timing.runtimes import RUNTIMES, Call
from search.records import Timing
from search.spec import JobSpec

# Seconds and turns.
SHORT, LONG, FINAL = (0.3, 3), (1.5, 7), (4.0, 13)
_FINAL_SHARE, _LONGEST_FINAL = 0.025, 30.0


def final_length(spec: JobSpec) -> tuple[float, int]:
    """A promised speed-up gets a share of the budget: on a busy host, a few turns can be 5% off."""
    wanted = _FINAL_SHARE * (spec.budget.seconds or 0) if spec.goal.speedup else 0
    return max(FINAL[0], min(wanted, _LONGEST_FINAL)), FINAL[1]


class Stopwatch:
    def __init__(self, dense: Network, inputs: Sequence[Tensor], options: LatencyOptions, device: str) -> None:
        self.inputs, self.options, self.device = inputs, options, device
        self.overhead_ms = 0.0
        self._dense = dense

    def time(self, network: Network, length: tuple[float, int]) -> Timing:
        return self.compare(self.dense_call, self.call(network), length, self.overhead_ms)

    def compare(self, dense: Call, candidate: Call, length: tuple[float, int], overhead_ms: float = 0) -> Timing:
        return self._as_timing(time_paired(dense, candidate, self.device, self.options.threads, *length, overhead_ms))

    def call(self, network: Network) -> Call:
        return RUNTIMES[self.options.runtime](network, self.inputs, self.options, self.device)

    def file_call(self, path: Path) -> Call:
        model, inputs = open_file(path, self._dense.signature, self.device), [x.to(self.device) for x in self.inputs]
        return lambda: model(*inputs)

    @cached_property
    def dense_call(self) -> Call:
        return self.call(self._dense)

    def _as_timing(self, result: PairedTiming) -> Timing:
        return Timing(
            latency_ms=result.candidate_ms.value,
            latency_interval=result.candidate_ms.interval,
            dense_latency_ms=result.dense_ms.value,
            speedup=result.speedup.value,
            speedup_interval=result.speedup.interval,
            hardware=describe_hardware(self.device),
        )


def typical_inputs(data: Dataset, size: int) -> tuple[Tensor, ...]:
    """A batch to time. Text is padded to its longest row, so take the batch whose length is the median."""
    random = np.random.default_rng(0)
    draws = [np.resize(random.permutation(len(data))[:size], size) for _ in range(1 if data.lengths is None else 31)]
    if (lengths := data.lengths) is not None:
        draws.sort(key=lambda rows: int(lengths[rows].max()))
    return data.batch(draws[len(draws) // 2]).inputs


def open_file(path: Path, signature: Signature, device: str) -> Model:
    """Load a file that we wrote ourselves, just as its user will. Never give this an upload."""
    program = torch.export.load(path)
    return flat_callable((program if device == "cpu" else move_to_device_pass(program, device)).module(), signature)
