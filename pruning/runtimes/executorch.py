"""ExecuTorch with XNNPACK, for phones and boards. It is an extra."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prunery.errors import InputError, PruneryError
from pruning.plan import DYNAMIC_INT8, STATIC_INT8
from pruning.runtimes.base import Artifact, Runtime, Source

if TYPE_CHECKING:
    from torch import Tensor, fx

    from pruning.graph.network import Network, Signature

_LEAST_BOUND, _ROOM = 512, 4
"""A length that is free may grow to the first, or to so many times the typical. Its memory is planned in advance."""
_LAYERS = {"static": ("conv1d", "conv2d", "linear"), "dynamic": ("linear",)}
_pools = [object()]
"""Stands for the process's one pool of threads. A loaded model points into it, and must not outlast it."""


class ExecuTorch(Runtime):
    name = "executorch"
    shipped = "model.pte"
    devices = ("cpu",)
    schemes = full_range_schemes = (STATIC_INT8, DYNAMIC_INT8)
    builds_slowly = True

    @classmethod
    def missing(cls) -> str | None:
        remedy = 'Install Prunery with its executorch extra: pip install ".[executorch]".'
        return None if find_spec("executorch") else remedy

    def build(self, source: Source, folder: Path) -> list[str]:
        from prunery._export import first_lines

        source, layers = source.as_original(), list[str]()
        network = _bounded(source.network.to("cpu"), source.inputs)
        with _quietly():
            from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
            from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

            try:
                module = _export(network, network.module).module(check_guards=False)
                if source.scheme.rounds:
                    module, layers = _quantise(module, source)
                lowered = to_edge_transform_and_lower(
                    _export(network, module),
                    partitioner=[XnnpackPartitioner()],
                    compile_config=EdgeCompileConfig(_check_ir_validity=False),
                )
                with (folder / self.shipped).open("wb") as file:
                    lowered.to_executorch().write_to_file(file)
            except Exception as error:  # Its passes' errors share no base class.
                detail = f"ExecuTorch cannot hold the model: {first_lines(error)}"
                raise PruneryError("executorch_unsupported", detail, "Choose the runtime onnxruntime.") from error
        return layers

    def load(self, folder: Path, signature: Signature) -> Artifact:
        content, loaded = (folder / self.shipped).read_bytes(), dict[object, Any]()

        def method() -> Any:
            with _quietly():
                from executorch.extension.pybindings import portable_lib
                from executorch.runtime import Runtime as Loader

                if portable_lib._threadpool_get_thread_count() != self.threads:
                    portable_lib._unsafe_reset_threadpool(self.threads)
                    _pools[0] = object()
                if _pools[0] not in loaded:
                    loaded.clear()
                    program = Loader.get().load_program(content)
                    loaded[_pools[0]] = program, program.load_method("forward")
            return loaded[_pools[0]][1]

        try:
            metadata = method().metadata
        except RuntimeError as error:
            detail = f"ExecuTorch cannot load the model, and may lack one of its operators: {error}"
            raise PruneryError("executorch_unsupported", detail, "Choose the runtime onnxruntime.") from error
        bounds = [metadata.input_tensor_meta(at).sizes() for at in range(metadata.num_inputs())]

        def bind(inputs: Sequence[Tensor]) -> Callable[[], Sequence[Any]]:
            _check_sizes(inputs, bounds)
            execute, tensors = method().execute, [tensor.cpu().contiguous() for tensor in inputs]
            return lambda: execute(tensors)

        rows = _rows(bounds, (signature.original or signature).input_axes)
        return _for_any_batch(Artifact(bind).by_row(signature), rows)

    def input_note(self, source: Source) -> str:
        source = source.as_original()
        signature = _bounded(source.network, source.inputs).signature

        def size(entry: Any) -> str:
            return str(entry) if isinstance(entry, int) else f"up to {signature.ranges[entry.expression][1]}"

        shapes = (f"{name} [{', '.join(map(size, info.shape))}]" for name, info in signature.inputs.items())
        return f"ExecuTorch plans its memory in advance, so {self.shipped} takes only: {', '.join(shapes)}."


def _bounded(network: Network, inputs: Sequence[Tensor]) -> Network:
    """The batch and the sides of images are those of `inputs`, and any other free size gets an upper bound."""
    from pruning.graph.network import Dynamic

    signature, infos, ranges = network.signature, {}, dict[str, tuple[int, int | None]]()
    for (name, info), tensor, batch in zip(signature.inputs.items(), inputs, signature.input_axes, strict=True):
        shape = list(info.shape)
        for axis, (size, given) in enumerate(zip(info.shape, tensor.shape, strict=True)):
            if isinstance(size, Dynamic) and axis != batch and tensor.ndim < 4:
                least, greatest = signature.ranges.get(size.expression, (1, None))
                bound = max(_LEAST_BOUND, _ROOM * given, size.hint)
                ranges[size.expression] = least, min(greatest or bound, bound)
            else:
                shape[axis] = given
        infos[name] = replace(info, shape=tuple(shape))
    return replace(network, signature=replace(signature, inputs=infos, ranges=ranges))


