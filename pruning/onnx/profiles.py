"""Each layer's time, from a runtime's own profile of its optimised graph."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import onnx_ir as ir
from torch import Tensor

from pruning.onnx.layers import layer_name, weight_of
from pruning.onnx.sessions import bind, open_session

_RUNS = 5


def layer_milliseconds(file: Path, inputs: Mapping[str, Tensor], threads: int) -> dict[str, float]:
    """In ONNX Runtime, on the CPU. It fuses a layer with what follows, and names the result after one of them."""
    with tempfile.TemporaryDirectory() as folder:
        session = open_session(file, threads, profile=Path(folder, "profile"))
        for _ in range(_RUNS):
            bind(session, inputs)()
        events = json.loads(Path(session.end_profiling()).read_bytes())
    owners, times = _owners(ir.load(file)), defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and any(kind in event["args"]["op_name"] for kind in ("Conv", "MatMul", "Gemm")):
            times[event["name"]].append(event["dur"] / 1000)
    found = by_prefix(((name, statistics.median(each)) for name, each in times.items()), owners)
    totals = defaultdict[str, float](float)
    for name, milliseconds in found.items():
        totals[owners[name]] += milliseconds
    return dict(totals)


def by_prefix(times: Iterable[tuple[str, float]], known: Collection[str]) -> dict[str, float]:
    """Each time goes to the longest known name that its own starts with."""
    totals = defaultdict[str, float](float)
    for name, time in times:
        if owner := next((name[:end] for end in range(len(name), 0, -1) if name[:end] in known), None):
            totals[owner] += time
    return dict(totals)


def _owners(model: ir.Model) -> dict[str, str]:
    """For the name of each node and value, the latest layer that it comes from."""
    latest: dict[ir.Node, tuple[int, str]] = {}
    for position, node in enumerate(model.graph):
        sources = [latest[source] for source in node.predecessors() if source in latest]
        if weight_of(node) is not None or sources:
            latest[node] = (position, layer_name(node)) if weight_of(node) is not None else max(sources)
    names = ((layer, [node.name, *(value.name for value in node.outputs)]) for node, (_, layer) in latest.items())
    return {str(name): layer for layer, own in names for name in own}
