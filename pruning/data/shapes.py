"""Checks of sizes against what a model was exported for."""

import math
from collections.abc import Sequence

from pruning.graph.network import Dynamic, Signature, TensorInfo

IMAGE_CHANNELS = (3, 1, 4)
"""Channel counts, most common first."""
_LEAST_PIXELS = 64


def size_range(size: int | Dynamic, signature: Signature) -> tuple[int, int | None]:
    if isinstance(size, int):
        return size, size
    return signature.ranges.get(size.expression, (1, None))


def fits(row_shape: Sequence[int], info: TensorInfo, signature: Signature) -> bool:
    if len(row_shape) != len(info.shape) - 1:
        return False
    for given, size in zip(row_shape, info.shape[1:], strict=True):
        least, greatest = size_range(size, signature)
        # torch records 2 as the minimum of every dynamic size, though such graphs take 1 as well.
        if given < (1 if isinstance(size, Dynamic) and least <= 2 else least) or given > (greatest or given):
            return False
    return True


def describe_sizes(sizes: Sequence[int | Dynamic], signature: Signature) -> str:
    def describe(size: int | Dynamic) -> str:
        least, greatest = size_range(size, signature)
        if least == greatest:
            return str(least)
        if greatest is None:
            return "any" if least <= 2 else f"({least} or more)"
        return f"({least} to {greatest})"

    return "x".join(map(describe, sizes)) or "a single value"


def describe_inputs(signature: Signature) -> str:
    inputs = signature.inputs.items()
    return ", ".join(
        f"{name} ({dtype_name(info)}, {describe_sizes(info.shape[1:], signature)})" for name, info in inputs
    )


def channel_axis(info: TensorInfo) -> int | None:
    """1 or 3 for an input that is shaped like a batch of images."""
    if len(info.shape) != 4:
        return None
    return next((axis for axis in (1, 3) if info.shape[axis] in IMAGE_CHANNELS), None)


def takes_unshaped_pixels(info: TensorInfo, signature: Signature) -> bool:
    """Whether bytes for this input may be pixels, though it is no batch of images: flat digits, or clips of video."""
    is_large = info.dtype.is_floating_point and math.prod(info.sizes[1:]) >= _LEAST_PIXELS
    return is_large and not any(map(channel_axis, signature.inputs.values()))


def dtype_name(info: TensorInfo) -> str:
    return str(info.dtype).removeprefix("torch.")
