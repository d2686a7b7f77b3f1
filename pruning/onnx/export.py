"""A network as an ONNX model.

What is shipped comes from torch's current exporter. The TorchScript exporter is several times quicker, so drafts use
it, and only it leaves the length of an LSTM free. Each stands in where the other fails, and a result is used only after
it has matched the network.
"""

import contextlib
import io
import itertools
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, fx

from prunery._export import agree
from prunery._torch_internals import silence_onnx_log
from prunery.errors import PruneryError
from pruning.archive.samples import sample_inputs
from pruning.archive.targets import SIZE_FUNCTIONS
from pruning.archive.writer import export_network
from pruning.graph.ledger import Layer
from pruning.graph.network import Dynamic, Network, Signature
from pruning.onnx import attention
from pruning.onnx.bfloat16 import has_bfloat16, in_float32, widened
from pruning.onnx.files import write
from pruning.onnx.layer_norms import keep_additions_apart
from pruning.onnx.layers import name_layers
from pruning.onnx.sessions import bind, open_session
from pruning.skips import note_skip
from pruning.structure.ultralytics_code import onnx_metadata

OPSET = 18
_TOLERANCE = 1e-2
_MISMATCH = "it gives other outputs than the network"

aten = torch.ops.aten
log = logging.getLogger(__name__)


def to_onnx(
    network: Network,
    inputs: Sequence[Tensor],
    layers: Sequence[Layer] = (),
    is_draft: bool = False,
    fuses: bool = False,
) -> ir.Model:
    """The inputs keep their names and dynamic dimensions. Raises `PruneryError` if ONNX cannot express the model.

    `fuses` makes the graph for ONNX Runtime on the CPU, with an operator that only it has.
    """
    network = network if network.device.type == "cpu" else network.to("cpu")
    network = in_float32(network) if has_bfloat16(network) else network
    inputs = tuple(widened(tensor.cpu()) for tensor in inputs)
    # The current exporter fixes the length of an LSTM or a GRU.
    is_recurrent = any(node.target in (aten.lstm.input, aten.gru.input) for node in network.graph.nodes)
    exporters = [_by_tracing, _by_export] if is_draft or is_recurrent else [_by_export, _by_tracing]
    forms = [attention.with_fused_attention(network)] if fuses and attention.has_attention(network) else []
    errors: list[Exception] = []
    with _quietly():
        for form, export in itertools.product([*forms, network], exporters):
            try:
                model = export(form, network, inputs)
            except Exception as error:  # Neither exporter's errors share a base class.
                log.debug("An ONNX export failed: %s", error)
                errors.append(error)
                continue
            if forms and form is network:
                note_skip(f"Attention is not fused in the ONNX file: {_root_cause(errors[0])}.")
            if fuses:
                keep_additions_apart(model)
            # Stack traces would hold this machine's paths.
            ClearMetadataAndDocStringPass()(model)
            name_layers(model, network, layers)
            model.metadata_props.update(onnx_metadata(network))
            return model
    raise _inexpressible(_root_cause(errors[-len(exporters)])) from errors[-len(exporters)]


def largest_difference(ones: Sequence[Tensor], others: Sequence[Tensor]) -> float:
    """Between two models' outputs. What is not finite counts as zero."""
    gaps = [
        (a.double().nan_to_num(0, 0, 0) - b.double().nan_to_num(0, 0, 0)).abs()
        for a, b in zip(ones, others, strict=True)
    ]
    return max((float(gap.max()) for gap in gaps if gap.numel()), default=0)


def output_names(signature: Signature) -> list[str]:
    """An output's path, unless that is a bare position or an input's name."""
    if list(signature.outputs) == ["0"] and "output" not in signature.inputs:
        return ["output"]
    return [f"output_{path}" if path[0].isdigit() or path in signature.inputs else path for path in signature.outputs]


