"""Finding the buffers in which a graph carries something from one call to the next."""

from torch import fx, nn

from prunery._state import keeps_state
from pruning.graph.arguments import mutates, operator_name
from pruning.graph.network import Network

_OVERWRITES = ("copy_", "fill_", "zero_")


def check_stateless(network: Network) -> None:
    """Refuse buffers that a call writes, and whose earlier values reach an output. An unread counter may stay."""
    graph, tensors = network.graph, network.tensors
    written = {_base(node) for node in graph.nodes if mutates(node) and operator_name(node).endswith("_")}
    read = {graph.output_node()}
    for node in reversed(graph.nodes):
        # A write into part of a tensor reaches those who read the whole.
        if node in read or (mutates(node) and _base(node) in read and _base(node).op != "get_attr"):
            read.update(node.all_input_nodes[operator_name(node) in _OVERWRITES :])
    names = (str(node.target) for node in graph.find_nodes(op="get_attr") if node in written and node in read)
    # A masked layer may multiply its weights in place, with the same result in every call.
    if state := [name for name in names if not isinstance(tensors[name], nn.Parameter)]:
        raise keeps_state(state)


def _base(node: fx.Node) -> fx.Node:
    """The tensor whose memory this one lies in."""
    while node.all_input_nodes and (mutates(node) or getattr(node.target, "is_view", operator_name(node) == "getitem")):
        node = node.all_input_nodes[0]
    return node
