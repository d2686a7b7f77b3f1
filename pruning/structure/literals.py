"""Which groups the model's own code can follow through a cut, judged from the source line of each call.

A graph holds every static size as a number. The line shows whether the code wrote that number, read it from an
attribute, which `apply_recipe` updates, or holds it in a variable. A variable is trusted only for an axis that passes
through the call unchanged: in `reshape(B, N, C)` after attention, `C` is the width of another tensor.
"""

import ast
import math
from collections.abc import Iterator
from itertools import combinations

from torch import fx

from pruning.graph.arguments import written_name
from pruning.graph.ledger import Axes, Axis
from pruning.structure.analysis import Analysis

_RESHAPES = {"view", "reshape", "_unsafe_view", "unflatten", "expand", "broadcast_to"}
_SPLITS = {"split", "chunk", "split_with_sizes"}


def groups_fixed_by_code(analysis: Analysis) -> set[str]:
    nodes = {node.name: node for node in analysis.network.graph.nodes}
    return {
        group.name
        for name, rewrites in analysis.ledger.rewrites.items()
        for axes, _ in rewrites
        if any(map(analysis.groups_on, axes))
        for axis in _fixed_axes(analysis, nodes[name], axes)
        for group in analysis.groups_on(axis)
    }


def _fixed_axes(analysis: Analysis, node: fx.Node, axes: Axes) -> Axes:
    name, source = written_name(node), node.meta.get("source", "")
    is_layer = "conv" in name or "norm" in name
    if is_layer and node.meta.get("torch_layer"):
        return []
    line = _parse(source.partition(": ")[2])
    if line is None or node.meta.get("torch_layer"):
        return [] if name == "unflatten" and line else [*axes, *_look_alikes(analysis, node)]
    literals = set(_literals(line))
    fixed = [axis for axis in axes if axis.size in literals or None in literals]
    if name in _RESHAPES:
        before = analysis.coupling.axes[node.all_input_nodes[0].name]
        regrouped = [axis for axis in axes if analysis.groups_on(axis) and not _is_among(analysis, axis, before)]
        if regrouped and not _sized_by_attributes(line, name, analysis, node):
            fixed += [*regrouped, *_look_alikes(analysis, node)]
    elif name in _SPLITS:
        # One size, or a count, describes the parts only while they stay equal.
        fixed += [] if all(_is_among(analysis, axis, axes[:1]) for axis in axes) else axes
    elif not is_layer:
        return axes
    return fixed


def _parse(text: str) -> ast.AST | None:
    """None for part of a longer statement."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None
    return tree if tree.body else None


def _literals(line: ast.AST) -> Iterator[int | None]:
    """The numbers that it spells out, and None for a named constant."""
    for part in ast.walk(line):
        if (value := _number(part)) is not None:
            yield value
        elif isinstance(part, ast.Name) and part.id.isupper() and len(part.id) > 2:
            yield None


def _number(part: ast.AST) -> int | None:
    if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mult):
        factors = [value for side in (part.left, part.right) if (value := _number(side)) is not None]
        return math.prod(factors) if len(factors) == 2 else None
    return part.value if isinstance(part, ast.Constant) and type(part.value) is int else None


def _sized_by_attributes(line: ast.AST, name: str, analysis: Analysis, node: fx.Node) -> bool:
    """Whether every axis that the call makes anew is -1, or has a size made of attributes and numbers alone."""
    before, after = (analysis.coupling.axes[entry.name] for entry in (node.all_input_nodes[0], node))
    calls = [part for part in ast.walk(line) if isinstance(part, ast.Call) and getattr(part.func, "attr", "") == name]
    sizes = [call.args for call in calls if len(call.args) == len(after)]
    return bool(sizes) and all(
        axis.dynamic or _is_among(analysis, axis, before) or _variables(size) <= {"self"}
        for arguments in sizes
        for axis, size in zip(after, arguments, strict=True)
    )


def _variables(part: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(part) if isinstance(inner, ast.Name)}


def _is_among(analysis: Analysis, axis: Axis, others: Axes) -> bool:
    """Whether one of the others has its size, and keeps having it through every cut."""
    owners = sorted(analysis.locate(axis)[0])
    return any(sorted(analysis.locate(other)[0]) == owners for other in others if other.size == axis.size)


def _look_alikes(analysis: Analysis, node: fx.Node) -> Axes:
    """The calling module's axes that the call's sizes may come from: those as long as some of them multiplied."""
    sizes = [axis.size for axis in analysis.coupling.axes.get(node.name, ())]
    products = {math.prod(sizes[start:end]) for start, end in combinations(range(len(sizes) + 1), 2)}
    path = f"{node.meta.get('module', '')}.".lstrip(".")
    inside = [entry for entry in node.graph.nodes if f"{entry.meta.get('module', '')}.".startswith(path)]
    seen = {source.name for entry in inside for source in entry.all_input_nodes}
    return [axis for name in seen for axis in analysis.coupling.axes.get(name, ()) if axis.size in products]
