"""Timing candidates against a job's dense model."""

import tempfile
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pruning.data.dataset import Dataset
from pruning.runtimes.base import Artifact, Source
from pruning.skips import note_skip
from pruning.timers import Timer
from pruning.timing.clock import LEAST_TURNS, Length
from search.records import Timing
from search.spec import JobSpec

SHORT, LONG, FINAL = Length(0.3, LEAST_TURNS), Length(1.5, 7), Length(4.0, 13)
BASELINE = Length(4.0, 9)
GLANCE, PROBE = Length(0.4, 2, needs_interval=False), Length(1.5, 3, needs_interval=False)
"""While preparing. A quick model fills the seconds with many turns, and a slow one's turns vary little."""
_TIMING_SHARE = 0.1
_FINAL_SHARE, _LONGEST_FINAL = 0.025, 30.0


def final_length(spec: JobSpec) -> Length:
    """A promised speed gets a share of the budget: on a busy host, a few turns can be 5% off."""
    wanted = _FINAL_SHARE * (spec.budget.seconds or 0) if spec.goal.is_timed else 0
    return Length(max(FINAL.seconds, min(wanted, _LONGEST_FINAL)), FINAL.turns)


def length_after(seconds: float) -> Length:
    """For a candidate that took so long to make. The dearer it was, the less a wrong timing can be afforded."""
    return Length(min(max(SHORT.seconds, _TIMING_SHARE * seconds), FINAL.seconds), SHORT.turns)


class Stopwatch:
    def __init__(self, dense: Source, timer: Timer, folder: Path) -> None:
        """The dense model's own file is built into `folder` when it is first needed, unless it is there already."""
        self.inputs, self.timer, self.runtime = dense.inputs, timer, timer.runtime
        self.overhead_ms = 0.0
        """Added to every call of a draft."""
        self._dense, self._folder = dense, folder

    def time_draft(self, source: Source, length: Length | None = None) -> Timing:
        dense, start = self.dense_draft, time.monotonic()
        draft = self.timer.draft(source)
        return self.compare(dense, draft, length or length_after(time.monotonic() - start), self.overhead_ms)

    def time_files(self, folder: Path, length: Length, at_hand: Artifact | None = None) -> Timing:
        """Time a file against the dense model, built and loaded in the same way."""
        return self.compare(self.dense_file, self.timer.load(folder, self._dense.network.signature, at_hand), length)

    def compare(self, dense: Any, candidate: Any, length: Length, overhead_ms: float = 0) -> Timing:
        """Of two models that the timer has loaded."""
        result = self.timer.time(dense, candidate, self.inputs, length, overhead_ms)
        if not result.was_alone:
            note_skip(
                "Another Prunery process on this host did not pause for a timing, so the latency may be too high."
            )
        return Timing(
            latency_ms=result.candidate_ms.value,
            latency_interval=result.candidate_ms.interval,
            dense_latency_ms=result.dense_ms.value,
            speedup=result.speedup.value,
            speedup_interval=result.speedup.interval,
            hardware=self.timer.hardware,
            dtype=self.dtype,
            tf32=self.runtime.tf32() if self.dtype == "float32" else [],
        )

    @cached_property
    def dtype(self) -> str:
        """What was asked for, unless the model is in half precision of itself."""
        weights = [weight for weight in self._dense.network.tensors.values() if weight.is_floating_point()]
        if self.runtime.dtype != "float32" or not weights:
            return self.runtime.dtype
        return str(max(weights, key=Tensor.numel).dtype).removeprefix("torch.")

    @cached_property
    def dense_draft(self) -> Any:
        """Where the file exists, drafts are timed against that, which saves a build."""
        if self._folder.exists() and not self.runtime.loading_adds_overhead:
            return self.dense_file
        return self.timer.draft(self._dense)

    @cached_property
    def dense_file(self) -> Any:
        return self.timer.load(self.dense_folder(), self._dense.network.signature)

    def dense_layer_milliseconds(self) -> dict[str, float]:
        return self.runtime.layer_milliseconds(self.dense_folder(), self._dense) if self.timer.is_local else {}

    @property
    def dense_size_mb(self) -> float:
        return self.runtime.size_mb(self.dense_folder())

    @property
    def known_dense_size_mb(self) -> float | None:
        """None if that would take a build."""
        return self.dense_size_mb if self._folder.exists() else None

    def dense_folder(self) -> Path:
        if not self._folder.exists():
            partial = Path(tempfile.mkdtemp(dir=self._folder.parent))
            self.runtime.build(self._dense, partial)
            partial.rename(self._folder)
        return self._folder


def typical_inputs(data: Dataset, size: int) -> tuple[Tensor, ...]:
    """A batch to time. Text is padded to its longest row, so take the batch whose length is the median."""
    random = np.random.default_rng(0)
    draws = [np.resize(random.permutation(len(data))[:size], size) for _ in range(1 if data.lengths is None else 31)]
    if (lengths := data.lengths) is not None:
        draws.sort(key=lambda rows: int(lengths[rows].max()))
    return data.batch(draws[len(draws) // 2]).inputs