def _export(network: Network, module: Any) -> Any:
    import torch

    from pruning.archive.samples import sample_inputs
    from pruning.archive.writer import dynamic_axes

    inputs, shapes = sample_inputs(network.signature), torch.export.ShapesCollection()
    for tensor, info in zip(inputs, network.signature.inputs.values(), strict=True):
        shapes[tensor] = dynamic_axes(info, network.signature)
    return torch.export.export(module, inputs, dynamic_shapes=shapes)


def _quantise(module: fx.GraphModule, source: Source) -> tuple[fx.GraphModule, list[str]]:
    """What follows the last layer stays float: it may join values of unlike ranges, as box decoding does."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from pruning.graph.arguments import operator_name
    from pruning.structure.pairs import first_half_names

    scheme, owners = source.scheme, {layer.weight: layer.name for layer in source.layers}
    owners |= {half: name for weight, name in owners.items() for half in first_half_names(weight)}
    layers, inner = {}, set[str]()
    for node in reversed(module.graph.nodes):
        if operator_name(node) in _LAYERS["static"] and node.args[1].op == "get_attr":
            layers[node.name] = owners.get(node.args[1].target, node.args[1].target), operator_name(node)
        if any(user.name in layers or user.name in inner for user in node.users):
            inner.add(node.name)
    chosen = {
        node: name
        for node, (name, operator) in layers.items()
        if operator in _LAYERS[scheme.activations] and name not in scheme.float_layers
    }
    settings = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=not scheme.needs_calibration)
    quantiser = xnnpack.XNNPACKQuantizer().set_global(settings)
    quantiser.transform_for_annotation = partial(_on_floats_only, quantiser.transform_for_annotation)
    # Beside a transformer's masks of minus infinity, a sum has no range that int8 could hold.
    has_int8_sums = any(layers[node][1] != "linear" for node in chosen)
    rounded = {*chosen, *(inner - layers.keys() if has_int8_sums else ())}
    # A layer's tensors must pass too, and folding a batch norm gives it new ones.
    quantiser.set_filter_function(lambda node: node.op == "get_attr" or node.name in rounded)
    prepared = prepare_pt2e(module, quantiser)
    axes = source.network.signature.input_axes
    for inputs in source.calibration or [source.inputs]:
        for part in _in_parts(inputs, axes, _rows([tensor.shape for tensor in source.inputs], axes)):
            prepared(*(tensor.cpu().clone() for tensor in part))
    converted = convert_pt2e(prepared)
    done = (node.name for node in converted.graph.nodes if node.name in chosen and node.args[1].op != "get_attr")
    return converted, list(dict.fromkeys(chosen[name] for name in done))


def _on_floats_only(transform: Callable[[fx.GraphModule], object], module: fx.GraphModule) -> fx.GraphModule:
    """The quantiser makes a float tensor of every number that is added or multiplied, which would spoil an index."""
    import torch

    typed = ((node, getattr(node.meta.get("val"), "dtype", torch.float32)) for node in module.graph.nodes)
    others = {node: node.args for node, dtype in typed if dtype != torch.float32}
    transform(module)
    for node, arguments in others.items():
        node.args = arguments
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _rows(shapes: Sequence[Sequence[int]], axes: Sequence[int | None]) -> int:
    return next((shape[axis] for shape, axis in zip(shapes, axes, strict=True) if axis is not None), 1)


def _in_parts(inputs: Sequence[Tensor], axes: Sequence[int | None], rows: int) -> Iterator[list[Tensor]]:
    """Batches of exactly so many rows. The last is filled up with the first rows."""
    import torch

    pairs, count = list(zip(inputs, axes, strict=True)), _rows([tensor.shape for tensor in inputs], axes)
    for start in range(0, count, rows):
        index = torch.arange(start, start + rows) % count
        yield [tensor if axis is None else tensor.cpu().index_select(axis, index) for tensor, axis in pairs]


def _for_any_batch(artifact: Artifact, rows: int) -> Artifact:
    """The file takes one size of batch, and scoring has another."""
    import torch

    def bind(inputs: Sequence[Tensor]) -> Callable[[], Sequence[Any]]:
        if (count := len(inputs[0])) == rows:
            call = artifact.bind(inputs)
            return lambda: artifact.fetch(call())
        parts = list(_in_parts(inputs, [0] * len(inputs), rows))
        return lambda: [torch.cat(each)[:count] for each in zip(*(artifact(*part) for part in parts), strict=True)]

    return Artifact(bind)


def _check_sizes(inputs: Sequence[Tensor], bounds: Sequence[Sequence[int]]) -> None:
    for tensor, bound in zip(inputs, bounds, strict=True):
        sizes = zip(tensor.shape, bound, strict=True)
        if any(size > most or (size < most and tensor.ndim >= 4) for size, most in sizes):
            detail = f"model.pte is built for inputs of {list(bound)}, and the data has one of {list(tensor.shape)}."
            raise InputError("executorch_unsupported", detail, "Bring the data to one size, with size or max_length.")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """ExecuTorch logs what it finds of the processor, and warns of matters that are ours to handle."""
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
