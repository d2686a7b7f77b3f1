"""Write a network as a `.pt2` file that needs only torch, called just as the dense model was."""

import inspect
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from prunery._batch_axes import BATCH_AXES_FILE
from prunery._export import save_program
from prunery._torch_internals import any_recurrent_length, drop_guards, drop_loop_symbols, share_state
from pruning.archive.calls import Call
from pruning.archive.samples import sample_inputs
from pruning.graph.batch_axes import as_original, original_inputs, outputs_by_row
from pruning.graph.network import Dynamic, Network, Signature, TensorInfo
from pruning.origin.record import ORIGIN_FILE


def write(network: Network, path: Path | str) -> None:
    extras = {name: text for name, text in network.extras.items() if name != ORIGIN_FILE}
    extras[BATCH_AXES_FILE] = json.dumps((network.signature.original or network.signature).input_axes)
    save_program(export_network(network), Path(path), extras)


def export_network(network: Network, *, flat: bool = False) -> ExportedProgram:
    """Trace the graph again, which finds every inner shape anew. `flat` leaves out the user's nesting."""
    network = as_original(network)
    signature = network.signature
    call: Call = Call.flat(signature) if flat else signature.call
    inputs = sample_inputs(signature)
    args, kwargs = call.nest_inputs(inputs)
    shapes = torch.export.ShapesCollection()
    for tensor, info in zip(inputs, signature.inputs.values(), strict=True):
        shapes[tensor] = dynamic_axes(info, signature)
    with warnings.catch_warnings(), any_recurrent_length():
        warnings.simplefilter("ignore")
        program = torch.export.export(_as_module(_on_cpu(network), call), args, kwargs, dynamic_shapes=shapes)
    # The graph has no branches, so its guards only record which kernel was chosen, and some would refuse batch 1.
    drop_guards(program)
    drop_loop_symbols(program)
    _drop_metadata_assertions(program)
    return program


def flat_callable(module: Callable[..., Any], signature: Signature) -> Callable[..., list[Tensor]]:
    """`module`, which is called as the user's model is, as one that is called like a network of this signature."""

    def run(*inputs: Tensor) -> list[Tensor]:
        args, kwargs = signature.call.nest_inputs(original_inputs(signature, inputs))
        return outputs_by_row(signature, signature.call.flatten_outputs(module(*args, **kwargs)))

    return run


def _on_cpu(network: Network) -> Network:
    """A view into a larger tensor would save all of that one's storage, so such a network is copied too."""
    compact = all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in network.tensors.values())
    return network if compact and network.device.type == "cpu" else network.to("cpu")


def dynamic_axes(info: TensorInfo, signature: Signature) -> dict[int, Any]:
    axes = {}
    for axis, size in enumerate(info.shape):
        if isinstance(size, Dynamic):
            least, greatest = signature.ranges.get(size.expression, (1, None))
            axes[axis] = Dim.DYNAMIC(min=least, max=greatest)
    return axes


def _as_module(network: Network, call: Call) -> nn.Module:
    """A module with the network's tensors at their own names, and the user's arguments."""
    run_graph = type(network.module).forward
    parameters = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            for name in ("self", *call.names, *call.kwargs)
        ]
    )

    class Pruned(nn.Module):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return call.nest_outputs(run_graph(self, *call.flatten_inputs(args, kwargs)))

        forward.__signature__ = parameters  # type: ignore[attr-defined]

    module = Pruned()
    share_state(network.module, module)
    return module


def _drop_metadata_assertions(program: ExportedProgram) -> None:
    """They name the CPU, and would stop the loaded model from moving to another device."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        program.graph.erase_node(node)
    program.graph_module.recompile()
