"""Read a `.pt2` file that anyone may have made.

`torch.export.load` unpickles, evaluates strings and calls whatever a file names. This takes only the graph's JSON and
the raw tensor bytes, and builds the graph itself.
"""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from prunery._modes import set_training
from prunery._state import keeps_state
from pruning.archive.batch_axes import find_batch_axes
from pruning.archive.calls import Slot, read_call
from pruning.archive.container import Container, open_container
from pruning.archive.examples import read_examples
from pruning.archive.grammar import identifier, plain_text
from pruning.archive.nodes import Scope, read_constant
from pruning.archive.portable import views_to_reshapes
from pruning.archive.refusals import damaged, expect, quote, unsupported, variant
from pruning.archive.tensors import read_tensors
from pruning.graph.batch_axes import put_rows_first
from pruning.graph.network import Dynamic, Network, Signature, TensorInfo

SCHEMA_MAJOR = 8
EXTRAS = ("preprocessing.json", "tokenizer.json", "origin.json", "ultralytics.json")

_STORED_NAME = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
_CORRUPT_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError)
# What indexing into JSON of the wrong shape raises, and what torch raises for values that make no tensor or graph.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError, SyntaxError)


def read(path: Path | str) -> Network:
    """The model in eval mode on the CPU. Raises `InputError` for a file that is anything else."""
    try:
        with open_container(Path(path)) as container:
            return _read_network(container)
    except _CORRUPT_ZIP as error:
        raise damaged(f"the archive is corrupt ({quote(str(error))})") from error
    except _MALFORMED as error:
        raise damaged(f"its graph is malformed ({type(error).__name__}: {quote(str(error))})") from error


def _read_network(container: Container) -> Network:
    model = _model_name(container)
    program = container.read_json(f"models/{model}.json")
    if program["schema_version"]["major"] != SCHEMA_MAJOR:
        raise unsupported(
            f"The model was saved by torch {quote(program.get('torch_version'))}, whose format Prunery cannot read.",
            "Export it again with a torch version from 2.11 to 2.14.",
        )
    module = program["graph_module"]
    specs = module["signature"]
    scope = Scope(fx.Graph(), module["graph"])

    inputs, input_leaves = _append_inputs(scope, specs["input_specs"])
    tensors = _append_stored(scope, specs["input_specs"], read_tensors(container, model))
    scope.append_nodes()
    results, output_leaves = _append_outputs(scope, specs["output_specs"])
    if not inputs or not results:
        raise unsupported("The model takes no tensor or returns none.", "Export a model from tensors to tensors.")
    set_training(scope.graph, False)
    _drop_unused(scope.graph)
    views_to_reshapes(scope.graph)

    call = read_call(module["module_call_graph"][0]["signature"], input_leaves, output_leaves)
    outputs = {path: node.meta["info"] for path, node in zip(call.output_paths(), results, strict=True)}
    if len(outputs) != len(results):
        raise unsupported("Two of the model's outputs have the same path.", "Rename one, and export it again.")
    ranges = _read_ranges(program["range_constraints"], inputs)
    signature = Signature(inputs, outputs, ranges, call, *read_examples(container, model, inputs))
    signature = put_rows_first(scope.graph, signature, find_batch_axes(container, scope.graph, signature))
    return Network.build(scope.graph, tensors, signature, _read_extras(container))


def _model_name(container: Container) -> str:
    models = [name.removesuffix(".json") for name in container.names_under("models/") if name.endswith(".json")]
    if not models:
        raise damaged("it holds no graph")
    if len(models) > 1:
        raise unsupported(f"The file holds {len(models)} models.", "Save the one to prune with torch.export.save.")
    return models[0]


