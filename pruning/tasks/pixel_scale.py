"""Settling the scale on which a model takes its pixels, where neither the user nor the model's file states it.

On the wrong scale the dense model sees black or saturated images, and any cut agrees with it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.stats import binom
from torch import Tensor

from prunery.errors import InputError
from pruning.data.dataset import Dataset
from pruning.data.holdout import SplitRows
from pruning.data.images.scales import (
    UNIT,
    Images,
    PixelScale,
    by_example,
    by_first_norm,
    by_first_steps,
    looks_like_a_picture,
)
from pruning.data.shapes import channel_axis, takes_unshaped_pixels
from pruning.data.source import NO_LABEL, DecodeContext, Role
from pruning.data.store import ColumnReader
from pruning.tasks.base import Evidence
from pruning.tasks.label_mapping import class_numbers, match_names

_ROWS, _LABELLED_ROWS = 16, 64
"""The whole model runs on the labelled rows, once for each scale."""
_SIGNIFICANT = 0.01


def settle_pixel_scale(splits: dict[Role, SplitRows], context: DecodeContext, evidence: Evidence) -> bool:
    """Sets the mean and std of the splits' pixels and of `context.preprocessing`. Returns whether any changed."""
    sources: dict[int, tuple[Role, SplitRows]] = {}
    for role in ("train", "validation", "test"):
        sources.setdefault(id(splits[role].decoded), (role, splits[role]))
    signature, options, has_changed = context.network.signature, context.options, False
    for place, info in enumerate(signature.inputs.values()):
        scale: PixelScale | None = None
        axis = channel_axis(info)
        for role, split in sources.values() if info.dtype.is_floating_point else ():
            clues, feed = _Clues(split, place, axis, context, evidence, role != "test"), split.decoded.feeds[place]
            are_bytes = np.dtype(feed.column.dtype) == np.uint8 and takes_unshaped_pixels(info, signature)
            if feed.kind == "values" and (axis or are_bytes) and not options.input_range:
                _check_values(clues)
            if feed.kind != "pixels" or feed.mean or feed.std or options.input_range:
                continue
            scale = scale or _choose(clues)
            if scale != UNIT:
                settled, has_changed = {"mean": list(scale.mean), "std": list(scale.std)}, True
                split.decoded.feeds[place] = feed.model_copy(update=settled)
                context.preprocessing = context.preprocessing.model_copy(update=settled)
    return has_changed


