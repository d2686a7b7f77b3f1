"""Where a step runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from prunery.errors import InputError
from pruning.device_timer import Ask, DeviceTimer
from pruning.resources import yield_resources
from pruning.runtimes import runtimes
from pruning.runtimes.base import Runtime
from pruning.runtimes.options import LatencyOptions
from pruning.skips import collecting_skips
from pruning.timers import LocalTimer, Timer
from pruning.timing.lock import working_on


@dataclass(frozen=True)
class StepContext:
    device: str = "cpu"
    threads: int | None = None
    progress: Callable[[str], None] = lambda line: None
    """Receives the lines of the job's log."""
    should_stop: Callable[[], bool] = lambda: False
    """Whether the job has been cancelled, so that a fine-tune should score and save what it has."""
    rows_divisor: int = 1
    """Above 1 after memory has run out: batches and calibration data are so many times smaller."""
    ask_device: Ask | None = None
    """Set for a job that is timed on the user's own device."""

    @contextmanager
    def occupied(self) -> Iterator[None]:
        if self.threads:
            torch.set_num_threads(self.threads)
        if self.device.startswith("cuda"):
            # Whatever asks about "the" card, as autocast does, would otherwise start a context on the first.
            torch.cuda.set_device(torch.device(self.device).index or 0)
        with working_on(self.device), collecting_skips():
            yield_resources()
            yield

    def runtime(self, options: LatencyOptions) -> Runtime:
        kind = runtimes()[options.runtime]
        if remedy := kind.missing():
            raise InputError("runtime_missing", f"This machine cannot use the runtime {kind.name}.", remedy)
        return kind(self._timing_device(options), options.threads, options.dtype)

    def timer(self, options: LatencyOptions) -> Timer:
        runtime = self.runtime(options)
        return DeviceTimer(runtime, self.ask_device) if self.ask_device else LocalTimer(runtime)

    def _timing_device(self, options: LatencyOptions) -> str:
        if options.device == "cpu":
            return "cpu"
        if not torch.cuda.is_available():
            detail = "Latency is to be measured on CUDA, but this machine has no GPU that torch can use."
            raise InputError("no_cuda", detail, "Measure latency on the CPU, or run on a machine with a GPU.")
        return self.device if ":" in self.device else "cuda:0"
