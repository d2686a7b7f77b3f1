"""What a runtime is: it builds an artifact from a network, loads it, and times and scores what it loaded."""

from __future__ import annotations

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor

    from pruning.graph.network import Network, Signature
    from pruning.scoring import Score, Scorer
    from pruning.timing.clock import Length, PairedTiming


@dataclass(frozen=True)
class Artifact:
    """A model loaded in its runtime. Calling it is like calling its network."""

    bind: Callable[[Sequence[Tensor]], Callable[[], Sequence[Any]]]
    """Converts the inputs to the runtime's own form, which is not timed, and returns the call that is."""

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        import torch

        return [torch.as_tensor(output, device=inputs[0].device) for output in self.bind(inputs)()]


@dataclass(frozen=True)
class Runtime(ABC):
    device: str = "cpu"
    threads: int = 1

    name: ClassVar[str]
    shipped: ClassVar[str]
    """The file that users load."""
    loading_adds_overhead: ClassVar[bool] = False
    """Whether each call of a loaded file takes longer than that of a draft."""

    @abstractmethod
    def build(self, network: Network, inputs: Sequence[Tensor], folder: Path) -> None:
        """Write the files to ship. `inputs` are typical. Raises `PruneryError` if the runtime cannot hold the model."""

    @abstractmethod
    def load(self, folder: Path, signature: Signature) -> Artifact:
        """Load files that `build` wrote, as their user will. They may be deleted afterwards. Never give an upload."""

    def compile(self, network: Network, inputs: Sequence[Tensor]) -> Artifact:
        """Build and load, keeping no file."""
        with tempfile.TemporaryDirectory() as folder:
            self.build(network, inputs, Path(folder))
            return self.load(Path(folder), network.signature)

    def draft(self, network: Network, inputs: Sequence[Tensor]) -> Artifact:
        """For trials. A runtime may have a quicker way to something that runs as the shipped file does."""
        return self.compile(network, inputs)

    def time(
        self, dense: Artifact, candidate: Artifact, inputs: Sequence[Tensor], length: Length, overhead_ms: float = 0
    ) -> PairedTiming:
        from pruning.timing.clock import time_paired

        return time_paired(dense.bind(inputs), candidate.bind(inputs), self.device, self.threads, length, overhead_ms)

    def score(self, artifact: Artifact, scorer: Scorer) -> Score:
        return scorer.score(artifact)
