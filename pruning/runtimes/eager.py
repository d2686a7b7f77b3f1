"""Plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pruning.runtimes.base import Artifact, Runtime, Source

if TYPE_CHECKING:
    from torch import Tensor

    from pruning.graph.network import Signature


class Eager(Runtime):
    name = "torch"
    shipped = "model.pt2"
    # A loaded file checks and unpacks its arguments on every call.
    loading_adds_overhead = True

    def build(self, source: Source, folder: Path) -> None:
        from pruning.archive.writer import write

        # A result's folder already holds this file.
        if not (folder / self.shipped).exists():
            write(source.network, folder / self.shipped)

    def load(self, folder: Path, signature: Signature) -> Artifact:
        import torch
        from torch.export.passes import move_to_device_pass

        from pruning.archive.writer import flat_callable

        program = torch.export.load(folder / self.shipped)
        program = program if self.device == "cpu" else move_to_device_pass(program, self.device)
        return self._artifact(flat_callable(program.module(), signature))

    def draft(self, source: Source) -> Artifact:
        network = source.network
        return self._artifact(network if str(network.device) == self.device else network.to(self.device))

    def _artifact(self, model: Callable[..., list[Tensor]]) -> Artifact:
        return Artifact(lambda inputs: partial(model, *(tensor.to(self.device) for tensor in inputs)))
