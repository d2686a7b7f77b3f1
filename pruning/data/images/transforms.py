"""Decoding an image and bringing it to a model's input size."""

import io
import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageOps

from prunery.errors import InputError
from pruning.data.preprocessing import Preprocessing
from pruning.data.shapes import channel_axis, describe_sizes, dtype_name, fits
from pruning.data.source import DecodeContext, Feed
from pruning.data.store import Column
from pruning.data_options import MAX_SIDE, Resize
from pruning.graph.network import TensorInfo

MAX_PIXELS = 80_000_000
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".heic")
# Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LETTERBOX_GREY = 114


class UnreadableImage(Exception):
    pass


def open_image(content: bytes) -> Image.Image:
    """The image, upright as a viewer shows it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("it is not an image") from error
    except Exception as error:  # Pillow's decoders raise nearly every kind on broken input.
        raise UnreadableImage(str(error)[:100]) from error


@dataclass(frozen=True)
class Placement:
    """Where an image lands: scaled to `size`, its corner at `offset` on a `canvas`. All are (width, height)."""

    size: tuple[int, int]
    offset: tuple[int, int]
    canvas: tuple[int, int]

    def apply(self, image: Image.Image, resample: Image.Resampling, fill: int) -> np.ndarray:
        (width, height), (left, top) = self.size, self.offset
        if width * height > MAX_PIXELS:
            raise UnreadableImage("it is too long and thin to resize")
        image = image.resize(self.size, resample)
        if self.size != self.canvas:
            bands = len(image.getbands())
            canvas = Image.new(image.mode, self.canvas, (fill,) * bands if bands > 1 else fill)
            canvas.paste(image, (left, top))
            image = canvas
        return np.asarray(image)


@dataclass(frozen=True)
class ImageTransform:
    """The resize, crop or padding, and the colour mode, that fit an image to the model's input."""

    height: int
    width: int
    channels: int
    resize: Resize
    crop_share: float
    resample: Image.Resampling

    @classmethod
    def of(cls, preprocessing: Preprocessing, height: int, width: int, channels: int, resize: Resize) -> Self:
        share = preprocessing.crop_share if resize == "crop" or preprocessing.crop_after_stretch else 1
        return cls(height, width, channels, resize, share, Image.Resampling[preprocessing.interpolation.upper()])

    def place(self, width: int, height: int) -> Placement:
        canvas = (self.width, self.height)
        if self.resize == "shortest":
            scale = min(self.height / min(width, height), self.width / max(width, height))
            size = (max(1, int(width * scale + 1e-6)), max(1, int(height * scale + 1e-6)))
            return Placement(size, (0, 0), size)
        # An image of exactly the right size was prepared for the model already, and is not cropped again.
        if (width, height) == canvas:
            return Placement(canvas, (0, 0), canvas)
        if self.resize == "stretch":
            size = (int(self.width / self.crop_share), int(self.height / self.crop_share))
        elif self.resize == "crop":
            scale = max(int(self.width / self.crop_share) / width, int(self.height / self.crop_share) / height)
            size = (int(width * scale + 1e-6), int(height * scale + 1e-6))
        else:
            scale = min(self.width / width, self.height / height)
            size = (max(1, round(width * scale)), max(1, round(height * scale)))
        return Placement(size, (round((self.width - size[0]) / 2), round((self.height - size[1]) / 2)), canvas)

    def pixels(self, image: Image.Image) -> np.ndarray:
        """The transformed image as a uint8 HWC array."""
        try:
            image = (image.convert("RGBA") if "transparency" in image.info else image).convert(_MODES[self.channels])
        except ValueError as error:
            raise UnreadableImage(str(error)[:100]) from error
        fill = _LETTERBOX_GREY if self.resize == "pad" else 0
        return np.atleast_3d(self.place(*image.size).apply(image, self.resample, fill))

    def rows(self, images: np.ndarray) -> np.ndarray:
        """The same for a uint8 NHWC array."""
        return np.stack([self.pixels(Image.fromarray(x[..., 0] if x.shape[2] == 1 else x)) for x in images])


def transform_for(info: TensorInfo, context: DecodeContext, usual: Resize) -> ImageTransform:
    """Take the size and resize mode from the options, else the model's preprocessing, else its exported shape."""
    axis, signature, preprocessing = channel_axis(info), context.network.signature, context.preprocessing
    assert axis is not None
    exported = info.shape[2:] if axis == 1 else info.shape[1:3]
    height, width = info.sizes[2:] if axis == 1 else info.sizes[1:3]
    resize, channels = preprocessing.resize or usual, info.sizes[axis]
    fixed = any(isinstance(size, int) for size in exported)
    if fixed and resize == "shortest":
        resize = "stretch"
    elif preprocessing.size and (context.options.size or not fixed):
        height, width = preprocessing.size
    row = (channels, height, width) if axis == 1 else (height, width, channels)
    if not fits(row, info, signature) or max(height, width) > MAX_SIDE:
        needed = describe_sizes(exported, signature)
        detail = f"Images would be brought to {height}x{width}, but the model was exported for {needed}."
        remedy = f"Set the size option to suit the model (at most {MAX_SIDE}), or export the model again."
        raise InputError("data_shape", detail, remedy)
    context.preprocessing = preprocessing.model_copy(update={"size": (height, width), "resize": resize})
    return ImageTransform.of(preprocessing, height, width, channels, resize)


def pixel_feed(column: Column, info: TensorInfo, context: DecodeContext, scale: float) -> Feed:
    """Divides by `scale` and normalises, unless the model takes integers."""
    axis = channel_axis(info)
    assert axis is not None
    feed = Feed(kind="pixels", column=column, dtype=dtype_name(info), channels_first=axis == 1)
    if not info.dtype.is_floating_point:
        return feed
    mean, std = normalisation(info.sizes[axis], context, scale)
    return feed.model_copy(update={"scale": scale, "mean": mean, "std": std, "bgr": context.preprocessing.bgr})


def normalisation(
    channels: int, context: DecodeContext, scale: float = 255
) -> tuple[list[float] | None, list[float] | None]:
    """The stated mean and std, on the 0-1 scale. They and `context.preprocessing` take in the `input_range`."""
    mean, std = context.preprocessing.mean, context.preprocessing.std
    low, high = context.options.input_range or (0, 1)
    if (low, high) != (0, 1):  # Those that the model carries are for 0-1.
        mean, std = context.options.mean or [0], context.options.std or [1]
    for name, values in (("mean", mean), ("std", std)):
        if values and len(values) not in (1, channels):
            detail = f"The {name} has {len(values)} values, but the model takes {channels} channels."
            raise InputError("bad_preprocessing", detail, "Give one value, or one for each channel.")
        if context.options.model_dump()[name] and values and scale > 1 and min(values) > 1 >= high:
            detail = f"The {name} is {values}, but it applies to pixels that are scaled to 0-1."
            remedy = f"Did you mean {[round(v / 255, 4) for v in values]}? If the model takes 0-255, set input_range."
            raise InputError("bad_preprocessing", detail, remedy)
    if mean and std and (low, high) != (0, 1):
        mean, std = [(value - low) / (high - low) for value in mean], [value / (high - low) for value in std]
        context.preprocessing = context.preprocessing.model_copy(update={"mean": mean, "std": std})
    return mean, std
