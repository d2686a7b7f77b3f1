"""The layers whose weights can be refitted by least squares, and how to read and write them as matrices."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from pruning.data.source import listed
from pruning.graph.arguments import argument, has_argument, operator_name
from pruning.graph.ledger import Axis, Consumer
from pruning.graph.network import Network
from pruning.graph.stepping import Stepper
from pruning.structure.analysis import Analysis

_VIEWS = {"t", "transpose", "permute", "numpy_T", "mT", "alias"}
_PARTS = {"split", "split_with_sizes", "chunk"}
_UNCHANGED = {"dropout", "clone", "contiguous", "getitem", "view", "reshape"}


@dataclass(frozen=True)
class Site:
    """A layer seen as `rows @ matrix.T`, once per group of a grouped convolution."""

    consumer: Consumer
    tensor: str
    outputs: Axis
    has_bias: bool
    norm: str | None
    """The batch norm that its output goes straight into."""
    join: str | None
    """The residual addition that its output goes into, after that."""
    shortcut: int
    rectified: bool
    """Whether a ReLU comes after those."""

    @property
    def is_conv(self) -> bool:
        return self.consumer.layout == "conv"

    @property
    def can_shift(self) -> bool:
        return self.has_bias or self.norm is not None


def find_sites(analysis: Analysis) -> dict[str, Site]:
    nodes = {node.name: node for node in analysis.network.graph.nodes}
    reads = Counter(node.target for node in nodes.values() if node.op == "get_attr")
    axes, sites = analysis.coupling.axes, {}
    for consumer in analysis.ledger.consumers:
        tensor = _sole_tensor(nodes[consumer.weight], reads)
        if consumer.layout is None or tensor is None or analysis.coupling.weights.get(consumer.input or ""):
            continue
        node, channel = nodes[consumer.node], 1 if consumer.layout == "conv" else -1
        others = list(axes[node.name])
        outputs = others.pop(channel)
        if any(map(analysis.groups_on, others)):
            continue
        bias = nodes.get(consumer.bias or "")
        has_bias = bias is not None and len(axes[bias.name]) == 1 and _sole_tensor(bias, reads) is not None
        sites[node.name] = Site(consumer, tensor, outputs, has_bias, *_what_follows(node, channel, reads))
    return sites


def layer_names(analysis: Analysis, nodes: Iterable[str]) -> str:
    """For a message."""
    names = {layer.node: layer.name for layer in analysis.ledger.layers}
    return listed(dict.fromkeys(names.get(node, node) for node in nodes))


def _sole_tensor(node: fx.Node, reads: Counter) -> str | None:
    """The stored tensor that `node` is a view of, if writing through the view affects no other reader."""
    while node.op != "get_attr":
        name = operator_name(node)
        if name not in _PARTS and (name not in _VIEWS | {"getitem"} or len(node.users) > 1):
            return None
        node = node.all_input_nodes[0]
    return str(node.target) if len(node.users) == 1 and reads[node.target] == 1 else None


def _what_follows(node: fx.Node, channel: int, reads: Counter) -> tuple[str | None, str | None, int, bool]:
    norm, join, shortcut, sizes = None, None, 0, node.meta["info"].sizes
    while len(users := [user for user in node.users if user.users]) == 1:
        user, name = users[0], operator_name(users[0]).removesuffix("_")
        if name in ("relu", "relu6") or (name == "hardtanh" and argument(user, "min_val") == 0):
            return norm, join, shortcut, True
        if "batch_norm" in name and not (norm or join) and (channel == 1 or len(sizes) == 2) and user.args[0] is node:
            stored = [argument(user, key) for key in ("running_mean", "running_var", "weight", "bias")]
            if stored[0] is None or not all(entry is None or _sole_tensor(entry, reads) for entry in stored):
                break
            norm = user.name
        elif name == "add" and not join and all(_is_like(side, sizes, channel) for side in user.args):
            if argument(user, "alpha") != 1:
                break
            join, shortcut = user.name, int(user.args[0] is node)
        elif name not in _UNCHANGED or (name in ("view", "reshape") and not _is_like(user, sizes, channel)):
            break
        node = user
    return norm, join, shortcut, False


def _is_like(node: object, sizes: tuple[int, ...], channel: int) -> bool:
    given = getattr(node.meta.get("info"), "sizes", ()) if isinstance(node, fx.Node) else ()
    if channel == 1:
        return given == sizes
    return given[-1:] == sizes[-1:] and torch.Size(given).numel() == torch.Size(sizes).numel()


class SiteView:
    """A site in a network that a stepper has run up to it."""

    def __init__(self, site: Site, nodes: dict[str, fx.Node], stepper: Stepper, weight: Tensor | None = None) -> None:
        self.site, self.node, self._nodes, self._stepper = site, nodes[site.consumer.node], nodes, stepper
        weight = stepper[site.consumer.weight][0] if weight is None else weight
        self._weight = weight if site.consumer.weight_dim == 1 else weight.T
        self.groups: int = argument(self.node, "groups") if site.is_conv else 1
        # Where a branch was dropped, the layer reads another node than it did in the dense graph.
        self._input: fx.Node = next(
            source
            for source in self.node.all_input_nodes
            if source.name not in (site.consumer.weight, site.consumer.bias)
        )

    def unsplit(self, site: Site, network: Network) -> SiteView:
        """From the first half of a pair: the one layer that `network` still has in its place, on the same inputs."""
        nodes = {node.name: node for node in network.graph.nodes}
        return SiteView(site, nodes, self._stepper, network.tensors[site.tensor])

    @property
    def matrix(self) -> Tensor:
        """[groups, outputs, columns]; a convolution's columns are its channels times its taps."""
        return self._weight.float().reshape(self.groups, len(self._weight) // self.groups, -1)

    @property
    def bias(self) -> Tensor | float:
        """Zero where the bias is not a plain vector; callers then leave it in the target's mean."""
        return self._stepper[self.site.consumer.bias or ""][0].float() if self.site.has_bias else 0.0

    def write(self, matrix: Tensor, shift: Tensor | None = None) -> None:
        """Set the weights, and add `shift` to the outputs."""
        self._weight.copy_(matrix.reshape(self._weight.shape))
        if shift is not None and self.site.has_bias:
            self._stepper[self.site.consumer.bias or ""][0].add_(shift.flatten())
        elif shift is not None and self.site.norm:
            self._norm_tensor("running_mean").sub_(shift.flatten())

    def gain(self) -> Tensor:
        """What the batch norm that follows multiplies each output by."""
        if self.site.norm is None:
            return torch.ones(len(self._weight), device=self._weight.device)
        norm = self._nodes[self.site.norm]
        gain = (self._norm_tensor("running_var").float() + argument(norm, "eps")).rsqrt()
        return gain if argument(norm, "weight") is None else gain * self._norm_tensor("weight")

    def offset(self) -> Tensor | float:
        """What the bias and the batch norm add to each output, after the gain."""
        if self.site.norm is None:
            return self.bias
        shift = 0.0 if argument(self._nodes[self.site.norm], "bias") is None else self._norm_tensor("bias").float()
        return (self.bias - self._norm_tensor("running_mean")) * self.gain() + shift

    def inputs(self) -> list[Tensor]:
        return self._stepper[self._input.name]

    def shortcut(self) -> list[Tensor] | None:
        """What the outputs are about to be added to, if that has been computed and is not one mask for all samples."""
        join = self._nodes.get(self.site.join or "")
        other = join.args[self.site.shortcut] if join is not None else None
        if not isinstance(other, fx.Node) or other.name not in self._stepper:
            return None
        values, leading = self._stepper[other.name], slice(1 if self.site.is_conv else -1)
        pairs = zip(values, self.inputs(), strict=True)
        return values if all(value.shape[leading].numel() == x.shape[leading].numel() for value, x in pairs) else None

    def output_rows(self, values: Iterable[Tensor], rows: list[Tensor]) -> Tensor:
        """[rows, outputs] of tensors shaped like the layer's output."""
        if not self.site.is_conv:
            return torch.cat([value.reshape(-1, value.shape[-1])[at] for value, at in zip(values, rows, strict=True)])
        return torch.cat(
            [_at(value.movedim(1, -1), at, value.ndim - 1) for value, at in zip(values, rows, strict=True)]
        )

    def blocks(self, most_columns: int) -> list[tuple[slice, slice]]:
        """Even parts of each group's input channels, and the columns of `matrix` that go with each."""
        channels, taps = self._weight.shape[1], self._weight.shape[2:].numel()
        step = math.ceil(channels / math.ceil(channels * taps / most_columns))
        return [(slice(at, at + step), slice(at * taps, (at + step) * taps)) for at in range(0, channels, step)]

    def input_rows(self, rows: list[Tensor], channels: slice = slice(None)) -> Tensor:
        """[groups, rows, columns]: what the layer reads from `channels` to make those rows of its output."""
        if not self.site.is_conv:
            return self.output_rows([x[..., channels] for x in self.inputs()], rows).float()[None]
        inputs = (x.unflatten(1, (self.groups, -1))[:, :, channels].flatten(1, 2) for x in self.inputs())
        found = torch.cat([_at(self._patches(x), at, x.ndim - 1) for x, at in zip(inputs, rows, strict=True)])
        return found.float().reshape(len(found), self.groups, -1).transpose(0, 1)

    def count_rows(self, x: Tensor) -> int:
        return self._patches(x).shape[: x.ndim - 1].numel() if self.site.is_conv else x.shape[:-1].numel()

    def _patches(self, x: Tensor) -> Tensor:
        """[batch, *positions, channels, *taps], as a view of the padded input."""
        taps = self._weight.shape[2:]
        stride, dilation = (_per_axis(argument(self.node, name), len(taps)) for name in ("stride", "dilation"))
        spans = [(size - 1) * gap + 1 for size, gap in zip(taps, dilation, strict=True)]
        padding = argument(self.node, "padding") if has_argument(self.node, "padding") else 0
        if padding == "same":
            sides = [((span - 1) // 2, span // 2) for span in spans]
        else:
            sides = [(n, n) for n in _per_axis(0 if padding == "valid" else padding, len(taps))]
        if any(map(any, sides)):
            x = F.pad(x, [n for side in reversed(sides) for n in side])
        for axis, (span, step, gap) in enumerate(zip(spans, stride, dilation, strict=True)):
            x = x.unfold(2 + axis, span, step)[..., ::gap]
        return x.movedim(1, 1 + len(taps))

    def _norm_tensor(self, name: str) -> Tensor:
        return self._stepper.run(argument(self._nodes[self.site.norm or ""], name))[0]


def _at(values: Tensor, rows: Tensor, leading: int) -> Tensor:
    """Rows numbered across the `leading` axes, without copying the rest."""
    index = []
    for size in reversed(values.shape[:leading]):
        index.append(rows % size)
        rows = rows // size
    return values[tuple(reversed(index))]


def _per_axis(value: int | list[int], rank: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * rank if len(values) == 1 else values
