"""Pairs of an input image and the image that the model should make of it."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from prunery.errors import InputError
from pruning.data.files import Files, check_disk_space
from pruning.data.images.depth import is_deep
from pruning.data.images.folders import PathInfo
from pruning.data.images.source import ImageSource
from pruning.data.images.transforms import UnreadableImage, pixel_feed, transform_for
from pruning.data.outputs import image_axis
from pruning.data.shapes import channel_axis
from pruning.data.source import DecodeContext, Decoded, Role, listed, role_of_file
from pruning.graph.network import TensorInfo

_INPUT = re.compile(r"l[rq]|inputs?|nois[ye]|blur(ry|red)?|low(res)?|hazy|rainy?|degraded|corrupted|source")
_TARGET = re.compile(r"h[rq]|gt|targets?|clean|sharp|high(res)?|clear|norain|(ground)?truth|originals?|outputs?")
_USUAL_PATCH = 256
"""A larger patch scores more of each image, and slows every trial."""


def side_of(*names: str) -> str | None:
    """`input` or `target`, by the last name that has a word for one, as `DIV2K_valid_LR_bicubic` and `a_gt` have."""
    for name in reversed(names):
        for word in reversed(re.findall(r"[a-z]+", name.lower())):
            if _is_side(word):
                return "input" if _INPUT.fullmatch(word) else "target"
    return None


def paired_images(files: Files, images: dict[str, PathInfo]) -> dict[Role | None, ImageSource]:
    """Asked for pairs, take any image that is not named as a target for an input, as in `images/` beside `gt/`."""
    unnamed = "input" if files.options.task == "image-to-image" else None
    sides: dict[str | None, dict[Any, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, place in images.items():
        role = place.role or role_of_file("/".join(filter(side_of, place.folders)))
        # The folder wins over a word in the file's own name, as in `LR/high_street.png`.
        side = side_of(*place.folders) or side_of(re.split(r"[_.-]", place.stem)[-1])
        folders = tuple(
            folder for folder in place.folders if not side_of(folder) and not re.fullmatch(r"[xX]\d", folder)
        )
        sides[side or unnamed][role, folders, _without_side(place.stem)].append(name)
    inputs, targets = sides["input"], sides["target"]
    if not (keys := [key for key in inputs if key in targets]):
        return {}
    sources: dict[Role | None, ImageSource] = {}
    for key in keys:
        if several := next((names for names in (inputs[key], targets[key]) if names[1:]), None):
            detail = f"{listed(several, 3)} in {files.title} could each belong to the same pair."
            raise InputError("label_form", detail, "Give one folder of inputs and one of targets.")
        title = f"{files.title} ({key[0]})" if key[0] else files.title
        source = sources.setdefault(key[0], ImagePairs(files, title, [], "images"))
        source.images += inputs[key]
        source.labels[inputs[key][0]] = targets[key][0]
    if bare := [names[0] for key, names in inputs.items() if key not in targets]:
        source.notes.append(
            f"{len(bare):,} images in {files.title} have no target and were left out: {listed(bare, 3)}."
        )
    return sources


def _without_side(stem: str) -> str:
    """`0001x4`, `0001_lr` and `0001` are one name."""
    words = [word for word in re.split(r"[_.-]", re.sub(r"[_-]?x[2348]$", "", stem)) if not _is_side(word)]
    return "_".join(words) or stem


def _is_side(word: str) -> bool:
    return bool(_INPUT.fullmatch(word) or _TARGET.fullmatch(word))


@dataclass
class ImagePairs(ImageSource):
    """Resizing would change the noise or blur that the model is to undo, so the centre of each image is cut out."""

    def decode(self, context: DecodeContext) -> Decoded:
        signature, shapes = context.network.signature, context.output_shapes
        info = list(signature.inputs.values())[self._image_input(signature)]
        channels = next((shape[axis] for shape in shapes.values() if (axis := image_axis(shape))), None)
        if channels is None or len(signature.inputs) > 1:
            detail = f"{self.title} holds pairs of images, but the model does not turn one image into another."
            raise InputError("data_shape", detail, "Give the input images alone.")
        if context.options.resize in ("pad", "shortest"):
            detail = f"Pairs of images cannot be resized by {context.options.resize!r}."
            raise InputError("bad_preprocessing", detail, "Set resize to crop or stretch, or leave it out.")
        settled = {"size": context.preprocessing.size or self._patch(info), "resize": context.options.resize or "crop"}
        context.preprocessing = context.preprocessing.model_copy(update=settled | {"crop_share": 1})
        transform, factor, unreadable = transform_for(info, context, "crop"), 0, []
        height, width = transform.height, transform.width
        first = self.images[0]
        context.say(f"{self.title}: pairs such as {listed([first, self.labels[first]])}, at {height}x{width}")
        with context.writer(np.uint8) as pixels, context.writer(np.uint8) as targets:
            for name in self.images:
                try:
                    image, target = self._picture(name, context), self._picture(str(self.labels[name]), context)
                    if not factor:
                        factor = max(1, round(target.width / image.width))
                        size = height * width * (transform.channels + channels * factor**2)
                        check_disk_space(context.folder, len(self.images) * size, self.title)
                    self._check_sizes(name, image, target, factor)
                    if context.options.resize is None and image.width >= width and image.height >= height:
                        left, top = (image.width - width) // 2, (image.height - height) // 2
                        box = (left, top, left + width, top + height)
                        image, target = image.crop(box), target.crop(tuple(factor * edge for edge in box))  # type: ignore[arg-type]
                    elif context.options.resize is None:
                        context.warn(
                            f"{self.title} has images under {height}x{width}. They were enlarged, which changes PSNR."
                        )
                    larger = replace(transform, height=height * factor, width=width * factor, channels=channels)
                    row, wanted = transform.pixels(image), larger.pixels(target)
                except UnreadableImage as error:
                    unreadable.append(f"{name[:200]} ({error})")
                    continue
                pixels.append(row)
                targets.append(wanted)
        self._report(unreadable, context)
        feed = pixel_feed(pixels.finish(), info, context, 255)
        return Decoded(title=self.title, feeds=[feed], labels=targets.finish(), label_kind="images")

    def _patch(self, info: TensorInfo) -> tuple[int, int]:
        """For a model of any size: the images' own, if they are small and alike; else a patch that all of them hold."""
        exported = info.sizes[2:] if channel_axis(info) == 1 else info.sizes[1:3]
        is_fixed = all(isinstance(size, int) for size in info.shape[1:])
        sizes = set() if is_fixed else {(image.height, image.width) for image in self._readable()}
        largest = max(_USUAL_PATCH, *exported)
        height, width = (min(largest, *sides) for sides in zip(*sizes or [exported], strict=True))
        # Models that halve their features several times need sides that divide.
        return (height, width) if len(sizes) < 2 else (height - height % 16 or height, width - width % 16 or width)

    def _picture(self, name: str, context: DecodeContext) -> Image.Image:
        return self._eight_bits(image, context) if is_deep(image := self._open(name)) else image

    def _check_sizes(self, name: str, image: Image.Image, target: Image.Image, factor: int) -> None:
        if not all(0 <= large - factor * small < factor for small, large in zip(image.size, target.size, strict=True)):
            sizes = f"{image.height}x{image.width}, but its target is {target.height}x{target.width}"
            remedy = "Give every target its input's size, or the same whole multiple of it."
            raise InputError("label_form", f"{self.files.title_of(name)} is {sizes}.", remedy)