def _append_inputs(scope: Scope, specs: Any) -> tuple[dict[str, TensorInfo], list[Any]]:
    inputs, leaves = {}, []
    for kind, spec in map(variant, specs):
        if kind == "user_input" and "as_tensor" in spec["arg"]:
            name = identifier(spec["arg"]["as_tensor"]["name"])
            if name in inputs:
                raise damaged(f"it has two inputs named {quote(name)}")
            node = scope.values[name] = scope.graph.placeholder(name)
            # The target is the argument's name in generated code, and fx has made `name` safe from clashes.
            node.target = node.name
            inputs[name] = node.meta["info"] = scope.info(name)
            leaves.append(Slot.TENSOR)
        elif kind in ("user_input", "constant_input"):
            leaves.append(read_constant(*variant(spec["arg" if kind == "user_input" else "value"])))
        elif kind not in _STORED_NAME:
            raise unsupported(
                f"The model depends on a {quote(kind)} input, which stands for code outside the file.",
                "Export it without custom objects and side effects such as printing.",
            )
    return inputs, leaves


def _append_stored(scope: Scope, specs: Any, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """One `get_attr` for each tensor, under the first of its names."""
    tensors, nodes = {}, dict[int, fx.Node]()
    for kind, spec in map(variant, specs):
        if kind not in _STORED_NAME:
            continue
        name, value = spec[_STORED_NAME[kind]], identifier(spec["arg"]["name"])
        if name not in stored:
            raise damaged(f"the tensor {quote(name)} is missing")
        tensor = tensors[name] = stored[name]
        info = TensorInfo(tuple(tensor.shape), tensor.dtype)
        if info != scope.info(value):
            raise damaged(f"the tensor {quote(name)} does not have the shape and type that the graph expects")
        if id(tensor) not in nodes:
            nodes[id(tensor)] = scope.graph.create_node("get_attr", name, name=value)
            nodes[id(tensor)].meta["info"] = info
        scope.values[value] = nodes[id(tensor)]
    return tensors


def _append_outputs(scope: Scope, specs: Any) -> tuple[list[fx.Node], list[Any]]:
    results, leaves = [], []
    for kind, spec in map(variant, specs):
        if kind == "user_output" and "as_tensor" in spec["arg"]:
            results.append(scope.argument(spec["arg"]))
            expect(results[-1].meta["info"], TensorInfo)
            leaves.append(Slot.TENSOR)
        elif kind == "user_output":
            leaves.append(read_constant(*variant(spec["arg"])))
        elif kind == "buffer_mutation" and not spec["buffer_name"].endswith("num_batches_tracked"):
            raise keeps_state([plain_text(spec["buffer_name"])])
        elif kind != "user_input_mutation":
            raise unsupported(
                f"The model changes its own state or computes gradients (it has a {quote(kind)} output).",
                "Call model.eval() and export it again.",
            )
    scope.graph.output(tuple(results))
    return results, leaves


def _drop_unused(graph: fx.Graph) -> None:
    """Remove what only assertions read, unread tensors, and the batch counters of a model exported in train mode."""
    for node in reversed(graph.nodes):
        is_size = node.op == "call_function" and "info" not in node.meta
        if not node.users and (is_size or node.op == "get_attr" or _counts_batches(node)):
            graph.erase_node(node)


def _counts_batches(node: fx.Node) -> bool:
    if node.target is not torch.ops.aten.add_.Tensor or not isinstance(counter := node.args[0], fx.Node):
        return False
    return counter.op == "get_attr" and str(counter.target).endswith("num_batches_tracked")


def _read_ranges(constraints: Any, inputs: dict[str, TensorInfo]) -> dict[str, tuple[int, int | None]]:
    ranges = {}
    for size in (size for info in inputs.values() for size in info.shape if isinstance(size, Dynamic)):
        limits = constraints.get(size.expression, {})
        least, greatest = expect(limits.get("min_val") or 0, int), limits.get("max_val")
        # Tracing assumes sizes of 2 or more and records that as the least, but torch accepts 1 at run time.
        ranges[size.expression] = (least if least > 2 else 1, None if greatest is None else expect(greatest, int))
    return ranges


def _read_extras(container: Container) -> dict[str, str]:
    return {name: container.read_bytes(f"extra/{name}").decode() for name in EXTRAS if f"extra/{name}" in container}
