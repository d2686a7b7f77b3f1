"""One split of decoded data, read a batch at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.data.images.transforms import ImageTransform
from pruning.data.preprocessing import preprocessing_of
from pruning.data.shapes import size_range
from pruning.data.source import NO_LABEL, Decoded, Feed
from pruning.data.store import ColumnReader
from pruning.data_options import DataOptions
from pruning.graph.network import Network

MakeTargets = Callable[[np.ndarray, list[str] | None], Tensor | None]
"""Turns a batch's stored labels, and the names that they index, into `Batch.target`."""


@dataclass(frozen=True)
class TextLayout:
    """What the inputs of a text model are for, by their positions, and how its rows are padded and cut."""

    ids: int
    mask: int | None
    marks_padding: bool
    positions: int | None
    fills: tuple[int, ...]
    """What each input has under padding."""
    pads_left: bool
    truncates_left: bool
    max_length: int
    has_token_rows: bool
    """Whether an output with two axes has a value for each token, as the scores of an answer's start have."""

    @property
    def pad_id(self) -> int:
        return self.fills[self.ids]


class Dataset:
    def __init__(self, folder: Path, decoded: Decoded, rows: np.ndarray, make_targets: MakeTargets | None) -> None:
        """Without `make_targets`, batches carry no target."""
        self._folder, self._decoded, self._rows, self._make_targets = folder, decoded, rows, make_targets
        self._readers = [ColumnReader(folder, feed.column) for feed in decoded.feeds]
        self._labels = ColumnReader(folder, decoded.labels) if decoded.labels else None
        self._answers = ColumnReader(folder, decoded.answers) if decoded.answers else None
        self._tokens = next((i for i, feed in enumerate(decoded.feeds) if feed.kind == "tokens"), None)
        self._pixels = next((i for i, feed in enumerate(decoded.feeds) if feed.kind == "pixels"), None)
        self.image_inputs = tuple(decoded.image_inputs)
        """The inputs that are NCHW images and may be flipped or shifted."""
        self.lengths = None if self._tokens is None else self._readers[self._tokens].shapes[rows, 0]
        """Tokens in each row of text."""
        self.extents = None if self._pixels is None else self._readers[self._pixels].shapes[rows, :2]
        """The height and width of each image."""
        if self._pixels is not None and (later := decoded.feeds[self._pixels].transform):
            self.extents = np.tile([later["height"], later["width"]], (len(rows), 1))

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def places(self) -> np.ndarray:
        """Of each row among the samples of its file, from 0."""
        if self._decoded.answers and self._decoded.groups:
            # A conversation may have become several rows, or none.
            return ColumnReader(self._folder, self._decoded.groups).read(self._rows).astype(np.int64)
        return self._rows // self._decoded.rows_per_sample

    def draw(self, count: int, seed: int) -> np.ndarray:
        """The indices of up to `count` random rows. Those of one sample come together."""
        order, size = np.random.default_rng(seed).permutation(len(self)), self._decoded.rows_per_sample
        if size == 1:
            return order[:count]
        _, first, samples = np.unique(self._rows[order] // size, return_index=True, return_inverse=True)
        return order[np.argsort(first[samples], kind="stable")][: max(size, count - count % size)]

    def draw_samples(self, count: int, seed: int) -> np.ndarray:
        """As `draw`, but a query comes with all of its candidates."""
        if self._decoded.label_kind != "ranks" or self._decoded.groups is None:
            return self.draw(count, seed)
        queries = np.unique(ColumnReader(self._folder, self._decoded.groups).read(self._rows), return_inverse=True)[1]
        order = np.random.default_rng(seed).permutation(queries.max() + 1)
        return np.flatnonzero(np.isin(queries, order[: max(2, (np.bincount(queries)[order].cumsum() <= count).sum())]))

    def text_layout(self, network: Network) -> TextLayout | None:
        """None unless the rows were tokenised for a model with one input of tokens."""
        feeds, settings = self._decoded.feeds, preprocessing_of(network.extras, DataOptions())
        if self._tokens is None or settings.decoding:
            return None
        kinds, signature = [feed.kind for feed in feeds], network.signature
        # Token types have a column of their own, and every other input is made from that of the ids.
        ids = next(at for at, feed in enumerate(feeds) if feed.kind == "tokens" and feed.column.dtype.endswith("4"))
        mask = next((at for at, kind in enumerate(kinds) if kind.endswith("_mask")), None)
        length = list(signature.inputs.values())[ids].shape[1]
        greatest = size_range(length, signature)[1] or 2**31
        return TextLayout(
            ids,
            mask,
            "padding_mask" in kinds,
            kinds.index("positions") if "positions" in kinds else None,
            tuple(1 if feed.kind == "padding_mask" else feed.fill for feed in feeds),
            feeds[ids].pads_left,
            settings.truncation_side == "left",
            greatest if feeds[ids].is_packed else min(settings.max_length or 512, greatest),
            any(info.shape[1:] == (length,) for info in signature.outputs.values()),
        )

    def token_ids(self) -> set[int]:
        """Those that occur in the text."""
        pairs = zip(self._decoded.feeds, self._readers, strict=True)
        chunks = (
            chunk for feed, reader in pairs if feed.kind == "tokens" for chunk in reader.chunks(self._rows, feed.fill)
        )
        return {number for chunk in chunks for number in np.unique(chunk).tolist()}

    def batch(self, indices: np.ndarray) -> Batch:
        rows = self._rows[indices]
        feeds = zip(self._decoded.feeds, self._readers, strict=True)
        inputs = tuple(self._input(feed, reader, indices).to(getattr(torch, feed.dtype)) for feed, reader in feeds)
        target = mask = extents = answers = None
        if self._make_targets and self._labels:
            if self._decoded.label_kind == "tags":
                labels = self._beside_tokens(self._labels, rows, NO_LABEL)
            else:
                labels = self._labels.read(rows, NO_LABEL)
            target = self._make_targets(labels, self._decoded.label_names)
        if self._tokens is not None:
            mask = _token_mask(self._decoded.feeds[self._tokens], self._readers[self._tokens], rows)
        elif self._decoded.mask_input is not None:
            mask = inputs[self._decoded.mask_input] != 0
        elif self._decoded.pad_id is not None:
            is_text = inputs[0] != self._decoded.pad_id
            mask = (is_text.cumsum(1) > 0) & (is_text.flip(1).cumsum(1).flip(1) > 0)
        if self.extents is not None:
            extents = torch.from_numpy(self.extents[indices])
        if self._answers:
            answers = torch.from_numpy(self._beside_tokens(self._answers, rows, 0))
        return Batch(inputs, target, mask, extents, answers)

    def _input(self, feed: Feed, reader: ColumnReader, indices: np.ndarray) -> Tensor:
        if feed.kind != "batch_values":
            return _FEEDS[feed.kind](feed, reader, self._rows[indices])
        # Each image meets all the texts of its batch. A small batch borrows those of the split's next rows.
        following = (indices[-1] + 1 + np.arange(feed.least - len(indices))) % len(self)
        together = _values(feed, reader, self._rows[np.append(indices, following)])
        return together.expand(len(indices), *together.shape)

    def _beside_tokens(self, reader: ColumnReader, rows: np.ndarray, fill: int) -> np.ndarray:
        """A column with a value for each token, padded as the tokens are."""
        assert self._tokens is not None
        return _padded(self._decoded.feeds[self._tokens], reader, rows, fill)


def _values(feed: Feed, reader: ColumnReader, rows: np.ndarray) -> Tensor:
    return torch.from_numpy(reader.read(rows))


def _pixels(feed: Feed, reader: ColumnReader, rows: np.ndarray) -> Tensor:
    stored = ImageTransform(**feed.transform).rows(reader.read(rows)) if feed.transform else reader.read(rows)
    pixels = torch.from_numpy(stored).permute(0, 3, 1, 2).contiguous().float().div_(feed.scale)
    if feed.bgr:
        pixels = pixels.flip(1)
    if feed.mean:
        pixels -= torch.tensor(feed.mean).view(-1, 1, 1)
    if feed.std:
        pixels /= torch.tensor(feed.std).view(-1, 1, 1)
    if feed.column.shape is None:
        pixels *= _pixel_mask(feed, reader, rows)[:, None]
    return pixels if feed.channels_first else pixels.permute(0, 2, 3, 1).contiguous()


def _pixel_mask(feed: Feed, reader: ColumnReader, rows: np.ndarray) -> Tensor:
    heights, widths = (_within(reader.shapes[rows, axis]) for axis in (0, 1))
    return heights[:, :, None] & widths[:, None, :]


def _tokens(feed: Feed, reader: ColumnReader, rows: np.ndarray) -> Tensor:
    return torch.from_numpy(_padded(feed, reader, rows, feed.fill))


def _token_mask(feed: Feed, reader: ColumnReader, rows: np.ndarray) -> Tensor:
    lengths = reader.shapes[rows, 0]
    mask = _within(lengths, _width(feed, lengths))
    return mask.flip(1) if feed.pads_left else mask


def _padding_mask(feed: Feed, reader: ColumnReader, rows: np.ndarray) -> Tensor:
    return ~_token_mask(feed, reader, rows)


def _positions(feed: Feed, reader: ColumnReader, rows: np.ndarray) -> Tensor:
    return (_token_mask(feed, reader, rows).cumsum(1) - 1).clamp_min(0)


def _padded(feed: Feed, reader: ColumnReader, rows: np.ndarray, fill: int) -> np.ndarray:
    lengths = reader.shapes[rows, 0]
    padded = reader.read(rows, fill, [_width(feed, lengths)])
    if not feed.pads_left:
        return padded
    return np.take_along_axis(padded, (np.arange(padded.shape[1]) + lengths[:, None]) % padded.shape[1], 1)


def _width(feed: Feed, lengths: np.ndarray) -> int:
    return math.ceil(lengths.max(initial=feed.least) / feed.multiple) * feed.multiple


def _frames(feed: Feed, reader: ColumnReader, rows: np.ndarray) -> Tensor:
    stored = zip(reader.read(rows), reader.shapes[rows, -1], strict=True)
    return torch.from_numpy(np.stack([row[..., np.arange(feed.least).clip(max=count - 1)] for row, count in stored]))


def _within(lengths: np.ndarray, least: int = 0) -> Tensor:
    return torch.from_numpy(np.arange(lengths.max(initial=least)) < lengths[:, None])


_FEEDS = {
    "values": _values,
    "pixels": _pixels,
    "pixel_mask": _pixel_mask,
    "tokens": _tokens,
    "token_mask": _token_mask,
    "padding_mask": _padding_mask,
    "positions": _positions,
    "frames": _frames,
}
