"""What names and size expressions may look like. torch.fx pastes names into Python source, so these are strict."""

import ast
import keyword
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from torch import fx, nn

from pruning.archive.refusals import damaged, expect, quote, unsupported

MAX_EXPRESSION_LENGTH = 100_000
MAX_NAME_DEPTH = 64

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,499}")
_PLAIN_TEXT = re.compile(r"[\w\-+/:@=,. ]{0,500}")
_NUMBER = re.compile(r"-?[0-9.]+(e[+-]?[0-9]+)?")
_MODULE_ATTRIBUTES = frozenset(dir(nn.Module()))
_ROOT_ATTRIBUTES = frozenset(dir(fx.GraphModule(nn.Module(), fx.Graph())))


def identifier(name: Any) -> str:
    """The name of a value in the graph."""
    if not _IDENTIFIER.fullmatch(expect(name, str)) or keyword.iskeyword(name) or name == "self":
        raise unsupported(
            f"The model uses {quote(name)} as the name of an argument or value.",
            "Use names made of ASCII letters, digits and underscores, and export it again.",
        )
    return name


def plain_text(text: Any) -> str:
    """A dictionary key or a constant among the inputs, which torch quotes in the code that checks a call."""
    if not _PLAIN_TEXT.fullmatch(expect(text, str)):
        raise unsupported(
            f"The model uses {quote(text)} as a name or a constant input.",
            "Leave out quotes, brackets and control characters, and export it again.",
        )
    return text


def check_tensor_names(names: Collection[str]) -> None:
    """Each name must be a path of attributes that hides nothing of the module that will hold it."""
    for name in names:
        steps = plain_text(name).split(".")
        taken = steps[0] in _ROOT_ATTRIBUTES or any(step in _MODULE_ATTRIBUTES for step in steps)
        odd = any(not step or step.startswith("__") or keyword.iskeyword(step) for step in steps)
        if taken or odd or len(steps) > MAX_NAME_DEPTH:
            raise unsupported(
                f"The tensor name {quote(name)} cannot be an attribute of an exported module.",
                "Rename the layer or the tensor, and export the model again.",
            )
        if any(".".join(steps[:depth]) in names for depth in range(1, len(steps))):
            raise damaged(f"the tensor {quote(name)} lies inside another tensor")


@lru_cache(maxsize=4096)
def size_expression(source: str) -> tuple[str, int]:
    """Readable text for a size in sympy's `srepr` form, and its constant factor. It is parsed and never evaluated."""
    try:
        if len(source) > MAX_EXPRESSION_LENGTH:
            raise ValueError
        tree = ast.parse(source, mode="eval").body
        text = _render(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise damaged(f"{quote(source)} is not a size expression") from error
    match tree:
        case ast.Call(ast.Name("Mul"), [ast.Call(ast.Name("Integer"), [ast.Constant(int(factor))]), *_]):
            return text, factor
        case ast.Call(ast.Name("Add")):
            return text[1:-1], 1
    return text, 1


def _render(tree: ast.expr) -> str:
    match tree:
        case ast.Constant(int(number)):
            return str(number)
        case ast.UnaryOp(ast.USub(), operand):
            return f"-{_render(operand)}"
        case ast.Name("oo" | "int_oo" | "true" | "false" as constant):
            return constant
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], flags) if _are_flags(flags):
            if _IDENTIFIER.fullmatch(name):
                return name
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))], flags) if _are_flags(flags):
            if _NUMBER.fullmatch(digits):
                return digits
        case ast.Call(ast.Name("Integer"), [value], []):
            return _render(value)
        case ast.Call(ast.Name("Mul"), terms, []):
            return "*".join(map(_render, terms))
        case ast.Call(ast.Name("Add"), terms, []):
            return f"({' + '.join(map(_render, terms))})"
        case ast.Call(ast.Name(function), terms, []) if function[0].isupper() or function in ("floor", "ceiling"):
            return f"{function}({', '.join(map(_render, terms))})"
    raise ValueError


def _are_flags(keywords: list[ast.keyword]) -> bool:
    return all(isinstance(flag.value, ast.Constant) and isinstance(flag.value.value, int) for flag in keywords)
