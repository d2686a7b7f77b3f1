"""Plain PyTorch. Half precision is `torch.autocast` around the float32 file."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pruning.runtimes import autocast
from pruning.runtimes.base import Artifact, Runtime, Source

if TYPE_CHECKING:
    from torch import Tensor

    from pruning.graph.network import Signature


class Eager(Runtime):
    name = "torch"
    shipped = "model.pt2"
    dtypes = ("float32", "float16", "bfloat16")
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
        return self._artifact(flat_callable(program.module(), signature), signature)

    def draft(self, source: Source) -> Artifact:
        network = source.network
        moved = network if str(network.device) == self.device else network.to(self.device)
        return self._artifact(moved, network.signature)

    def tf32(self) -> list[str]:
        return autocast.tf32_layers(self)

    def _artifact(self, model: Callable[..., list[Tensor]], signature: Signature) -> Artifact:
        call = model if self.dtype == "float32" else autocast.computing_in(self)(model)
        return Artifact(
            lambda inputs: partial(call, *(tensor.to(self.device) for tensor in inputs)),
            partial(autocast.in_own_types, signature),
        )
