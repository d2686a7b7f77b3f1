"""Where built files are timed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from pruning.graph.network import Signature
from pruning.runtimes.base import Artifact, Runtime, Source
from pruning.timing import clock
from pruning.timing.clock import Length, PairedTiming
from pruning.timing.hardware import describe_hardware

Loaded = TypeVar("Loaded")
"""A model in the form in which a timer holds it."""


@dataclass(frozen=True)
class Timer(ABC, Generic[Loaded]):
    """Takes built files and inputs, and returns paired timings and outputs."""

    runtime: Runtime
    is_local: ClassVar[bool] = True
    """Whether it runs a file with the very kernels that score it."""

    @property
    @abstractmethod
    def hardware(self) -> str: ...

    @abstractmethod
    def load(self, folder: Path, signature: Signature, at_hand: Artifact | None = None) -> Loaded:
        """The files may be deleted afterwards. `at_hand` is the same files, if this process has loaded them."""

    @abstractmethod
    def draft(self, source: Source) -> Loaded:
        """The quickest way to something that is as fast as the file would be."""

    @abstractmethod
    def time(
        self, dense: Loaded, candidate: Loaded, inputs: Sequence[Tensor], length: Length, overhead_ms: float = 0
    ) -> PairedTiming:
        """The two take turns. `overhead_ms` is added to every call of each."""

    @abstractmethod
    def outputs(self, model: Loaded, inputs: Sequence[Tensor]) -> list[Tensor]: ...


class LocalTimer(Timer[Artifact]):
    """In this process."""

    @property
    def hardware(self) -> str:
        return describe_hardware(self.runtime.device)

    def load(self, folder: Path, signature: Signature, at_hand: Artifact | None = None) -> Artifact:
        return at_hand or self.runtime.load(folder, signature)

    def draft(self, source: Source) -> Artifact:
        return self.runtime.draft(source)

    def time(
        self, dense: Artifact, candidate: Artifact, inputs: Sequence[Tensor], length: Length, overhead_ms: float = 0
    ) -> PairedTiming:
        with torch.no_grad():
            first, second = (self.runtime.as_deployed(model.bind(inputs)) for model in (dense, candidate))
        return clock.time_paired(first, second, self.runtime.device, self.runtime.threads, length, overhead_ms)

    def outputs(self, model: Artifact, inputs: Sequence[Tensor]) -> list[Tensor]:
        return model(*(tensor.clone() for tensor in inputs))
