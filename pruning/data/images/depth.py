"""Images of more than 8 bits: which of their values are black and white."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

PixelRange = tuple[float, float]
_USUAL_WHITES = (255, 1023, 4095, 65535)


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def range_of(images: Iterable[Image.Image]) -> PixelRange:
    """One range for all, so that a dark image stays dark. The files do not say how many of their bits are in use."""
    low, high, whole = 0.0, 0.0, True
    for image in images:
        values = np.nan_to_num(np.asarray(image), nan=0, posinf=0, neginf=0)
        low, high, whole = min(low, float(values.min())), max(high, float(values.max())), whole and image.mode != "F"
    if low < 0:
        return low, high
    if not whole:
        return 0, 1 if high <= 1 else 255 if 16 < high <= 255 else high
    saturated = 2 ** int(high).bit_length() - 1
    return 0, high if high == saturated > 255 else next((white for white in _USUAL_WHITES if high <= white), saturated)


def to_eight_bits(image: Image.Image, ends: PixelRange) -> tuple[Image.Image, bool]:
    """Also whether some values lie outside the range."""
    shares = (np.nan_to_num(np.asarray(image, np.float32), nan=0, posinf=0, neginf=0) - ends[0]) / (ends[1] - ends[0])
    clipped = bool(shares.min() < -0.01 or shares.max() > 1.01)
    return Image.fromarray((shares * 256).clip(0, 255).astype(np.uint8)), clipped
