"""Batch norm for the narrow, odd widths that cuts leave.

On the CPU, torch's channels-last kernel vectorises along the channels, and is several times slower where they do not
fill a vector. Here it is handed several pixels side by side as one wide row, and their statistics are pooled.
"""

from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
_LANES = 16
_WIDEST = 48


def fold_narrow_norms(graph: fx.Graph) -> None:
    """Changes the graph in place."""
    for node in graph.nodes:
        if node.target is aten.batch_norm.default:
            node.target = folded_batch_norm


def folded_batch_norm(x: Tensor, *arguments: Any) -> Tensor:
    """Takes the arguments of `aten.batch_norm`."""
    *tensors, training, momentum, eps, _ = arguments
    if training and _gains(x) and all(tensor is not None and tensor.dtype == torch.float32 for tensor in tensors):
        return _FoldedNorm.apply(x, *tensors, momentum, eps)
    return aten.batch_norm(x, *arguments)


def _gains(x: Tensor) -> bool:
    if x.device.type != "cpu" or x.ndim != 4 or not x.is_contiguous(memory_format=torch.channels_last):
        return False
    pixels = x.numel() // max(x.shape[1], 1)
    return x.shape[1] < _WIDEST and x.shape[1] % _LANES > 0 and pixels % _LANES == 0 and pixels > _LANES**2


class _FoldedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, means: Tensor, variances: Tensor, momentum: float, eps: float
    ) -> Tensor:
        rows, count = _rows(x), x.numel() // x.shape[1]
        # Running statistics in full precision make the kernel work in it too.
        unused = weight.new_zeros(2, rows.shape[1])
        lane_means, lane_variances = map(_lanes, torch.batch_norm_update_stats(rows, unused[0], unused[1], 1.0))
        mean, variance = lane_means.mean(0), lane_variances.mean(0) + lane_means.var(0, correction=0)
        means.lerp_(mean, momentum)
        variances.lerp_(variance * count / (count - 1), momentum)
        wide = torch.stack([weight, bias, mean, variance]).repeat(1, _LANES)
        ctx.save_for_backward(x, wide)
        ctx.eps = eps
        return _like(x, aten.native_batch_norm(rows, *wide, False, 0.0, eps)[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, (weight, _, mean, variance) = ctx.saved_tensors
        rows, count = _rows(x), x.numel() // x.shape[1]
        direct, *by_lane = aten.native_batch_norm_backward(
            _rows(gradient), rows, weight, mean, variance, None, None, False, ctx.eps, [True, True, True]
        )
        of_weight, of_bias = (_lanes(values).sum(0) for values in by_lane)
        # The kernel held the statistics fixed. What flows through them is linear in the input.
        scale = (variance + ctx.eps).rsqrt()
        slope = -weight * scale.square() * of_weight.repeat(_LANES) / count
        offset = -weight * scale * of_bias.repeat(_LANES) / count - slope * mean
        direct.addcmul_(rows, slope.to(rows.dtype)).add_(offset.to(rows.dtype))
        return _like(x, direct), of_weight, of_bias, None, None, None, None


def _rows(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).reshape(-1, _LANES * images.shape[1])


def _like(images: Tensor, rows: Tensor) -> Tensor:
    """Detached, since autograd forbids changing a function's result in place if it is a view."""
    return rows.as_strided(images.shape, images.stride()).detach()


def _lanes(values: Tensor) -> Tensor:
    return values.float().view(_LANES, -1)
