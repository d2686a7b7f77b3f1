"""How the user calls a model: argument names, nesting, and the leaves that are not tensors."""

import json
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from pruning.archive.grammar import identifier, plain_text
from pruning.archive.refusals import damaged, expect
from pruning.graph.network import Signature

MAX_NESTING = 32


class Slot(Enum):
    """Stands for a tensor inside a nesting."""

    TENSOR = "tensor"


@dataclass(frozen=True)
class Call:
    """Plain tuples, lists and dicts whose leaves are `Slot.TENSOR` or a constant."""

    names: tuple[str, ...]
    """Of the positional arguments."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @classmethod
    def flat(cls, signature: Signature) -> "Call":
        """Tensors in, a tuple of tensors out."""
        inputs, outputs = signature.inputs, signature.outputs
        return cls(tuple(inputs), (Slot.TENSOR,) * len(inputs), {}, (Slot.TENSOR,) * len(outputs))

    def nest_inputs(self, tensors: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return _fill((self.args, self.kwargs), iter(tensors))

    def flatten_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return list(_take((self.args, self.kwargs), (args, kwargs)))

    def nest_outputs(self, tensors: Iterable[Any]) -> Any:
        return _fill(self.result, iter(tensors))

    def flatten_outputs(self, result: Any) -> list[Any]:
        return list(_take(self.result, result))

    def output_paths(self) -> list[str]:
        return [".".join(path) or "0" for path in _paths(self.result)]


def read_call(signature: Any, input_leaves: list[Any], output_leaves: list[Any]) -> Call:
    args, kwargs = _read_nesting(signature["in_spec"], input_leaves)
    _check_input_text((expect(args, tuple), expect(kwargs, dict)))
    names = (signature.get("forward_arg_names") or [f"arg_{index}" for index in range(len(args))])[: len(args)]
    if len({identifier(name) for name in (*names, *kwargs)}) != len(args) + len(kwargs):
        raise damaged("its argument names do not match its arguments")
    return Call(tuple(names), args, kwargs, _read_nesting(signature["out_spec"], output_leaves))


def _read_nesting(text: Any, leaves: list[Any]) -> Any:
    _version, spec = json.loads(expect(text, str))
    remaining = leaves[::-1]
    nesting = _read_node(spec, remaining, 0)
    if remaining:
        raise damaged("it has more inputs or outputs than its signature")
    return nesting


def _read_node(spec: Any, leaves: list[Any], depth: int) -> Any:
    if depth > MAX_NESTING:
        raise damaged(f"its inputs or outputs are nested more than {MAX_NESTING} deep")
    if spec["type"] is None:
        return leaves.pop()
    children = [_read_node(child, leaves, depth + 1) for child in spec["children_spec"]]
    if spec["type"] in ("builtins.list", "collections.deque"):
        return children
    keys = None if spec["type"] == "collections.namedtuple" else _read_keys(spec["context"])
    if keys is None:
        return tuple(children)
    if len(set(keys)) != len(children):
        raise damaged("a dictionary among its inputs or outputs has the wrong number of keys")
    # Any other class, such as a transformers output, becomes a dict: naming it would need its library to load.
    kind = OrderedDict if spec["type"] == "collections.OrderedDict" else dict
    return kind(zip(keys, children, strict=True))


def _read_keys(context: Any) -> list[str | int] | None:
    match json.loads(context) if isinstance(context, str) else context:
        case {"dict_context": list(keys)} | [list(keys), list()] | list(keys):  # defaultdict, dataclass, mapping
            return [key if type(key) is int else expect(key, str) for key in keys]
    return None


def _children(nesting: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(nesting, dict):
        return nesting.items()
    return enumerate(nesting) if isinstance(nesting, tuple | list) else ()


def _check_input_text(nesting: Any) -> None:
    if isinstance(nesting, str):
        plain_text(nesting)
    for key, child in _children(nesting):
        plain_text(str(key))
        _check_input_text(child)


def _fill(nesting: Any, tensors: Iterator[Any]) -> Any:
    if isinstance(nesting, dict):
        return type(nesting)((key, _fill(child, tensors)) for key, child in nesting.items())
    if isinstance(nesting, tuple | list):
        return type(nesting)([_fill(child, tensors) for child in nesting])
    return next(tensors) if nesting is Slot.TENSOR else nesting


def _take(nesting: Any, value: Any) -> Iterator[Any]:
    if nesting is Slot.TENSOR:
        yield value
    for key, child in _children(nesting):
        yield from _take(child, value[key])


def _paths(nesting: Any) -> Iterator[tuple[str, ...]]:
    if nesting is Slot.TENSOR:
        yield ()
    for key, child in _children(nesting):
        yield from ((str(key), *path) for path in _paths(child))