def _by_tracing(form: Network, network: Network, inputs: tuple[Tensor, ...]) -> ir.Model:
    """`form` is what is exported, and `network` what the result must match."""
    signature, file = network.signature, io.BytesIO()
    infos = {**signature.inputs, **dict(zip(output_names(signature), signature.outputs.values(), strict=True))}
    module = _with_traceable_sizes(form).module
    # The exporter turns its log on as it starts, and would print the whole graph on failure.
    module.register_forward_pre_hook(lambda *_: silence_onnx_log())
    torch.onnx.export(
        module,
        tuple(tensor.clone() for tensor in inputs),
        file,  # type: ignore[arg-type]
        dynamo=False,
        opset_version=OPSET,
        input_names=list(signature.inputs),
        output_names=output_names(signature),
        dynamic_axes={
            name: {axis: size.expression for axis, size in enumerate(info.shape) if isinstance(size, Dynamic)}
            for name, info in infos.items()
        },
    )
    with file:
        model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    attention.complete(model)
    # This exporter can be silently wrong, above all at another batch than the one that it traced.
    other_inputs = sample_inputs(signature, 2 if inputs[0].ndim and len(inputs[0]) == 1 else 1)
    if not all(agree(*pair) for pair in zip(*_both_outputs(model, network, other_inputs), strict=True)):
        raise ValueError(_MISMATCH)
    return model


def _by_export(form: Network, network: Network, inputs: tuple[Tensor, ...]) -> ir.Model:
    program = torch.onnx.export(
        export_network(form, flat=True),
        dynamo=True,
        verbose=False,
        input_names=list(network.signature.inputs),
        output_names=output_names(network.signature),
    )
    assert program is not None
    _widen_scatter_indices(program.model)
    attention.complete(program.model)
    for ours, theirs in zip(*_both_outputs(program.model, network, inputs), strict=True):
        if largest_difference([ours], [theirs]) > _TOLERANCE * max(largest_difference([ours], [ours * 0]), 1):
            raise ValueError(_MISMATCH)
    return program.model


def _widen_scatter_indices(model: ir.Model) -> None:
    """ONNX wants them in int64, and the exporter leaves those of an overlap-add (istft) in int32."""
    for node in list(model.graph):
        if node.op_type == "ScatterND" and (indices := node.inputs[1]) and indices.dtype != ir.DataType.INT64:
            cast = ir.node("Cast", [indices], {"to": ir.DataType.INT64}, name=f"{node.name}/Cast")
            cast.outputs[0].name = f"{node.name}/indices"
            model.graph.insert_before(node, cast)
            node.replace_input_with(1, cast.outputs[0])


def _with_traceable_sizes(network: Network) -> Network:
    """The tracer follows a size only through torch's Python functions; `torch.ops` would bake in its value."""
    graph = network.copy_graph()
    sizes: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target is aten.sym_size.int:
            node.op, node.target = "call_method", "size"
            sizes.add(node)
        elif node.target is aten.diff.default:
            node.target = _diff
        elif node.target is aten.cumsum.default and "info" in node.meta:
            # ONNX has no sum of booleans, and the exporter casts only when it is given a type.
            node.update_kwarg("dtype", node.meta["info"].dtype)
        elif sizes.intersection(node.all_input_nodes):
            if node.target in SIZE_FUNCTIONS.values():
                sizes.add(node)
            else:
                node.target = _python_function(node.target)
    return Network.build(graph, network.tensors, network.signature, {})


def _python_function(operator: Any) -> Callable[..., Tensor]:
    if operator is aten.slice.Tensor:
        return _slice
    name = operator.overloadpacket.__name__
    function = getattr(torch, name, None) or getattr(Tensor, name)

    def call(*args: Any, **kwargs: Any) -> Tensor:
        return function(*args, **kwargs)

    return call


def _slice(tensor: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    return tensor[(*[slice(None)] * (dim % tensor.ndim), slice(start, end, step))]


def _diff(tensor: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """The exporter lacks this operator, which transformers uses to build causal masks."""
    tensor = torch.cat([part for part in (prepend, tensor, append) if part is not None], dim)
    for _ in range(n):
        tensor = _slice(tensor, dim, 1) - _slice(tensor, dim, None, -1)
    return tensor


@torch.no_grad()
def _both_outputs(model: ir.Model, network: Network, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The network's and the model's. Either exporter can also write what ONNX Runtime has no kernel for."""
    with tempfile.TemporaryDirectory() as folder:
        write(model, Path(folder) / "model.onnx")
        session = open_session(Path(folder) / "model.onnx", torch.get_num_threads(), optimise=False)
        got = bind(session, dict(zip(network.signature.inputs, inputs, strict=True)))()
    return network(*(tensor.clone() for tensor in inputs)), [torch.from_numpy(array) for array in got]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Both exporters warn about matters that are ours to handle, not the user's."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.simplefilter("ignore")
        yield


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__


def _inexpressible(cause: str) -> PruneryError:
    return PruneryError("onnx_unsupported", f"ONNX cannot express the model: {cause}.", "Use model.pt2 with torch.")
