"""Adam (Kingma and Ba 2015). A tensor's rate follows its scale and fan-in, so no model needs one chosen for it."""

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from pruning.graph.network import Network

_ADAM = {"beta1": 0.9, "beta2": 0.99, "fused": True, "amsgrad": False, "weight_decay": 0, "maximize": False}
_MOMENTS = ("exp_avg", "exp_avg_sq", "step")
_MAX_GRADIENT_NORM = 5.0
_OCTAVES = 10
"""Each octave of scales is one group, and each group one kernel launch. Rarer scales join the nearest."""


def unique_tensors(network: Network) -> dict[str, Tensor]:
    """A tied tensor appears under its first name only."""
    return dict(reversed({id(tensor): (name, tensor) for name, tensor in reversed(network.tensors.items())}.values()))


def rate_scales(network: Network) -> dict[str, float]:
    scales = {}
    for name, weight in unique_tensors(network).items():
        if isinstance(weight, nn.Parameter) and weight.is_floating_point() and weight.numel():
            size = float(weight.detach().float().norm()) / math.sqrt(max(int(weight.count_nonzero()), 1))
            fan_in = weight[0].numel() if weight.squeeze().ndim > 1 else 0
            scales[name] = size / math.sqrt(max(fan_in, 64)) if fan_in else max(size, 0.1) / 50
    return scales


class Optimiser:
    """Its whole state is in tensors that change in place."""

    def __init__(self, student: Network, scales: Mapping[str, float]) -> None:
        tensors = student.tensors
        self._weights = {name: tensors[name] for name in scales if tensors[name].requires_grad}
        self.groups = _by_octave({name: scales[name] for name in self._weights})
        self._eps = 1e-4 if any(weight.dtype == torch.float16 for weight in self._weights.values()) else 1e-8
        self.moments = {
            name: {
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
                "step": torch.zeros((), device=weight.device),
            }
            for name, weight in self._weights.items()
        }
        self.skipped_steps = torch.zeros((), device=student.device)
        """Those whose gradient was not finite, and which changed nothing."""

    def step(self, loss: Tensor, rate: Tensor) -> None:
        found = torch.autograd.grad(loss, list(self._weights.values()), allow_unused=True)
        gradients = {
            # The fused kernel needs each gradient laid out like its weight.
            name: gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)
            for (name, weight), gradient in zip(self._weights.items(), found, strict=True)
            if gradient is not None
        }
        norm = torch.nn.utils.get_total_norm(list(gradients.values()), foreach=True).float()
        # The kernel divides by the first, which clips the gradients, and does nothing if the second is 1.
        guards = {"grad_scale": (norm / _MAX_GRADIENT_NORM).clamp_min(1), "found_inf": (~norm.isfinite()).float()}
        settings: dict[str, Any] = {"eps": self._eps, **_ADAM, **guards}
        with torch.no_grad():
            for group in self.groups:
                names = [name for name in group if name in gradients]
                first, second, steps = ([self.moments[name][kind] for name in names] for kind in _MOMENTS)
                weights, own = [self._weights[name] for name in names], [gradients[name] for name in names]
                adam(weights, own, first, second, [], steps, lr=rate * geometric_mean(group.values()), **settings)
            self.skipped_steps += guards["found_inf"]


def _by_octave(scales: Mapping[str, float]) -> list[dict[str, float]]:
    usual, groups = median(scales.values()) or 1, defaultdict[int, dict[str, float]](dict)
    for name, scale in scales.items():
        scale = min(max(scale, usual / 2 ** (_OCTAVES // 2)), usual * 2 ** (_OCTAVES // 2))
        groups[round(math.log2(scale / usual))][name] = scale
    return list(groups.values())
