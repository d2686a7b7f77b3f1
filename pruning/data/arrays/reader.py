"""Data that is already arrays: `x`, or one array for each model input, and optionally `y`."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch

from prunery.errors import InputError
from pruning.data.arrays.file_formats import Array, arrays_in
from pruning.data.arrays.shared import as_one_row, check_rows_are_equal, is_row_of_a_set
from pruning.data.files import Files
from pruning.data.images.transforms import normalisation, pixel_feed, transform_for
from pruning.data.registry import reader
from pruning.data.shapes import IMAGE_CHANNELS, channel_axis, describe_sizes, dtype_name, fits, takes_unshaped_pixels
from pruning.data.source import DecodeContext, Decoded, Feed, Role, SourcesBySplit, listed, role_of_file
from pruning.data.store import Column
from pruning.data.text.token_arrays import with_model_padding
from pruning.data.text.vocabulary import check_token_ids
from pruning.data_options import DataOptions
from pruning.graph.network import Signature, TensorInfo

_INPUT_KEYS = ("x", "images", "image", "inputs", "input", "data", "features", "arr_0")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "masks", "arr_1")
_MAX_STORED_GROWTH = 2
"""Images that resizing would enlarge by more are stored as they are, and resized for each batch: time for disk."""
Arrange = Callable[[np.ndarray], np.ndarray]


@reader("arrays", rank=20)
def read_arrays(files: Files, stack: ExitStack) -> SourcesBySplit:
    groups: dict[Role | None, dict[str, Array]] = defaultdict(dict)
    for name in files.with_suffix(".npy", ".npz", ".safetensors"):
        for key, array in arrays_in(files, name, stack).items():
            role = role_of_file(key) or (None if files.single else role_of_file(name))
            plain = "_".join(word for word in re.split(r"[_-]", key) if not role_of_file(word)) or "x"
            if groups[role].setdefault(plain, array) is not array:
                detail = f"{files.title} holds several arrays named {key!r}."
                raise InputError("data_format", detail, "Join them, or name the files train, val and test.")
    # Beside x_train and x_test, an array without a split's name is something else, such as the class names.
    named = {role: arrays for role, arrays in groups.items() if role or len(groups) == 1 or "x" in arrays}
    common = {} if None in named else groups[None]
    return {
        role: ArraySource(f"{files.title} ({role})" if role and len(named) > 1 else files.title, arrays, common)
        for role, arrays in named.items()
    }


@dataclass
class ArraySource:
    title: str
    arrays: dict[str, Array]
    common: dict[str, Array] = field(default_factory=dict)
    """Those of no split, among which may be an input that all rows share."""

    def describe(self) -> dict[str, Any]:
        fields = {key[:200]: f"{array.dtype.name} {list(array.shape)}" for key, array in self.arrays.items()}
        key = self._find(_INPUT_KEYS)
        shapes = [self.arrays[key].shape] if key else [array.shape for array in self.arrays.values()]
        return {"rows": max((shape[0] for shape in shapes if shape), default=0), "fields": fields}

    def decode(self, context: DecodeContext) -> Decoded:
        inputs, shared = context.network.signature.inputs, context.network.signature.shared_inputs
        self.arrays = {name: self.common[name] for name in shared if name in self.common} | self.arrays
        keys = self._input_keys(context.network.signature)
        label_key = self._find(_LABEL_KEYS, besides=keys)
        for key, name in zip(keys, inputs, strict=True):
            self._check_rows_first(key, name, context.network.signature)
        by_row = [key for key, name in zip(keys, inputs, strict=True) if name not in shared] or keys[:1]
        self._check_rows([*by_row, label_key] if label_key else by_row)
        rows = self.arrays[by_row[0]].shape[0]
        if not label_key and (spare := sorted(self.arrays.keys() - set(keys))):
            context.warn(f"{self.title} has no y, and its {listed(spare)} went unused.")
            if likely := [key for key in spare if self._could_be_labels(key, rows)]:
                context.unread(f"{self.title} seems to have labels in {listed(likely)}.", "Name that array y.")
        context.say(f"{self.title}: input {listed(keys)}; " + (f"labels {label_key!r}" if label_key else "no labels"))
        feeds = [
            self._decode_input(key, name, info, context)
            if key in by_row
            else self._decode_shared(key, name, by_row[0], label_key, context)
            for key, (name, info) in zip(keys, inputs.items(), strict=True)
        ]
        labels, names = self._decode_labels(label_key, context) if label_key else (None, None)
        masks = [
            i for i, (name, info) in enumerate(inputs.items()) if name == "attention_mask" and len(info.shape) == 2
        ]
        images = [i for i, (name, info) in enumerate(inputs.items()) if _is_nchw_image(info) and name not in shared]
        decoded = Decoded(
            title=self.title,
            feeds=feeds,
            image_inputs=[] if "pixel_mask" in inputs else images,
            mask_input=masks[0] if masks else None,
            labels=labels,
            label_names=names,
        )
        return with_model_padding(decoded, context)

    def _find(self, wanted: tuple[str, ...], besides: list[str] | None = None) -> str | None:
        keys = {key.lower(): key for key in self.arrays if key not in (besides or ())}
        return next((keys[name.lower()] for name in wanted if name.lower() in keys), None)

    def _could_be_labels(self, key: str, rows: int) -> bool:
        array = self.arrays[key]
        if array.shape not in ((rows,), (rows, 1)):
            return False
        # Ids differ in every row, but so do values to regress.
        values = next(array.chunks()).ravel()
        return 1 < len(np.unique(values)) < len(values) + (array.dtype.kind == "f")

    def _input_keys(self, signature: Signature) -> list[str]:
        keys: list[str] = []
        for place, name in enumerate(signature.inputs):
            numbered = () if place == 0 and "x0" not in self.arrays else (f"x{place}",)
            key = self._find((name, *numbered, *(_INPUT_KEYS if place == 0 else ())), besides=keys)
            if key is None and len(self.arrays) == len(signature.inputs) == 1 and not self._find(_LABEL_KEYS):
                key = next(iter(self.arrays))
            if key is None:
                wanted = ", ".join(f"{name}=..." for name in signature.inputs) if len(signature.inputs) > 1 else "x=..."
                detail = f"{self.title} holds {listed(self.arrays)}, but nothing for the model's input {name!r}."
                raise InputError("data_fields", detail, f"Save it with numpy.savez(path, {wanted}, y=labels).")
            keys.append(key)
        return keys

    def _check_rows(self, keys: list[str]) -> None:
        rows = {key: self.arrays[key].shape[0] if self.arrays[key].shape else 0 for key in keys}
        if not rows[keys[0]]:
            raise InputError("data_empty", f"{self.title} holds no samples.", "Save it with one sample in each row.")
        if len(set(rows.values())) > 1:
            counts = " and ".join(f"{key} has {count:,}" for key, count in rows.items())
            detail = f"The arrays in {self.title} differ in rows: {counts}."
            raise InputError("data_shape", detail, "Give every array one row for each sample.")

    def _decode_shared(self, key: str, name: str, row_key: str, label_key: str | None, context: DecodeContext) -> Feed:
        """For an input with no batch axis. `row_key` is an array that has a row for each sample."""
        array, info, rows = self.arrays[key], context.network.signature.inputs[name], self.arrays[row_key].shape[0]
        if is_row_of_a_set(array, info, rows):
            feed = self._decode_input(key, name, replace(info, shape=info.shape[1:]), context)
            if feed.kind != "values" or (label_key and not context.options.ignores_labels):
                detail = (
                    f"{key} in {self.title} has a row for each sample, but the model holds each sample against all."
                )
                remedy = (
                    f"Save in {key} the one set that all rows share. Or give pairs as floats or ids, without labels."
                )
                raise InputError("data_shape", detail, remedy)
            context.say(f"{self.title}: each row of {row_key!r} meets every {key!r} of its batch")
            return feed.model_copy(update={"kind": "batch_values", "least": info.sizes[1]})
        if (array := as_one_row(array, info)).shape[0] == 1:
            feed = ArraySource(self.title, {key: array})._decode_input(key, name, info, context)
            return feed.model_copy(update={"column": feed.column.model_copy(update={"rows": rows, "is_shared": True})})
        self._check_rows([row_key, key])
        feed = self._decode_input(key, name, info, context)
        check_rows_are_equal(array, f"{key} in {self.title}", context)
        return feed

    def _check_rows_first(self, key: str, name: str, signature: Signature) -> None:
        """Where the length is dynamic too, a sequence-first array would pass for a few very long rows."""
        original, shape = signature.original or signature, self.arrays[key].shape
        axis, row = dict(zip(original.inputs, original.input_axes, strict=True))[name], signature.inputs[name].sizes[1:]
        if axis and shape[1:] != row and shape[:axis] + shape[axis + 1 :] == row:
            detail = (
                f"{key} in {self.title} has its rows on axis {axis}, as the model takes them, but data has them first."
            )
            raise InputError("data_shape", detail, f"Save numpy.moveaxis({key}, {axis}, 0).")

    def _decode_input(self, key: str, name: str, info: TensorInfo, context: DecodeContext) -> Feed:
        array, signature, options = self.arrays[key], context.network.signature, context.options
        row = array.shape[1:]
        if array.dtype.kind not in "biuf":
            detail = f"{key} in {self.title} holds {array.dtype.name} values, not numbers."
            raise InputError("data_format", detail, "Save numbers, or give text as a CSV or .txt file.")
        raw = array.dtype == np.uint8
        image = channel_axis(info) is not None and info.dtype.is_floating_point
        as_pixels = image and (raw or bool(options.mean or options.std or options.input_range))
        arrange = _layout_change(row, info, signature)
        if image and raw and (context.preprocessing.size or options.resize) and (to_pixels := _to_nhwc(row)):
            transform = transform_for(info, context, "crop")
            growth = transform.height * transform.width * transform.channels / math.prod(row)
            if growth > _MAX_STORED_GROWTH and transform.resize != "shortest":
                feed = pixel_feed(self._copy(key, context, array.dtype, to_pixels), info, context, 255)
                return feed.model_copy(update={"transform": asdict(transform)})
            column = self._copy(key, context, array.dtype, lambda chunk: transform.rows(to_pixels(chunk)), step=64)
            return pixel_feed(column, info, context, 255)
        if arrange is None:
            raise self._wrong_shape(key, info, signature)
        if as_pixels:
            order = (0, 2, 3, 1) if channel_axis(info) == 1 else (0, 1, 2, 3)
            stored = np.dtype(np.uint8 if raw else np.float32)
            column = self._copy(key, context, stored, lambda chunk: arrange(chunk).transpose(order))
            return pixel_feed(column, info, context, 255 if raw else _white_of(array, options))
        if raw and takes_unshaped_pixels(info, signature) and (options.mean or options.std or options.input_range):
            mean, std = normalisation(1, context)
            shift, divisor = np.float32(255 * (mean or [0])[0]), np.float32(255 * (std or [1])[0])
            with context.writer(np.float32) as writer:
                for chunk in array.chunks():
                    writer.extend((arrange(chunk) - shift) / divisor)
            return Feed(kind="values", column=writer.finish(), dtype=dtype_name(info))
        if info.dtype.is_floating_point:
            stored = np.dtype(np.float64 if info.dtype == torch.float64 else np.float32)
            return Feed(kind="values", column=self._copy(key, context, stored, arrange), dtype=dtype_name(info))

        def whole(chunk: np.ndarray) -> np.ndarray:
            if chunk.dtype.kind == "f" and (chunk != np.round(chunk)).any():
                detail = f"{key} in {self.title} holds fractions, but the model's input {name!r} takes whole numbers."
                raise InputError("data_type", detail, "Give the token ids or indices that the model expects.")
            check_token_ids(context.network, name, chunk, self.title)
            return arrange(chunk)

        return Feed(kind="values", column=self._copy(key, context, np.dtype(np.int64), whole), dtype=dtype_name(info))

    def _decode_labels(self, key: str, context: DecodeContext) -> tuple[Column, list[str] | None]:
        dtype = self.arrays[key].dtype
        if dtype.kind not in "US":
            stored = np.dtype(np.float32 if dtype.kind == "f" else np.int16 if dtype.itemsize == 1 else np.int64)
            return self._copy(key, context, stored, lambda chunk: chunk), None
        codes: dict[str, int] = {}

        def encode(chunk: np.ndarray) -> np.ndarray:
            names = (name.encode(errors="replace") if isinstance(name, str) else name for name in chunk.flat)
            numbers = [codes.setdefault(name.decode(errors="replace").strip(), len(codes)) for name in names]
            return np.reshape(numbers, chunk.shape)

        return self._copy(key, context, np.dtype(np.int64), encode), list(codes)

    def _copy(self, key: str, context: DecodeContext, dtype: np.dtype, change: Arrange, step: int = 2**62) -> Column:
        done, stored = 0, _narrowest(self.arrays[key], dtype)
        with context.writer(stored) as writer:
            for chunk in self.arrays[key].chunks():
                if chunk.dtype.kind == "f":
                    self._check_finite(key, chunk, done, dtype)
                for start in range(0, len(chunk), step):
                    writer.extend(change(chunk[start : start + step]))
                done += len(chunk)
        return writer.finish().model_copy(update={"read_as": None if stored == dtype else dtype.str})

    def _check_finite(self, key: str, chunk: np.ndarray, first_row: int, stored: np.dtype) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            finite = np.isfinite(chunk.astype(stored, copy=False) if stored.kind == "f" else chunk)
        if not finite.all():
            row = int(finite.reshape(len(chunk), -1).all(1).argmin())
            what = "NaN" if np.isnan(chunk[row]).any() else "an infinite value"
            detail = f"{key} in {self.title} holds {what}, first in row {first_row + row}."
            raise InputError("data_not_finite", detail, "Remove those rows or fill in the values, and save it again.")

    def _wrong_shape(self, key: str, info: TensorInfo, signature: Signature) -> InputError:
        row, axis, to_pixels = self.arrays[key].shape[1:], channel_axis(info), _to_nhwc(self.arrays[key].shape[1:])
        if axis and to_pixels:
            _, height, width, channels = to_pixels(np.broadcast_to(0, (1, *row))).shape
            if channels == info.shape[axis]:
                given = f"{height}x{width}"
                needed = describe_sizes(info.shape[2:] if axis == 1 else info.shape[1:3], signature)
                detail = f"The images in {self.title} are {given}, but the model was exported for {needed}."
                return InputError("data_shape", detail, f"Resize the data, or export the model again at {given}.")
        given, needed = describe_sizes(row, signature), describe_sizes(info.shape[1:], signature)
        detail = f"Each sample of {key} in {self.title} is {given}, but the model was exported for {needed}."
        return InputError("data_shape", detail, f"Give samples of {needed}, or export the model again for this data.")


def _white_of(array: Array, options: DataOptions) -> int:
    """Floats may be pixels from 0 to 1 or to 255. A mean or std above 1 is on the array's own scale."""
    brightest = max(chunk.max() for chunk in array.chunks())
    is_for_unit_scale = brightest <= 255 and all(value <= 1 for value in (*(options.mean or ()), *(options.std or ())))
    return 255 if brightest > 16 and (options.input_range or is_for_unit_scale) else 1


