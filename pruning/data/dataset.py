"""One split of decoded data, read a batch at a time."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pruning.data.batch import Batch
from pruning.data.images.transforms import ImageTransform
from pruning.data.source import NO_LABEL, Decoded, Feed
from pruning.data.store import ColumnReader

MakeTargets = Callable[[np.ndarray, list[str] | None], Tensor | None]
"""Turns a batch's stored labels, and the names that they index, into `Batch.target`."""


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
