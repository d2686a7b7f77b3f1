"""Explaining a model: what can be cut, what cannot and why, and what each layer costs."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pruning.cutter import Cutter
from pruning.graph.network import Dynamic, Network, TensorInfo
from pruning.graph.stepping import Stepper
from pruning.modifiers.drop import Drop
from pruning.modifiers.narrow import Narrow
from pruning.origin.record import origin_of
from pruning.structure.analysis import Analysis
from pruning.structure.counting import node_macs
from pruning.timing.clock import quiet
from pruning.timing.lock import alone_on
from search.model_summary import BranchSummary, GroupSummary, LayerSummary, LockSummary, ModelSummary, TensorSummary


def summarise(cutter: Cutter) -> ModelSummary:
    """Its groups are the dimensions that the search sets, so one that a config ties stands for several."""
    analysis, network = cutter.analysis, cutter.analysis.network
    options = cutter.options.model_copy(update={"sparsity": "structured", "alignment": None})
    narrowing = Cutter(replace(cutter.subject, options=options), only=(Drop, Narrow))
    dimensions, layers = narrowing.widths.dimensions, _layers(analysis, cutter.subject.sample)
    members = {dimension.name: dimension.groups or (dimension.name,) for dimension in dimensions}
    tie_of = {group: name for name, groups in members.items() for group in groups}
    for layer in layers:
        layer.groups = dict(sum((Counter({tie_of[name]: n}) for name, n in layer.groups.items()), Counter[str]()))
    by_name, names = (
        {layer.name: layer for layer in layers},
        {entry.node: entry.name for entry in analysis.ledger.layers},
    )
    touched = {group.name: dict.fromkeys(group.layers) for group in analysis.groups}
    for consumer in analysis.ledger.consumers:
        for group in analysis.groups_on(consumer.axis) if consumer.node in names else ():
            touched[group.name][names[consumer.node]] = None
    reached = {name: [by_name[at] for group in own for at in touched[group]] for name, own in members.items()}
    macs, signature = node_macs(analysis), network.signature.original or network.signature
    return ModelSummary(
        inputs=[_tensor(name, info) for name, info in signature.inputs.items()],
        outputs=[_tensor(name, info) for name, info in signature.outputs.items()],
        macs=macs.total(),
        params=network.count_parameters(),
        least_macs=narrowing.costs.count("macs", narrowing.smallest("macs")),
        least_params=narrowing.costs.count("params", narrowing.smallest("params")),
        groups=[
            GroupSummary(
                name=dimension.name,
                width=dimension.width,
                layers=list(dimension.layers),
                macs=sum(layer.macs for layer in reached[dimension.name]),
                params=sum(layer.params for layer in reached[dimension.name]),
                time_ms=sum(layer.time_ms or 0 for layer in reached[dimension.name]),
            )
            for dimension in dimensions
        ],
        branches=[
            BranchSummary(
                name=branch.name,
                layers=list(branch.layers),
                groups=[dimension.name for dimension in dimensions if set(dimension.layers) <= set(branch.layers)],
                macs=sum(macs[node] for node in branch.nodes),
            )
            for branch in analysis.branches
        ],
        locks=[
            LockSummary(layer=lock.layer, axis="outputs", width=lock.width, reason=lock.reason)
            for lock in analysis.locks()
        ],
        layers=layers,
        unknown_operators=sorted(analysis.coupling.unknown),
        warnings=model_warnings(cutter),
    )


def why_nothing_can_be_cut(analysis: Analysis) -> str:
    if not analysis.layers:
        return "Nothing can be cut: the model has no convolution, linear, embedding or recurrent layer."
    locks = analysis.locks()
    reasons = "; ".join(f"{lock.layer}: {lock.reason}" for lock in locks[:3])
    return f"Nothing can be cut, because the outputs of every layer are locked ({reasons}{'; ...' * (len(locks) > 3)})."


def model_warnings(cutter: Cutter) -> list[str]:
    analysis = cutter.analysis
    origin = origin_of(analysis.network.extras)
    found = list(origin.warnings) if origin else []
    signature = analysis.network.signature
    if signature.shared_inputs == list(signature.inputs):
        found.append("The model has no batch axis, so each call takes one sample, such as one graph.")
    elif batch := signature.fixed_batch:
        found.append(
            f"The model was exported with a fixed batch of {batch}. The result keeps it and is timed at that batch; "
            "export with a dynamic batch to lift this."
        )
    if unknown := sorted(analysis.coupling.unknown):
        found.append(f"No pruning rule covers {', '.join(unknown)}, so what passes through there stays whole.")
    if not analysis.groups and not cutter.choices():
        found.append(why_nothing_can_be_cut(analysis))
    return found


def _layers(analysis: Analysis, inputs: Sequence[Tensor]) -> list[LayerSummary]:
    macs, tensors = node_macs(analysis), analysis.network.tensors
    nodes = defaultdict(list)
    for layer in analysis.ledger.layers:
        nodes[layer.name].append(layer.node)
    sharing = Counter(node for own in nodes.values() for node in set(own))
    times = _node_times(analysis.network, inputs)
    return [
        LayerSummary(
            name=layer.name,
            operator=layer.operator,
            width=layer.outputs.size,
            macs=sum(macs[node] // sharing[node] for node in set(nodes[layer.name])),
            params=tensors[layer.weight].numel(),
            time_ms=sum(times[node] / sharing[node] for node in set(nodes[layer.name])),
            groups={
                analysis.groups[position].name: count
                for position, count in Counter(analysis.locate(layer.outputs)[0].tolist()).items()
                if position >= 0
            },
        )
        for layer in analysis.layers
    ]


def _node_times(network: Network, inputs: Sequence[Tensor]) -> dict[str, float]:
    """Milliseconds in torch on one CPU thread: the median of up to five runs, fewer for a slow model."""
    network = network if network.device.type == "cpu" else network.to("cpu")
    times, began = defaultdict(list), time.perf_counter()
    with alone_on("cpu"), quiet(1), torch.no_grad():
        for _ in range(5):
            stepper = Stepper(network, [[tensor.cpu().clone() for tensor in inputs]])
            for node in stepper:
                start = time.perf_counter()
                stepper.run(node)
                times[node.name].append(1000 * (time.perf_counter() - start))
            if time.perf_counter() - began > 1:
                break
    return {name: statistics.median(values) for name, values in times.items()}


def _tensor(name: str, info: TensorInfo) -> TensorSummary:
    shape: list[int | str] = ["any" if isinstance(size, Dynamic) else size for size in info.shape]
    return TensorSummary(name=name, dtype=str(info.dtype).removeprefix("torch."), shape=shape)