def _narrowest(array: Array, wanted: np.dtype) -> np.dtype:
    """The smallest type that holds the array's values exactly, up to the `wanted` one."""
    own = array.dtype.newbyteorder("=")
    if own.kind in "iu" and own.itemsize > 1:
        ends = [int(end) for chunk in array.chunks() for end in (chunk.min(), chunk.max())]
        own = np.result_type(np.min_scalar_type(min(ends)), np.min_scalar_type(max(ends)))
    return own if own.kind in "biuf" and own.itemsize < wanted.itemsize else wanted


def _is_nchw_image(info: TensorInfo) -> bool:
    return channel_axis(info) == 1 and info.dtype.is_floating_point


def _layout_change(row: tuple[int, ...], info: TensorInfo, signature: Signature) -> Arrange | None:
    """The transpose or added axis, if any, that makes rows fit the model's input."""
    changes: list[Arrange] = [lambda chunk: chunk]
    if len(row) == 3 and len(info.shape) == 4:
        changes += [lambda chunk: chunk.transpose(0, 3, 1, 2)] if info.shape[3] not in IMAGE_CHANNELS else []
        changes += [lambda chunk: chunk.transpose(0, 2, 3, 1)] if channel_axis(info) == 3 else []
    changes += [lambda chunk: chunk[:, None], lambda chunk: chunk[..., None]]
    if 0 in row or np.prod(row, dtype=np.float64) > 2**40:
        return None
    sample = np.broadcast_to(0, (1, *row))
    return next((change for change in changes if fits(change(sample).shape[1:], info, signature)), None)


def _to_nhwc(row: tuple[int, ...]) -> Arrange | None:
    """The conversion to NHWC, if the rows look like images of any size."""
    if 0 in row or np.prod(row, dtype=np.float64) > 2**30:
        return None
    if len(row) == 2:
        return lambda chunk: chunk[..., None]
    for channels in IMAGE_CHANNELS if len(row) == 3 else ():
        if row[2] == channels:
            return lambda chunk: chunk
        if row[0] == channels:
            return lambda chunk: chunk.transpose(0, 2, 3, 1)
    return None
