"""Reduced precision in the two runtimes that are torch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from pruning.graph.network import Signature
    from pruning.runtimes.base import Runtime


def computing_in(runtime: Runtime) -> torch.autocast:
    """Half weights alone would break on the types that a graph has baked in, and on its float32 masks."""
    import torch

    is_half = runtime.dtype != "float32"
    return torch.autocast(
        torch.device(runtime.device).type, getattr(torch, runtime.dtype) if is_half else None, is_half, False
    )


def in_own_types(signature: Signature, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [output.to(info.dtype) for output, info in zip(outputs, signature.outputs.values(), strict=True)]


def tf32_layers(runtime: Runtime) -> list[str]:
    import torch

    from pruning.cuda import has_tf32

    in_cudnn, in_cublas = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    layers = ["convolutions", "recurrent layers"] * in_cudnn + ["matrix products"] * in_cublas
    return layers if has_tf32(runtime.device) else []
