"""The types and the layout in which people run a torch model on a card."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, fx

from prunery._export import first_lines
from pruning.archive.samples import sample_inputs
from pruning.graph.arguments import operator_name
from pruning.graph.network import Signature
from pruning.graph.recurrent import flatten_recurrent_weights
from pruning.out_of_memory import raise_if_out_of_memory
from pruning.plan import Dtype
from pruning.skips import note_skip


@torch.no_grad()
def convert_for_card(
    module: fx.GraphModule, call: Callable[..., object], signature: Signature, device: str, dtype: Dtype
) -> Callable[[Tensor], Tensor]:
    """Give the module half weights and the channels-last layout, in place. Returns what does the same to an input."""

    def convert(layout: torch.memory_format, tensor: Tensor) -> Tensor:
        kind = getattr(torch, dtype) if tensor.is_floating_point() and dtype != "float32" else tensor.dtype
        return tensor.to(device, kind, memory_format=layout if tensor.ndim == 4 else torch.preserve_format)

    def lay_out(layout: torch.memory_format) -> Callable[[Tensor], Tensor]:
        for weight in module.parameters():
            weight.data = convert(layout, weight.data)
        flatten_recurrent_weights(module)
        return partial(convert, layout)

    if dtype != "float32":
        module.to(getattr(torch, dtype))
    if not any(weight.ndim == 4 for weight in module.parameters()) or reads_by_stride(module.graph):
        return lay_out(torch.contiguous_format)
    convert_input = lay_out(torch.channels_last)
    try:
        call(*map(convert_input, sample_inputs(signature)))
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        note_skip(f"The model was timed without the channels-last layout, which it refuses: {first_lines(error)}")
        return lay_out(torch.contiguous_format)
    return convert_input


def reads_by_stride(graph: fx.Graph) -> bool:
    """Such a graph raises no error in another layout: it computes something else."""
    return any(operator_name(node).startswith("as_strided") for node in graph.nodes if node.op == "call_function")
