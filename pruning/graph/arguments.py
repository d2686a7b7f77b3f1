"""A node's arguments by their names in the operator's schema."""

from functools import cache
from typing import Any

from torch import fx


def operator_name(node: fx.Node) -> str:
    """`conv2d` for `aten.conv2d.default`."""
    return str(getattr(node.target, "__name__", node.target)).split(".")[0]


def written_name(node: fx.Node) -> str:
    """The operator that the model's own code calls, where reading has put another in its place."""
    return node.meta.get("written_as") or operator_name(node)


def argument(node: fx.Node, name: str) -> Any:
    """The given value, else the schema's default, else None."""
    if name in node.kwargs:
        return node.kwargs[name]
    position, default = _schema(node.target).get(name, (None, None))
    return node.args[position] if position is not None and position < len(node.args) else default


def has_argument(node: fx.Node, name: str) -> bool:
    return name in _schema(node.target)


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    position, _ = _schema(node.target)[name]
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)


def mutates(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and bool(schema.is_mutable)


@cache
def _schema(target: Any) -> dict[str, tuple[int, Any]]:
    arguments = target._schema.arguments if hasattr(target, "_schema") else ()
    return {entry.name: (position, entry.default_value) for position, entry in enumerate(arguments)}
