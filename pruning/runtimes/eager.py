"""Plain PyTorch. On a CPU, half precision is `torch.autocast` around the float32 file.

On a card it runs as people deploy it there: with half weights, channels last, and from a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pruning.runtimes import autocast
from pruning.runtimes.base import Artifact, Runtime, Source
from pruning.skips import note_skip

if TYPE_CHECKING:
    from torch import Tensor, fx

    from pruning.graph.network import Signature

_LINES = """\
import torch
from torch.export.passes import move_to_device_pass

model = move_to_device_pass(torch.export.load("model.pt2"), "cuda").module(){converted}
for weight in model.parameters():
    weight.data = weight.data.to(memory_format=torch.channels_last) if weight.ndim == 4 else weight.data
inputs = [x.to("cuda", torch.{dtype}) if x.is_floating_point() else x.to("cuda") for x in inputs]
inputs = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
graph = torch.cuda.CUDAGraph()
with torch.no_grad(), torch.autocast("cuda", {autocast}, cache_enabled=False):
    for _ in range(3):
        model(*inputs)
    with torch.cuda.graph(graph):
        outputs = model(*inputs)
graph.replay()  # This is what is timed. Copy new rows into `inputs` first, and then read `outputs`.
"""


class Eager(Runtime):
    name = "torch"
    shipped = "model.pt2"
    dtypes = ("float32", "float16", "bfloat16")

    @property
    def loading_adds_overhead(self) -> bool:
        """A loaded file checks and unpacks its arguments on every call, which a replay skips."""
        return not self.is_on_card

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
        module = (program if self.device == "cpu" else move_to_device_pass(program, self.device)).module()
        return self._artifact(module, flat_callable(module, signature), signature)

    def draft(self, source: Source) -> Artifact:
        network = source.network
        own = network.to(self.device) if self.is_on_card or str(network.device) != self.device else network
        return self._artifact(own.module, own, network.signature)

    def as_deployed(self, call: Callable[[], Any]) -> Callable[[], Any]:
        from prunery._export import first_lines
        from pruning import cuda_graphs
        from pruning.out_of_memory import raise_if_out_of_memory

        if not self.is_on_card:
            return call
        with cuda_graphs.on_side_stream():
            for _ in range(cuda_graphs.WARM_UP_CALLS):
                call()
        try:
            return cuda_graphs.record(call)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            note_skip(f"The model was timed without a CUDA graph, which cannot hold it: {first_lines(error)}")
            return call

    def timing_lines(self) -> str | None:
        is_half = self.dtype != "float32"
        converted, mode = (f".to(torch.{self.dtype})", f"torch.{self.dtype}") if is_half else ("", "enabled=False")
        return _LINES.format(dtype=self.dtype, converted=converted, autocast=mode) if self.is_on_card else None

    def tf32(self) -> list[str]:
        return autocast.tf32_layers(self)

    def _artifact(self, module: fx.GraphModule, model: Callable[..., list[Tensor]], signature: Signature) -> Artifact:
        """`model` calls `module`, which on a card is converted in place."""
        from pruning.card_layout import convert_for_card

        call = model if self.dtype == "float32" else autocast.computing_in(self)(model)
        convert = convert_for_card(module, call, signature, self.device, self.dtype) if self.is_on_card else None

        def bind(inputs: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
            return partial(call, *(convert(tensor) if convert else tensor.to(self.device) for tensor in inputs))

        return Artifact(bind, partial(autocast.in_own_types, signature))
