"""Walk a graph and let each operator's rule state its facts."""

import operator
from dataclasses import dataclass, field

from torch import fx

import pruning.operators  # noqa: F401  (registers the rules)
from pruning.graph.arguments import operator_name
from pruning.graph.ledger import Axes, Ledger
from pruning.graph.network import Network, TensorInfo
from pruning.operators.op import Op, UnsupportedError
from pruning.operators.registry import rule_for


@dataclass
class Coupling:
    ledger: Ledger = field(default_factory=Ledger)
    axes: dict[str, Axes] = field(default_factory=dict)
    """Of each node that yields one tensor."""
    tensors: dict[str, Axes] = field(default_factory=dict)
    """Of each stored tensor that the graph reads."""
    weights: dict[str, str] = field(default_factory=dict)
    """For each node that comes from stored tensors alone, the largest of them."""
    unknown: set[str] = field(default_factory=set)


def couple(network: Network) -> Coupling:
    found = Coupling()
    ledger, sizes = found.ledger, {name: tensor.numel() for name, tensor in network.tensors.items()}
    results: dict[str, list[Axes | None]] = {}
    varying: set[fx.Node] = set()
    for node in network.graph.nodes:
        info = node.meta.get("info")
        if node.op == "placeholder":
            varying.add(node)
            found.axes[node.name] = ledger.new_axes(info)
            ledger.locks.extend((axis, "it is part of the model's input") for axis in found.axes[node.name])
        elif node.op == "get_attr":
            if node.target not in found.tensors:
                found.tensors[node.target] = ledger.new_axes(info)
            found.axes[node.name], found.weights[node.name] = found.tensors[node.target], node.target
        elif node.op == "output":
            shapes = (found.axes.get(source.name, []) for source in node.all_input_nodes)
            # First in the list, because a unit reports its earliest reason and this is the most telling.
            ledger.locks[:0] = [(axis, "it is part of the model's output") for shape in shapes for axis in shape]
        else:
            _follow_weights(node, found, varying, sizes)
            if node.target is operator.getitem and node.args[0].name in results:
                if (shape := results[node.args[0].name][node.args[1]]) is not None:
                    found.axes[node.name] = shape
                continue
            infos = [info] if isinstance(info, TensorInfo) else info or []
            made = [ledger.new_axes(entry) if entry else None for entry in infos]
            _apply_rule(
                Op(node, [shape for shape in made if shape is not None], ledger, found.axes, found.weights), found
            )
            if isinstance(info, TensorInfo):
                found.axes[node.name] = made[0] or []
            else:
                results[node.name] = made
    return found


def _follow_weights(node: fx.Node, found: Coupling, varying: set[fx.Node], sizes: dict[str, int]) -> None:
    if any(source in varying for source in node.all_input_nodes):
        if node.meta.get("info") is not None:
            varying.add(node)
    elif origins := [found.weights[source.name] for source in node.all_input_nodes if source.name in found.weights]:
        found.weights[node.name] = max(origins, key=sizes.__getitem__)


def _apply_rule(op: Op, found: Coupling) -> None:
    touched = [axis for shape in (*op.inputs, *op.outputs) for axis in shape]
    if not touched:
        return
    rule = rule_for(op.node)
    if rule is None:
        found.unknown.add(operator_name(op.node))
        op.lock(*touched, why="has no pruning rule")
        return
    try:
        rule(op)
    except UnsupportedError as error:
        op.lock(*touched, why=str(error))
    except (ValueError, IndexError, KeyError, TypeError, AttributeError, ZeroDivisionError):
        found.unknown.add(operator_name(op.node))
        op.lock(*touched, why="is used in a form that its rule does not cover")
    op.lock(*(axis for axis in touched if axis.size > 1 and axis not in op.mentioned), why="needs this axis whole")
