"""Faster float32 matrix products for the engine's own work. A model that is being timed never gets them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

_STRIPS, _LEAST_STRIP = 8, 192


def gram(x: Tensor) -> Tensor:
    """`x.mT @ x` in little more than half the time, since it is symmetric. torch has no such product (BLAS's syrk)."""
    width = x.shape[-1]
    result, step = x.new_empty(*x.shape[:-2], width, width), max(-(-width // _STRIPS), _LEAST_STRIP)
    for at in range(0, width, step):
        strip = x[..., at:].mT @ x[..., at : at + step]
        result[..., at:, at : at + step], result[..., at : at + step, at:] = strip, strip.mT
    return result


@contextmanager
def quick_matmul() -> Iterator[None]:
    """On AMD's processors with AVX-512, oneDNN multiplies twice as fast as MKL, which torch takes by default.

    torch calls oneDNN once it may round to bfloat16. oneDNN does round only with AMX, so elsewhere this stays float32.
    """
    if not _stays_exact():
        yield
        return
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


@cache
def cpu_abilities() -> dict[str, object]:
    # Older releases of torch have no public way to ask.
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def _stays_exact() -> bool:
    return bool(cpu_abilities().get("avx512_bf16")) and not cpu_abilities().get("amx_bf16")
