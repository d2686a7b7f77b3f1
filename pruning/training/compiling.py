"""Compiling the student, where the fine-tune is long enough to repay the build."""

import statistics
import timeit
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, fx, nn

from prunery._export import first_lines
from pruning.graph.network import Network
from pruning.runtimes.inductor import Inductor
from pruning.skips import note_skip

Forward = Callable[..., list[Tensor]]

_START_SECONDS, _SECONDS_A_NODE = 20.0, 0.5
"""What a build takes on two cores."""
_BUILDS_TO_REPAY = 12
"""A compiled step saves about a sixth, so six times the build's length only breaks even."""
_TIMED_TURNS = 9

_latest: dict[str, Forward] = {}
"""The process's last build, by its graph and shapes. The next slice of the fine-tune is likely to come here too."""


def repays_a_build(network: Network, seconds: float) -> bool:
    build = _START_SECONDS + _SECONDS_A_NODE * sum(node.op == "call_function" for node in network.graph.nodes)
    return seconds >= _BUILDS_TO_REPAY * build and not Inductor.missing()


def compiled(plain: Network, eager: Network, run: Callable[[Forward], list[Tensor]], may_build: bool) -> Forward | None:
    """`plain` compiled, if that is quicker than `eager`. `run` calls either on a batch."""
    key = plain.module.code + str([tensor.shape for tensor in plain.tensors.values()])
    if key not in _latest and may_build:
        _latest.clear()
        if function := _build(plain, eager, run):
            # A batch of another shape is not worth another build.
            _latest[key] = torch.compiler.set_stance("eager_on_recompile")(function)
    return partial(_latest[key], *plain.tensors.values()) if key in _latest else None


def _build(plain: Network, eager: Network, run: Callable[[Forward], list[Tensor]]) -> Forward | None:
    """It is tried on copies, whose statistics and gradients do not matter, in turns with the eager network."""

    def step(forward: Forward) -> None:
        outputs = [output for output in run(forward) if output.requires_grad]
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

    function = torch.compile(_taking_tensors(plain).forward, dynamic=False, fullgraph=True)
    ours = partial(step, partial(function, *plain.map_tensors(torch.clone).tensors.values()))
    theirs = partial(step, eager.map_tensors(torch.clone))
    # A graph that fails uncompiled too is no fault of the compiler's.
    theirs()
    try:
        with warnings.catch_warnings(action="ignore"):
            ours()
    except RuntimeError as error:
        note_skip(f"Fine-tuning ran uncompiled, since compiling failed: {first_lines(error)}")
        return None
    ratios = [timeit.timeit(ours, number=1) / timeit.timeit(theirs, number=1) for _ in range(_TIMED_TURNS)]
    return function if statistics.median(ratios) < 1 else None


def _taking_tensors(network: Network) -> fx.GraphModule:
    """The network's tensors come before its inputs as arguments, so that a build outlives them."""
    graph = fx.Graph()
    arguments = {name: graph.placeholder(f"tensor_{place}") for place, name in enumerate(network.tensors)}
    reads = {node: arguments[node.target] for node in network.graph.find_nodes(op="get_attr")}
    reads |= {node: graph.node_copy(node) for node in network.graph.find_nodes(op="placeholder")}
    graph.output(graph.graph_copy(network.graph, reads))
    return fx.GraphModule(nn.Module(), graph)
