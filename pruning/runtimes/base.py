"""What a runtime is: it builds an artifact from a network, loads it, and times and scores what it loaded."""

from __future__ import annotations

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pruning.plan import FLOAT, Dtype, Scheme

if TYPE_CHECKING:
    from torch import Tensor

    from pruning.graph.ledger import Layer
    from pruning.graph.network import Network, Signature


@dataclass(frozen=True)
class Artifact:
    """A model loaded in its runtime. Calling it is like calling its network."""

    bind: Callable[[Sequence[Tensor]], Callable[[], Sequence[Any]]]
    """Converts the inputs to the runtime's own form, which is not timed, and returns the call that is."""
    fetch: Callable[[Sequence[Any]], Sequence[Any]] = lambda outputs: outputs
    """Converts that call's outputs to the network's own types, which is not timed either."""

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        import torch

        return [torch.as_tensor(output, device=inputs[0].device) for output in self.fetch(self.bind(inputs)())]

    def by_row(self, signature: Signature) -> Artifact:
        """From a file that is called as the user's model is, to the network's own layout, with the rows first."""
        from pruning.graph.batch_axes import original_inputs, outputs_by_row

        return Artifact(
            lambda inputs: self.bind(original_inputs(signature, inputs)),
            lambda outputs: outputs_by_row(signature, self.fetch(outputs)),
        )


@dataclass(frozen=True)
class Source:
    """What an artifact is built from."""

    network: Network
    inputs: Sequence[Tensor]
    """Typical ones."""
    layers: Sequence[Layer] = ()
    """Those of the dense model, in the order of its calls. They name the layers in the file."""
    scheme: Scheme = FLOAT
    calibration: Sequence[Sequence[Tensor]] = ()
    """Batches of inputs, for static quantisation."""
    is_draft: bool = False
    """It will not be shipped, so the quickest way to something as fast will do."""
    in_float: Path | None = None
    """A folder with this network's float file, which a runtime may quantise in place of exporting again."""

    def as_original(self) -> Source:
        """With each batch axis where the user's model has it, as the file must."""
        from pruning.graph.batch_axes import as_original, original_inputs

        inputs, *calibration = (original_inputs(self.network.signature, x) for x in (self.inputs, *self.calibration))
        return replace(self, network=as_original(self.network), inputs=inputs, calibration=calibration)


@dataclass(frozen=True)
class Runtime(ABC):
    device: str = "cpu"
    threads: int = 1
    dtype: Dtype = "float32"

    name: ClassVar[str]
    shipped: ClassVar[str]
    """The file that users load."""
    companions: ClassVar[tuple[str, ...]] = ()
    """Files that may go with it."""
    devices: ClassVar[tuple[str, ...]] = ("cpu", "cuda")
    dtypes: ClassVar[tuple[Dtype, ...]] = ("float32",)
    schemes: ClassVar[tuple[Scheme, ...]] = ()
    """Those that it supports beside float."""
    full_range_schemes: ClassVar[tuple[Scheme, ...]] = ()
    """Those that keep 8-bit weights, as they multiply in float without VNNI. The others need 7 bits not to overflow."""
    builds_slowly: ClassVar[bool] = False
    """Whether most trials' latency should be predicted, and only contenders be built."""

    @property
    def is_on_card(self) -> bool:
        return self.device != "cpu"

    @property
    def loading_adds_overhead(self) -> bool:
        """Whether each call of a loaded file takes longer than that of a draft."""
        return False

    @classmethod
    def missing(cls) -> str | None:
        """What to do, if this machine lacks something that the runtime needs."""
        return None

    @abstractmethod
    def build(self, source: Source, folder: Path) -> Collection[str] | None:
        """Write the files to ship, and return the names of the layers that are int8, if any.

        Raises `PruneryError` if the runtime cannot hold the model.
        """

    @abstractmethod
    def load(self, folder: Path, signature: Signature) -> Artifact:
        """Load files that `build` wrote, as their user will. They may be deleted afterwards. Never give an upload."""

    def as_deployed(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """An artifact's bound call, in the form that is timed."""
        return call

    def timing_lines(self) -> str | None:
        """Python that runs the shipped file as it was timed, if loading it plainly does not."""
        return None

    def input_note(self, source: Source) -> str | None:
        """A sentence on the sizes that the shipped file takes, if it takes fewer than the network does."""
        return None

    def layer_milliseconds(self, folder: Path, source: Source) -> dict[str, float]:
        """By layer, in the files that `source` gave. Empty if this runtime has no profiler."""
        return {}

    def tf32(self) -> list[str]:
        """The kinds of float32 layer that round their inputs to TF32 here, as they do for a user by default."""
        return []

    def size_mb(self, folder: Path) -> float:
        return sum(file.stat().st_size for file in self.files_in(folder)) / 1e6

    def files_in(self, folder: Path) -> list[Path]:
        return [folder / name for name in (self.shipped, *self.companions) if (folder / name).exists()]

    def compile(self, source: Source) -> Artifact:
        """Build and load, keeping no file."""
        with tempfile.TemporaryDirectory() as folder:
            self.build(source, Path(folder))
            return self.load(Path(folder), source.network.signature)

    def draft(self, source: Source) -> Artifact:
        return self.compile(replace(source, is_draft=True))
