"""The usual ways of scaling pixels for a model, and what the model itself shows of its own.

Each clue returns the scales that it leaves possible: none if it has nothing to say.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from pruning.graph.arguments import argument, operator_name
from pruning.graph.network import Network, downstream
from pruning.graph.stepping import Stepper

_LAYERS = ("conv", "linear", "matmul", "addmm", "mm", "bmm", "einsum")
_LEAST_NORM_STEPS = 50
"""After fewer, a batch norm's statistics still hold much of their initial values."""
_NORM_MARGIN = 0.3
"""In standard deviations, and in their logarithm. The nearest two scales, 0-1 and -1 to 1, are 0.7 apart."""


@dataclass(frozen=True)
class PixelScale:
    name: str
    options: str
    """What a user sets to ask for it."""
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    """Both on the 0-1 scale."""
    is_exact: bool = True
    """False for one that stands for a family, whose numbers only the user knows."""

    @property
    def is_large(self) -> bool:
        return max(self.std) <= 1 / 255


UNIT = PixelScale("0-1", "input_range 0,1")
BYTES = PixelScale("0-255", "input_range 0,255", std=(1 / 255,))
SIGNED = PixelScale("-1 to 1", "input_range -1,1", (0.5,), (0.5,))
IMAGENET = PixelScale(
    "ImageNet's mean and std",
    "mean 0.485,0.456,0.406 with std 0.229,0.224,0.225",
    (0.485, 0.456, 0.406),
    (0.229, 0.224, 0.225),
)


@dataclass(frozen=True)
class Images:
    """A batch of a network's inputs, of which one holds images on the 0-1 scale."""

    inputs: Sequence[Tensor]
    place: int
    channel_axis: int | None

    def scaled(self, scale: PixelScale) -> list[Tensor]:
        shape, pixels = (-1, 1, 1) if self.channel_axis == 1 else (-1,), self.inputs[self.place]
        mean, std = (pixels.new_tensor(values).view(shape) for values in (scale.mean, scale.std))
        return self.holding((pixels - mean) / std)

    def holding(self, pixels: Tensor) -> list[Tensor]:
        return [pixels if at == self.place else tensor.clone() for at, tensor in enumerate(self.inputs)]

    def usual_scales(self) -> list[PixelScale]:
        pixels = self.inputs[self.place].float()
        channels = (pixels.movedim(self.channel_axis, 0) if self.channel_axis else pixels[None]).flatten(1)
        mean, std = tuple(channels.mean(1).tolist()), tuple(channels.std(1, correction=0).clamp_min(0.05).tolist())
        return [
            *(UNIT, BYTES, SIGNED),
            *[IMAGENET] * (len(channels) == 3),
            PixelScale("a mean and std of its own", "give them as mean and std", mean, std, is_exact=False),
            PixelScale("0-255 less a mean", "input_range 0,255 with that mean", mean, BYTES.std, is_exact=False),
        ]


def by_first_steps(network: Network, images: Images) -> list[PixelScale]:
    """A model that divides by about 255, or subtracts about 128, before its first layer takes 0-255."""
    reached = _reached(network.graph, images.place)
    layer = next((node for node in reached if operator_name(node).startswith(_LAYERS)), None)
    if layer is None:
        return []
    source, pixels = next(node for node in layer.all_input_nodes if node in reached), images.inputs[images.place]
    batches = [images.holding(pixels + shift) for shift in (0, 64, 255)]
    dark, grey, bright = (float(values.float().mean()) for values in _values_at(network, source, batches))
    gain = (bright - dark) / 255
    if not (gain > 1 / 300 and abs((grey - dark) / 64 - gain) < gain / 10):
        return []
    return [BYTES] if gain < 1 / 30 or 90 < -dark / gain < 160 else []


def by_first_norm(network: Network, images: Images, scales: Sequence[PixelScale]) -> list[PixelScale]:
    """A batch norm remembers what reached it in training. Data of another kind fits worse, so the margin grows."""
    norm = next((node for node in _reached(network.graph, images.place) if "batch_norm" in operator_name(node)), None)
    stored: list[Any] = [argument(norm, name) for name in ("running_mean", "running_var")] if norm else [None]
    if norm is None or any(node is None or node.op != "get_attr" for node in stored):
        return []
    mean, variance = (network.tensors[node.target].float() for node in stored)
    steps = network.tensors.get(stored[0].target.replace("running_mean", "num_batches_tracked"))
    if (variance == 1).all() or (steps is not None and steps.numel() == 1 and 0 < steps < _LEAST_NORM_STEPS):
        return []

    def distance(values: Tensor) -> float:
        channels = values.movedim(1, 0).flatten(1).float()
        ours, theirs = channels.std(1, correction=0).clamp_min(1e-12), variance.sqrt().clamp_min(1e-12)
        gaps = (ours / theirs).log().abs() + (channels.mean(1) - mean).abs() / ours.maximum(theirs)
        return float(gaps.nan_to_num(torch.inf).median())

    distances = list(map(distance, _values_at(network, norm.all_input_nodes[0], list(map(images.scaled, scales)))))
    limit = min(distances) + max(min(distances), _NORM_MARGIN)
    fitting = [scale for scale, gap in zip(scales, distances, strict=True) if gap <= limit]
    # Bright images at -1 to 1 look like ordinary ones at 0-1, so such a fit may be that of a model for 0-1.
    may_be_unit = any(0.25 < images.scaled(scale)[images.place].mean() < 0.75 for scale in fitting)
    return [scale for scale in scales if scale in fitting or (may_be_unit and scale == UNIT)]


def by_example(values: Tensor | None, scales: Sequence[PixelScale]) -> list[PixelScale]:
    """`values` are those of the export's example. `rand` or `randn` in its place shows only that pixels are small."""
    if values is None or not 0 < values.max() - values.min() < 300:
        return []
    low, high = float(values.min()), float(values.max())
    if high > 16:
        return [scale for scale in scales if scale.is_large and scale.is_exact == (low >= 0)]
    is_picture = looks_like_a_picture(values)
    if -1 <= low < 0 and high <= 1 and (is_picture or values.std() > 0.45):
        return [SIGNED]
    if is_picture and low >= 0 and high <= 1:
        return [UNIT]
    return [scale for scale in scales if not scale.is_large and not (is_picture and scale.is_exact)]


def looks_like_a_picture(values: Tensor) -> bool:
    """Neighbouring pixels are alike, and each of three channels has 256 levels."""
    return bool(values.diff().var() < values.var() or len(values.unique()) <= min(3 * 256, len(values) // 3))


def _reached(graph: fx.Graph, place: int) -> dict[fx.Node, None]:
    """The tensors that come from one input, in the graph's order."""
    names = downstream(graph, [graph.find_nodes(op="placeholder")[place].name])
    return dict.fromkeys(node for node in graph.nodes if node.name in names and "info" in node.meta)


@torch.no_grad()
def _values_at(network: Network, wanted: fx.Node, batches: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    stepper = Stepper(network, batches)
    return next(stepper.run(node) for node in stepper if node is wanted)
