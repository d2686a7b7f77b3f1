"""Image preprocessing as a library's own processor does it, found by running that on a few images.

Processors that share a setting's name do not share its meaning, so their settings alone cannot be trusted.
"""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from pruning.data.preprocessing import Interpolation, Preprocessing
from pruning.data_options import MAX_SIDE

Processor = Callable[[Image.Image], np.ndarray]
"""From an RGB image to channels, height and width."""

_WIDE, _TALL = (900, 600), (600, 800)


def measure(process: Processor, interpolation: Interpolation, longest: int | None) -> Preprocessing:
    """`longest` limits the longer side, for a processor that keeps each image's shape."""
    black, white, red = (_centre(process(Image.new("RGB", _WIDE, colour))) for colour in ("black", "white", "red"))
    std = 1 / (white - black)
    mean = -black * std
    found = Preprocessing(
        interpolation=interpolation,
        mean=(mean.round(5) + 0).tolist(),
        std=std.round(5).tolist(),
        bgr=len(red) == 3 and bool((red * std + mean)[2] > 0.5),
    )
    ramp = np.broadcast_to(np.linspace(0, 255, _WIDE[0]).round().astype(np.uint8), _WIDE[::-1])
    across = _brightness(process(Image.fromarray(ramp).convert("RGB")), found)[0]
    if across.shape != process(Image.new("RGB", _TALL)).shape[1:]:
        shortest = min(across.shape)
        return found.model_copy(
            update={"size": (shortest, longest or min(2 * shortest, MAX_SIDE)), "resize": "shortest"}
        )
    # The ramp's slope says how long the image's side was before the crop: here the longer side, there the shorter.
    ramp = np.broadcast_to(np.linspace(0, 255, _WIDE[1]).round().astype(np.uint8)[:, None], _WIDE[::-1])
    down = _brightness(process(Image.fromarray(ramp).convert("RGB")), found)[0]
    height, width = across.shape
    resized_width, resized_height = _ramp_length(across[height // 2]), _ramp_length(down[:, width // 2])
    keeps_shape = abs(resized_width / resized_height - _WIDE[0] / _WIDE[1]) < 0.1
    share = max(height / resized_height, width / resized_width) if keeps_shape else height / resized_height
    return found.model_copy(
        update={
            "size": (height, width),
            "resize": "crop" if keeps_shape else "stretch",
            # Rounded down, so that dividing by it gives the whole side again.
            "crop_share": min(max(math.floor(share * 1e6) / 1e6, 0.1), 2),
            "crop_after_stretch": not keeps_shape and share != 1,
        }
    )


def _centre(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].astype(np.float64)


def _brightness(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Undo the normalisation."""
    return pixels * np.reshape(preprocessing.std or 1, (-1, 1, 1)) + np.reshape(preprocessing.mean or 0, (-1, 1, 1))


def _ramp_length(line: np.ndarray) -> int:
    """The pixels that a whole ramp takes. The ends are left out, since they may be padding."""
    middle = line[len(line) // 8 : len(line) - len(line) // 8]
    return round(1 / np.polyfit(np.arange(len(middle)), middle, 1)[0])
