"""Explaining a model: what can be cut, what cannot and why, and what each layer costs."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pruning.cutters.structured import StructuredCutter
from pruning.graph.analysis import Analysis
from pruning.graph.counting import node_macs
from pruning.graph.network import Dynamic, Network, TensorInfo
from pruning.graph.stepping import Stepper
from pruning.libraries.origin import origin_of
from pruning.options import CutOptions
from pruning.timing.clock import quiet
from pruning.timing.lock import alone_on
from search.records import BranchSummary, GroupSummary, LayerSummary, LockSummary, ModelSummary, TensorSummary


def summarise(analysis: Analysis, options: CutOptions, inputs: Sequence[Tensor]) -> ModelSummary:
    network, cutter = analysis.network, StructuredCutter(analysis, options)
    costs, layers = cutter.costs, _layers(analysis, inputs)
    smallest = (
        np.array([dimension.least for dimension in cutter.dimensions]),
        np.ones(len(analysis.branches), dtype=bool),
    )
    by_name, names = (
        {layer.name: layer for layer in layers},
        {entry.node: entry.name for entry in analysis.ledger.layers},
    )
    touched = {group.name: dict.fromkeys(group.layers) for group in analysis.groups}
    for consumer in analysis.ledger.consumers:
        for group in analysis.groups_on(consumer.axis) if consumer.node in names else ():
            touched[group.name][names[consumer.node]] = None
    macs, signature = node_macs(analysis), network.signature.original or network.signature
    return ModelSummary(
        inputs=[_tensor(name, info) for name, info in signature.inputs.items()],
        outputs=[_tensor(name, info) for name, info in signature.outputs.items()],
        macs=round(float(costs.macs(*costs.dense))),
        params=network.count_parameters(),
        least_macs=round(float(costs.macs(*smallest))),
        least_params=round(float(costs.params(*smallest))),
        groups=[
            GroupSummary(
                name=group.name,
                width=group.width,
                layers=list(group.layers),
                macs=sum(by_name[name].macs for name in touched[group.name]),
                params=sum(by_name[name].params for name in touched[group.name]),
                time_ms=sum(by_name[name].time_ms or 0 for name in touched[group.name]),
            )
            for group in analysis.groups
        ],
        branches=[
            BranchSummary(
                name=branch.name,
                layers=list(branch.layers),
                groups=[group.name for group in analysis.groups if set(group.layers) <= set(branch.layers)],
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
        warnings=model_warnings(analysis),
    )


def why_nothing_can_be_cut(analysis: Analysis) -> str:
    if not analysis.layers:
        return "Nothing can be cut: the model has no convolution, linear, embedding or recurrent layer."
    locks = analysis.locks()
    reasons = "; ".join(f"{lock.layer}: {lock.reason}" for lock in locks[:3])
    return f"Nothing can be cut, because the outputs of every layer are locked ({reasons}{'; ...' * (len(locks) > 3)})."


def model_warnings(analysis: Analysis) -> list[str]:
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
    if not analysis.groups and not analysis.branches:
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
