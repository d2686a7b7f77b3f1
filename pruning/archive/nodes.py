"""The file's graph as one flat fx graph. Every name, operator and argument is checked on the way."""

import operator
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from prunery._torch_internals import schema_of
from pruning.archive.grammar import identifier
from pruning.archive.portable import CUDA_ATTENTION, general_attention_arguments
from pruning.archive.refusals import damaged, expect, quote, unsupported, variant
from pruning.archive.targets import ASSERTIONS, SIZE_FUNCTIONS, resolve_operator
from pruning.archive.tensors import STRIDED, read_dtype, read_info
from pruning.graph.network import TensorInfo

NO_GRAD = "torch.ops.higher_order.wrap_with_set_grad_enabled"
AUTOCAST = "torch.ops.higher_order.wrap_with_autocast"
MAX_NODES = 200_000
MAX_REGION_DEPTH = 16

_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_LISTS = {
    "as_tensors": "as_tensor",
    "as_nested_tensors": "as_tensors",
    "as_optional_tensors": "as_optional_tensor",
    "as_ints": "as_int",
    "as_int_lists": "as_ints",
    "as_floats": "as_float",
    "as_float_lists": "as_floats",
    "as_bools": "as_bool",
    "as_strings": "as_string",
    "as_sym_ints": "as_sym_int",
    "as_sym_floats": "as_sym_float",
    "as_sym_bools": "as_sym_bool",
}
_FRAME = re.compile(r'File "([^"\n]{1,500})", line (\d{1,9}), in [^\n]*\n([^\n]*)')


def read_constant(kind: str, value: Any) -> Any:
    match kind:
        case "as_none":
            return None
        case "as_bool":
            return expect(value, bool)
        case "as_int":
            return expect(value, int)
        case "as_float":
            return float(value)  # Infinities and NaN are written as text.
        case "as_complex":
            return complex(float(value["real"]), float(value["imag"]))
        case "as_string":
            return expect(value, str)
        case "as_scalar_type":
            return read_dtype(value)
        case "as_memory_format":
            return _MEMORY_FORMATS[value]
        case "as_layout" if value == STRIDED:
            return torch.strided
        case "as_device":
            return torch.device("cpu")
    raise unsupported(
        f"The model passes or returns a value of the kind {quote(kind)}.",
        "Export it so that it takes and returns only tensors and constants.",
    )


