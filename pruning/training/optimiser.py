"""Adam, with each tensor's rate set by its own scale and fan-in, so that no model needs a rate chosen for it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pruning.graph.network import Network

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
    """A step never waits for the device."""

    def __init__(self, student: Network, scales: Mapping[str, float]) -> None:
        tensors = student.tensors
        self._weights = {name: tensors[name] for name in scales if tensors[name].requires_grad}
        groups = [
            {"params": [self._weights[name] for name in own], "scale": statistics.geometric_mean(own.values())}
            for own in _by_octave({name: scales[name] for name in self._weights})
        ]
        half = any(weight.dtype == torch.float16 for weight in self._weights.values())
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-4 if half else 1e-8, fused=True)
        self.skipped_steps = torch.zeros((), device=student.device)
        """Those whose gradient was not finite, and which changed nothing."""

    def step(self, loss: Tensor, rate: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = group["scale"] * rate
        loss.backward()
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True).float()
        # The fused kernel divides by the first and skips on the second, as it does for torch's GradScaler.
        vars(self._adam).update(
            grad_scale=(norm / _MAX_GRADIENT_NORM).clamp_min(1), found_inf=(~norm.isfinite()).float()
        )
        self._adam.step()
        self._adam.zero_grad()
        self.skipped_steps += ~norm.isfinite()

    @property
    def moments(self) -> dict[str, dict[str, Tensor]]:
        return {name: self._adam.state[weight] for name, weight in self._weights.items() if weight in self._adam.state}

    def restore(self, name: str, kind: str, value: Tensor) -> None:
        """One entry of `moments`. The fused kernel needs each moment laid out like its weight."""
        weight = self._weights[name]
        moment = value.to(weight.device, copy=True) if kind == "step" else torch.empty_like(weight).copy_(value)
        self._adam.state[weight][kind] = moment


def _by_octave(scales: Mapping[str, float]) -> list[dict[str, float]]:
    usual, groups = statistics.median(scales.values()) or 1, defaultdict[int, dict[str, float]](dict)
    for name, scale in scales.items():
        scale = min(max(scale, usual / 2 ** (_OCTAVES // 2)), usual * 2 ** (_OCTAVES // 2))
        groups[round(math.log2(scale / usual))][name] = scale
    return list(groups.values())
