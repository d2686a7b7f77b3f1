"""Decoding image files, and their labels with them, for a model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from prunery.errors import InputError
from pruning.data.files import Files, check_disk_space, rejecting_corrupt
from pruning.data.images.boxes import Boxes
from pruning.data.images.depth import is_deep, range_of, to_eight_bits
from pruning.data.images.transforms import Placement, UnreadableImage, open_image, pixel_feed, transform_for
from pruning.data.shapes import channel_axis, describe_inputs, dtype_name
from pruning.data.source import NO_LABEL, DecodeContext, Decoded, Feed, LabelKind, listed
from pruning.data_options import Resize
from pruning.graph.network import Signature

_MAX_FILE_BYTES = 256 * 2**20
_LABEL_TYPES = {"values": np.int64, "masks": np.int16, "boxes": np.float32}
_USUAL_RESIZE: dict[LabelKind, Resize] = {"values": "crop", "masks": "stretch", "boxes": "pad"}
Label = int | np.ndarray | str | Boxes


@dataclass
class ImageSource:
    files: Files
    title: str
    images: list[str]
    kind: LabelKind = "values"
    labels: dict[str, Label] = field(default_factory=dict)
    """By image, or empty without labels: an index into `names`, a table's values, the mask's file, or boxes."""
    names: list[str] | None = None
    numbers: list[int] | None = None
    notes: list[str] = field(default_factory=list)
    unread: str | None = None
    """Says which files seem to hold labels that no reader takes."""

    def describe(self) -> dict[str, Any]:
        labels = f"{len(self.names or ())} classes" if self.kind == "values" else self.kind
        return {"rows": len(self.images), "fields": {"image": "file"} | ({"label": labels} if self.labels else {})}

    def decode(self, context: DecodeContext) -> Decoded:
        inputs = list(context.network.signature.inputs.values())
        place = self._image_input(context.network.signature)
        transform = transform_for(inputs[place], context, "stretch" if len(inputs) > 1 else _USUAL_RESIZE[self.kind])
        check_disk_space(
            context.folder, len(self.images) * transform.height * transform.width * transform.channels, self.title
        )
        if self.names and self.kind == "values" and not context.options.task and _returns_images(context):
            detail = f"The model returns images, but the folders of {self.title} ({listed(self.names)}) give classes."
            remedy = "Put pairs of one name in folders named input and target, or masks in a folder named masks."
            raise InputError("label_form", detail, remedy)
        unreadable, brightest = [], 0
        label_type = np.float32 if self.kind == "values" and not self.names else _LABEL_TYPES[self.kind]
        with context.writer(np.uint8) as pixels, context.writer(label_type) as labels:
            for name in self.images:
                try:
                    image = self._open(name)
                    row = transform.pixels(self._eight_bits(image, context) if is_deep(image) else image)
                    brightest = max(brightest, int(row.max()))
                    if self.labels:
                        labels.append(self._label(self.labels[name], image.size, transform.place(*image.size)))
                    pixels.append(row)
                except UnreadableImage as error:
                    unreadable.append(f"{name[:200]} ({error})")
        self._report(unreadable, context)
        if 0 < brightest < 16:
            context.warn(f"Every image in {self.title} is nearly black. Save colour images with 8 bits a channel.")
        column = pixels.finish()
        feeds = [Feed(kind="pixel_mask", column=column, dtype=dtype_name(info)) for info in inputs]
        feeds[place] = pixel_feed(column, inputs[place], context, 255)
        return Decoded(
            title=self.title,
            feeds=feeds,
            image_inputs=[0] if len(feeds) == 1 and feeds[0].channels_first else [],
            labels=labels.finish() if self.labels else None,
            label_kind=self.kind,
            label_names=self.names,
            label_numbers=self.numbers,
        )

    def _image_input(self, signature: Signature) -> int:
        """The index of the image input. Any other input must be a padding mask."""
        images = [place for place, info in enumerate(signature.inputs.values()) if channel_axis(info)]
        masks = [name for name, info in signature.inputs.items() if len(info.shape) == 3 and "mask" in name]
        if len(images) != 1 or len(masks) != len(signature.inputs) - 1:
            detail = f"{self.title} holds images, but the model takes {describe_inputs(signature)}."
            raise InputError("data_shape", detail, "Give an .npz with one array for each input.")
        return images[0]

    def _open(self, name: str) -> Image.Image:
        with rejecting_corrupt(self.files.title_of(name)):
            return open_image(self.files.read(name, _MAX_FILE_BYTES))

    def _eight_bits(self, image: Image.Image, context: DecodeContext) -> Image.Image:
        """The first split settles the range for the others."""
        if (ends := context.preprocessing.pixel_range) is None:
            ends = range_of(filter(is_deep, self._readable()))
            context.preprocessing = context.preprocessing.model_copy(update={"pixel_range": ends})
            taken = f"{ends[0]:g} was taken for black and {ends[1]:g} for white"
            context.warn(f"{self.title} has images of more than 8 bits: {taken}. If that is wrong, set pixel_range.")
        image, clipped = to_eight_bits(image, ends)
        if clipped:
            context.warn(f"{self.title} has pixels outside {ends[0]:g} to {ends[1]:g}. Set pixel_range to keep them.")
        return image

    def _readable(self) -> Iterator[Image.Image]:
        for name in self.images:
            with suppress(UnreadableImage):
                yield self._open(name)

    def _label(self, label: Label, size: tuple[int, int], placement: Placement) -> np.ndarray:
        if isinstance(label, int | np.ndarray):
            return np.array(label)
        if isinstance(label, str):
            return placement.apply(self._mask(label, size), Image.Resampling.NEAREST, NO_LABEL)
        rows = label.rows.copy()
        scale, offset = np.divide(placement.size, label.span or size), np.array(placement.offset)
        corners = rows[:, 1:5].reshape(-1, 2, 2) * scale + offset
        corners = corners.clip(np.maximum(offset, 0), np.minimum(offset + placement.size, placement.canvas))
        rows[:, 1:5] = corners.reshape(-1, 4)
        return rows[(corners[:, 1] > corners[:, 0]).all(1)]

    def _mask(self, name: str, size: tuple[int, int]) -> Image.Image:
        try:
            mask = self._open(name)
        except UnreadableImage as error:
            raise UnreadableImage(f"its mask: {error}") from error
        if abs(mask.width * size[1] / (mask.height * size[0]) - 1) > 0.05:
            sizes = f"{mask.height}x{mask.width}, but its image is {size[1]}x{size[0]}"
            detail = f"The mask {self.files.title_of(name)} is {sizes}."
            raise InputError("label_form", detail, "Give each mask its image's shape and rotation.")
        values = np.atleast_3d(np.asarray(mask))
        if values.shape[2] >= 3 and (values[..., :3] != values[..., :1]).any():
            detail = f"The mask {self.files.title_of(name)} is in colour, and nothing says which class a colour is."
            raise InputError("label_form", detail, "Save masks as grey or palette PNGs whose values are class numbers.")
        return Image.fromarray(np.minimum(np.nan_to_num(values[..., 0].astype(np.float32)), 2**15 - 1).astype(np.int32))

    def _report(self, unreadable: list[str], context: DecodeContext) -> None:
        shown = ", ".join(unreadable[:5]) + (", ..." if len(unreadable) > 5 else "")
        count = f"{len(unreadable):,} of the {len(self.images):,} images in {self.title} could not be read"
        if len(unreadable) > len(self.images) / 2:
            raise InputError("data_unreadable", f"{count}: {shown}.", "Save them as JPEG or PNG.")
        if self.unread:
            context.warn(self.unread)
            context.unread(self.unread, "Give class folders, masks, boxes (YOLO, COCO, VOC) or a table of file names.")
        for note in [*self.notes, f"{count} and went unused: {shown}."] if unreadable else self.notes:
            context.warn(note)


def _returns_images(context: DecodeContext) -> bool:
    return all(len(info.shape) == 4 and info.sizes[2] > 1 for info in context.network.signature.outputs.values())