class Scope:
    """One of the file's graphs, the main one or a region in it, being appended to `graph`."""

    def __init__(self, graph: fx.Graph, source: Any, depth: int = 0, lowered: torch.dtype | None = None) -> None:
        self.graph = graph
        self.source = source
        self.values: dict[str, Any] = {}
        self._depth = depth
        self._lowered = lowered

    def info(self, name: str) -> TensorInfo:
        info = read_info(self.source["tensor_values"][name])
        return replace(info, dtype=torch.float32) if info.dtype == self._lowered else info

    def argument(self, union: Any) -> Any:
        return self._decode(*variant(union))

    def append_nodes(self) -> None:
        entries = expect(self.source["nodes"], list)
        if len(self.graph.nodes) + len(entries) > MAX_NODES:
            raise unsupported(
                f"The model's graph has more than {MAX_NODES:,} nodes.",
                "Export one step of any loop that was unrolled, such as generation.",
            )
        for entry in entries:
            target = expect(entry["target"], str)
            if target in (NO_GRAD, AUTOCAST):
                self._inline(entry)
            elif target in SIZE_FUNCTIONS:
                self._append_size(entry, SIZE_FUNCTIONS[target])
            elif target in CUDA_ATTENTION:
                self._append_attention(entry)
            elif target not in ASSERTIONS:
                self._append_operator(entry, resolve_operator(target))

    def _decode(self, kind: str, value: Any) -> Any:
        if kind in _LISTS:
            return [self._decode(_LISTS[kind], item) for item in expect(value, list)]
        if kind in ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor"):
            return self.argument(value)
        if kind in ("as_tensor", "as_name"):
            name = value["name"] if kind == "as_tensor" else value
            if name not in self.values:
                raise damaged(f"its graph uses {quote(name)} before computing it")
            return self.values[name]
        return read_constant(kind, value)

    def _append_size(self, entry: Any, function: Callable[..., Any]) -> None:
        args = tuple(self.argument(given["arg"]) for given in entry["inputs"])
        arity = 3 if function is torch.sym_ite else 1 if function in _UNARY else 2
        if len(args) != arity or not all(map(_is_number, args)):
            raise damaged(f"its graph calls {entry['target']} on something other than sizes")
        (name,) = map(_value_name, entry["outputs"])
        self.values[name] = self.graph.create_node("call_function", function, args, name=name)

    def _append_operator(self, entry: Any, target: Callable[..., Any]) -> None:
        given = {item["name"]: self.argument(item["arg"]) for item in entry["inputs"]}
        args, kwargs = _in_schema_order(target, given)
        origin = _read_origin(entry.get("metadata") or {})
        outputs = expect(entry["outputs"], list)
        if len(outputs) != len(schema_of(target).returns):
            raise damaged(f"its graph expects {len(outputs)} results from {target}")
        if len(outputs) == 1 and "as_tensors" not in outputs[0]:
            self._define(outputs[0], target, args, kwargs, origin)
            return
        if len(outputs) == 1:
            outputs = [{"as_tensor": tensor} for tensor in outputs[0]["as_tensors"]]
        node = self.graph.create_node("call_function", target, args, kwargs, identifier(entry.get("name") or "results"))
        parts = [self._define(output, operator.getitem, (node, i), {}, origin) for i, output in enumerate(outputs)]
        node.meta.update(origin, info=[part.meta.get("info") for part in parts])

    def _append_attention(self, entry: Any) -> None:
        """A fused kernel's other results serve only its backward pass."""
        target = torch.ops.aten.scaled_dot_product_attention.default
        given = general_attention_arguments({item["name"]: self.argument(item["arg"]) for item in entry["inputs"]})
        origin = _read_origin(entry.get("metadata") or {})
        self._define(entry["outputs"][0], target, *_in_schema_order(target, given), origin)

    def _define(
        self, output: Any, target: Callable[..., Any], args: tuple, kwargs: dict[str, Any], origin: dict[str, Any]
    ) -> fx.Node:
        name = "unused" if "as_none" in output else _value_name(output)
        node = self.values[name] = self.graph.create_node("call_function", target, args, kwargs, name)
        node.meta.update(origin)
        if "as_tensor" in output:
            node.meta["info"] = self.info(name)
        return node

    def _inline(self, entry: Any) -> None:
        """Autocast regions run in full precision, and hand on their results in the type that was recorded."""
        if self._depth >= MAX_REGION_DEPTH:
            raise damaged(f"its graph has regions nested more than {MAX_REGION_DEPTH} deep")
        given = [item["arg"] for item in entry["inputs"]]
        body = 1 if entry["target"] == NO_GRAD else 4
        lowered = self._lowered
        if entry["target"] == AUTOCAST and self.argument(given[2]):
            lowered = expect(self.argument(given[1]), torch.dtype)
        region = Scope(self.graph, given[body]["as_graph"]["graph"], self._depth + 1, lowered)
        for inner, outer in zip(region.source["inputs"], given[body + 1 :], strict=True):
            region._receive(inner, self.argument(outer))
        region.append_nodes()
        results = [output for output in entry["outputs"] if "as_none" not in output]
        returned = [output for output in region.source["outputs"] if "as_none" not in output]
        for outer, inner in zip(results, returned, strict=True):
            self._receive(outer, region.argument(inner))

    def _receive(self, output: Any, value: Any) -> None:
        name = _value_name(output)
        if "as_tensor" in output and self.info(name).dtype != value.meta["info"].dtype:
            self._define(output, torch.ops.aten.to.dtype, (value, self.info(name).dtype), {}, {})
        else:
            self.values[name] = value


_UNARY = {
    function
    for name, function in SIZE_FUNCTIONS.items()
    if name.endswith(("neg", "pos", "sym_float", "sym_int", "not", "sqrt", "ceil", "floor", "trunc"))
}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, fx.Node) and "info" not in value.meta)


def _value_name(output: Any) -> str:
    kind, value = variant(output)
    return identifier(value["name" if kind == "as_tensor" else "as_name"])


def _in_schema_order(target: Callable[..., Any], given: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Keyword names come from torch's schema, never from the file."""
    args, kwargs, skipped = [], {}, []
    for parameter in schema_of(target).arguments:
        if parameter.name not in given:
            if not parameter.has_default_value():
                raise damaged(f"its graph calls {target} without {parameter.name}")
            skipped.append(parameter.default_value)
        elif parameter.kwarg_only:
            kwargs[parameter.name] = given.pop(parameter.name)
        else:
            args += [*skipped, given.pop(parameter.name)]
            skipped = []
    if given:
        raise damaged(f"its graph passes {quote(next(iter(given)))} to {target}, which has no such argument")
    return tuple(args), kwargs


def _read_origin(metadata: Any) -> dict[str, Any]:
    """The module that made a call, and the last line on the way to it that is not torch's own."""
    origin: dict[str, Any] = {}
    innermost = expect(metadata.get("nn_module_stack", ""), str).rpartition(";")[2].split(",")
    if len(innermost) == 3 and innermost[1].isprintable():
        origin["module"] = innermost[1][:500]
        origin["torch_layer"] = innermost[2].startswith("torch.nn.modules.")
    frames = _FRAME.findall(expect(metadata.get("stack_trace", ""), str)[-4000:])
    frames = [frame for frame in frames if "/torch/" not in frame[0].replace("\\", "/")] or frames
    if frames:
        file, line, text = frames[-1]
        source = f"{file}:{line}: {text.strip()[:200]}"
        if source.isprintable():
            origin["source"] = source
    return origin