@dataclass
class _Clues:
    split: SplitRows
    place: int
    channel_axis: int | None
    context: DecodeContext
    evidence: Evidence
    may_use_labels: bool
    white: float = 1

    @cached_property
    def data(self) -> Dataset:
        return Dataset(self.context.folder, self.split.decoded, self.split.rows, None)

    @property
    def name(self) -> str:
        return list(self.context.network.signature.inputs)[self.place]

    @property
    def _example(self) -> Tensor | None:
        """Floats are given as ready for the model, which outweighs an example of random numbers."""
        values, feed = self.context.network.signature.pixels.get(self.name), self.split.decoded.feeds[self.place]
        are_floats = np.dtype(feed.column.dtype).kind == "f"
        return None if values is None or (are_floats and not looks_like_a_picture(values)) else values

    def images(self, rows: np.ndarray | None = None) -> Images:
        rows = self.data.draw(_ROWS, seed=0) if rows is None else rows
        inputs = list(self.data.batch(np.resize(rows, self.context.network.signature.fixed_batch or len(rows))).inputs)
        inputs[self.place] = inputs[self.place] / self.white
        return Images(inputs, self.place, self.channel_axis)

    def possible(self, with_labels: bool = True) -> tuple[list[PixelScale], list[str]]:
        """The scales that are left, and the clues that ruled out others. A weaker clue cannot overrule a stronger."""
        network, images = self.context.network, self.images()
        clues: dict[str, Callable[[list[PixelScale]], list[PixelScale]]] = {
            "the model's first steps": lambda _: by_first_steps(network, images),
            "the model's first batch norm": lambda scales: by_first_norm(network, images, scales),
            "the labels": lambda scales: self._by_labels(scales) if with_labels and self.may_use_labels else [],
            "the export's example": lambda scales: by_example(self._example, scales),
        }
        scales, used = images.usual_scales(), list[str]()
        for name, clue in clues.items():
            left = [scale for scale in clue(scales) if scale in scales] if len(scales) > 1 else []
            if 0 < len(left) < len(scales):
                scales, used = left, [*used, name]
        return scales, used

    def _by_labels(self, scales: list[PixelScale]) -> list[PixelScale]:
        """Those on which a classifier is not surely worse than on the best, if it beats guessing there."""
        decoded, evidence = self.split.decoded, replace(self.evidence, warn=lambda warning: None)
        column = decoded.labels
        if not column or not evidence.labels or column.shape not in ((), (1,)) or evidence.options.ignores_labels:
            return []
        rows = self.data.draw(_LABELLED_ROWS, seed=0)
        saved = ColumnReader(self.context.folder, column).read(self.split.rows[rows], NO_LABEL).ravel()
        try:
            if evidence.prediction.ndim != 2 or evidence.prediction.shape[1] < 2:
                return []
            labels = class_numbers(saved, decoded.label_names, match_names(evidence, evidence.prediction.shape[1]))
        except InputError:  # Choosing the task says what is wrong with them.
            return []
        hits = [np.concatenate(list(self._classes(rows, scale))) == labels for scale in scales]
        best, guessing = max(hits, key=np.sum), np.unique(labels, return_counts=True)[1].max() / len(labels)
        if binom.sf(best.sum() - 1, len(labels), guessing) > _SIGNIFICANT / len(scales):
            return []
        chances = (binom.sf((best & ~own).sum() - 1, (best != own).sum(), 0.5) for own in hits)
        return [scale for scale, chance in zip(scales, chances, strict=True) if chance > _SIGNIFICANT]

    def _classes(self, rows: np.ndarray, scale: PixelScale) -> Iterator[np.ndarray]:
        size = self.context.network.signature.fixed_batch or _ROWS
        for chunk in np.split(rows, range(size, len(rows), size)):
            scores = self.evidence.run(tuple(self.images(chunk).scaled(scale)))[self.evidence.output]
            yield scores[: len(chunk)].argmax(1).numpy()


def _choose(clues: _Clues) -> PixelScale:
    scales, used = clues.possible()
    exact, context = [scale for scale in scales if scale.is_exact], clues.context
    if UNIT in scales and len(scales) > 1 and not any(scale.is_large for scale in exact):
        context.warn("Pixels were scaled to 0-1 and not normalised. If the model expects it, set mean and std.")
        return UNIT
    if len(exact) != 1:
        shown = "Nothing shows how." if UNIT in scales else f"Going by {' and '.join(used)}, that is not 0-1."
        detail = f"The images in {clues.split.decoded.title} must be scaled as the model's {clues.name!r} expects."
        raise _question(f"{detail} {shown}", scales)
    line = f"Pixels were scaled to {exact[0].name}, going by {' and '.join(used)}."
    context.say(line)
    if len(scales) > 1:
        context.warn(f"{line} If the model was trained otherwise, set input_range, or mean and std.")
    return exact[0]


def _check_values(clues: _Clues) -> None:
    """Floats, and bytes of another shape, go to the model as they are, so stop where they are 255 times off."""
    values = clues.images().inputs[clues.place]
    is_large = bool(values.max() > 1)
    look_like_pixels = (64 < values.max() <= 255 and values.mean() > 8) if is_large else bool(clues.channel_axis)
    if values.min() < 0 or not look_like_pixels:
        return
    clues.white = 255 if is_large else 1
    for with_labels in (False, True):
        scales, used = clues.possible(with_labels)
        if any(scale.is_large == is_large for scale in scales):
            return
    given = f"The values in {clues.split.decoded.title} run from {values.min():.3g} to {values.max():.3g}"
    raise _question(f"{given}, but going by {' and '.join(used)}, {clues.name!r} takes another scale.", scales)


def _question(detail: str, scales: list[PixelScale]) -> InputError:
    answers = "; ".join(f"for {scale.name}, {scale.options}" for scale in scales)
    other = "" if UNIT in scales else " To scale to 0-1 all the same, set input_range 0,1."
    return InputError("pixel_scale", detail, f"Set what the model was trained with: {answers}.{other}")
