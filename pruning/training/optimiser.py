"""Adam, with each tensor's rate set by its own scale and fan-in, so that no model needs a rate chosen for it."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pruning.graph.network import Network
from pruning.training.state import unique_tensors

_MAX_GRADIENT_NORM = 5.0


def rate_scales(network: Network) -> dict[str, float]:
    scales = {}
    for name, weight in unique_tensors(network).items():
        if isinstance(weight, nn.Parameter) and weight.is_floating_point() and weight.numel():
            size = float(weight.detach().float().norm()) / math.sqrt(max(int(weight.count_nonzero()), 1))
            fan_in = weight[0].numel() if weight.squeeze().ndim > 1 else 0
            scales[name] = size / math.sqrt(max(fan_in, 64)) if fan_in else max(size, 0.1) / 50
    return scales


class Optimiser:
    def __init__(self, student: Network, scales: Mapping[str, float], moments: dict[str, dict[str, Tensor]]) -> None:
        """`moments` is what `self.moments` gave before a pause. It is emptied as it is copied, to save memory."""
        tensors = student.tensors
        self._weights = {name: tensors[name] for name in scales if tensors[name].requires_grad}
        groups = [{"params": [weight], "scale": scales[name]} for name, weight in self._weights.items()]
        half = any(weight.dtype == torch.float16 for weight in self._weights.values())
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-4 if half else 1e-8, fused=True)
        while moments:
            name, own = moments.popitem()
            weight = self._weights[name]
            # The fused kernel needs each moment laid out like its weight.
            self._adam.state[weight] = {
                kind: value.to(weight.device, copy=True) if kind == "step" else torch.empty_like(weight).copy_(value)
                for kind, value in own.items()
            }

    def step(self, loss: Tensor, rate: float) -> bool:
        """Returns False, and changes nothing, if the gradient is not finite."""
        for group in self._adam.param_groups:
            group["lr"] = group["scale"] * rate
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(list(self._weights.values()), _MAX_GRADIENT_NORM, foreach=True)
        if is_finite := bool(norm.isfinite()):
            self._adam.step()
        self._adam.zero_grad()
        return is_finite

    @property
    def moments(self) -> dict[str, dict[str, Tensor]]:
        return {name: self._adam.state[weight] for name, weight in self._weights.items() if weight in self._adam.state}
