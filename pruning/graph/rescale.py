"""Shrinking images inside a model, so that its inputs stay as they were."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pruning.graph.network import Dynamic, Network
from pruning.graph.stepping import Stepper


def rescale(network: Network, images: Sequence[int], scale: float) -> Network:
    """A network with the same tensors that first resizes these NCHW inputs. Recorded inner shapes go stale."""
    if scale == 1:
        return network
    graph = network.copy_graph()
    inputs = graph.find_nodes(op="placeholder")
    for image in (inputs[position] for position in images):
        with graph.inserting_after(inputs[-1]):
            small = graph.call_function(torch.ops.aten.upsample_bilinear2d.vec, (image, None, False, [scale, scale]))
        small.meta["info"] = image.meta["info"]
        image.replace_all_uses_with(small, lambda user, small=small: user is not small)
    return Network.build(graph, network.tensors, network.signature, network.extras)


@torch.no_grad()
def with_true_shapes(network: Network, inputs: Sequence[Tensor]) -> Network:
    """Record again, in place, the fixed sizes that `rescale` changed."""
    stepper = Stepper(network, [[tensor.clone() for tensor in inputs]])
    for node in stepper:
        (value,), info = stepper.run(node), node.meta.get("info")
        if info and node.op == "call_function":
            pairs = zip(info, value, strict=False) if isinstance(info, list) else [(info, value)]
            infos = [
                replace(
                    old,
                    shape=tuple(a if isinstance(a, Dynamic) else b for a, b in zip(old.shape, new.shape, strict=True)),
                )
                if old and new is not None and new.ndim == len(old.shape)
                else old
                for old, new in pairs
            ]
            node.meta["info"] = infos if isinstance(info, list) else infos[0]
    return network
