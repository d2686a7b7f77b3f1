"""The interface of the readers: a `Source` is decoded, for one model, into stored columns."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
from pydantic import BaseModel

from prunery.errors import InputError
from pruning.data.outputs import Shapes, row_width
from pruning.data.preprocessing import Preprocessing
from pruning.data.store import Column, ColumnWriter
from pruning.data_options import DataOptions
from pruning.graph.network import Network

NO_LABEL = -1
"""Pads labels of unequal size, and marks a pixel or token that is not scored."""
Role = Literal["train", "validation", "test"]
LabelKind = Literal["values", "text", "masks", "boxes", "images", "pairs", "ranks", "tags", "answers"]
_ROLE_WORDS: dict[Role, str] = {
    "train": "train|training",
    "validation": "val|valid|validation|dev|eval",
    "test": "test|testing|heldout|holdout",
}


class Feed(BaseModel):
    """How one model input is made from a stored column."""

    kind: Literal[
        "values", "batch_values", "pixels", "pixel_mask", "tokens", "token_mask", "padding_mask", "positions", "frames"
    ]
    """Pixels are stored as height, width, channels. A mask is true where its column is not padding, and a padding
    mask where it is. Positions count from the first real token.
    """
    column: Column
    dtype: str
    fill: int = 0
    """The value that token rows are padded with."""
    least: int = 0
    """Token rows are padded to at least this length. Frames are too, by repeating the last."""
    multiple: int = 1
    """Token rows are padded to a multiple of this length."""
    pads_left: bool = False
    is_packed: bool = False
    """Whether the token rows are consecutive blocks of one running text."""
    scale: float = 1
    mean: list[float] | None = None
    std: list[float] | None = None
    channels_first: bool = True
    bgr: bool = False
    transform: dict[str, Any] | None = None
    """The fields of an `ImageTransform` that is still to be applied to the pixels."""


class Decoded(BaseModel):
    """Where one source's inputs and labels are stored. Saved as JSON with the job, so field names are fixed."""

    title: str
    feeds: list[Feed]
    """One for each model input."""
    image_inputs: list[int] = []
    mask_input: int | None = None
    """The input that marks real tokens, when the data supplies it."""
    pad_id: int | None = None
    """Where the only input is an array of tokens: a run of these at either end of a row is padding."""
    answers: Column | None = None
    """For conversations: whether the token after each one belongs to an answer."""
    labels: Column | None = None
    label_kind: LabelKind = "values"
    """A box is a row of class, left, top, right, bottom (in input pixels) and whether it is a crowd.

    Each text of a pair has the pair's number and score. A rank is a query's number, a relevance, and a place among
    its candidates, which is -1 for the query itself. Tags are by token, and answers are a `Passage`.
    """
    label_names: list[str] | None = None
    """When labels are names, the stored numbers are indices into this list."""
    label_numbers: list[int] | None = None
    """The id of each name in the data's own files, such as a COCO category id."""
    rows_per_sample: int = 1
    """So many rows in a row are scored as one, like the two texts of a pair."""
    groups: Column | None = None
    """Rows with the same number stay in one split, like the questions on one passage."""

    @property
    def rows(self) -> int:
        return self.feeds[0].column.rows


@dataclass
class DecodeContext:
    """The model to decode for and the folder to write to. Sources update the settings and add warnings."""

    network: Network
    options: DataOptions
    preprocessing: Preprocessing
    folder: Path
    warnings: list[str] = field(default_factory=list)
    say: Callable[[str], None] = lambda line: None
    """Tells the user at once what was chosen."""
    unread_labels: InputError | None = None
    """Stops a job that would otherwise fall back to agreement."""
    _columns: int = 0

    @cached_property
    def class_names(self) -> set[str]:
        """The names, in lower case, that the model or `label_map` gives to classes."""
        names = (*self.preprocessing.labels, *self.preprocessing.label_ids, *self.options.label_map)
        return {each.strip().casefold() for name in names for each in (name, *name.split(","))}

    @cached_property
    def output_shapes(self) -> Shapes:
        return {name: info.sizes for name, info in self.network.signature.outputs.items()}

    @property
    def class_count(self) -> int:
        """The width of the output, if it could be a row of class scores; else 0."""
        shapes = self.output_shapes
        return row_width(shapes.get(self.options.output or "logits") or next(iter(shapes.values()))) or 0

    def knows(self, names: Iterable[str]) -> bool:
        return all(name.strip().casefold() in self.class_names for name in names)

    def are_classes(self, values: Iterable[str]) -> bool:
        """Whether they are several of the model's classes, by name or by number."""
        distinct, count = set(values), self.class_count and max(2, self.class_count)
        numbered = all(re.fullmatch("[0-9]{1,9}", value) and int(value) < count for value in distinct)
        return len(distinct) > 1 and (numbered or self.knows(distinct))

    def unread(self, detail: str, remedy: str) -> None:
        remedy += " To prune without labels, set the task to agreement (--task agreement)."
        self.unread_labels = self.unread_labels or InputError("labels_unread", detail, remedy)

    def write(self, rows: Iterable[np.ndarray], dtype: type) -> Column:
        with self.writer(dtype) as writer:
            for row in rows:
                writer.append(row)
        return writer.finish()

    def writer(self, dtype: np.dtype | type) -> ColumnWriter:
        self._columns += 1
        return ColumnWriter(self.folder / f"column{self._columns}.bin", dtype)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


class Source(Protocol):
    """One split's worth of samples."""

    @property
    def title(self) -> str: ...

    def describe(self) -> dict[str, Any]:
        """`rows` and `fields`, without a model."""

    def decode(self, context: DecodeContext) -> Decoded: ...


SourcesBySplit = dict[Role | None, Source]
"""A file's sources by split. The key is None for a source that is not named after a split."""


def role_of_folder(name: str) -> Role | None:
    """`val` and `train2017` name splits; `train_station` and `test tube` are classes."""
    for role, words in _ROLE_WORDS.items():
        if re.fullmatch(rf"({words})[_ -]?(\d*|set|data|images)", name.lower()):
            return role
    return None


def role_of_file(name: str) -> Role | None:
    """The split that a word in the name stands for, as in `x_train`, `dev.tsv` or `instances_val2017.json`."""
    for word in reversed(re.findall(r"[a-z]+", name.lower())):
        for role, words in _ROLE_WORDS.items():
            if re.fullmatch(words, word):
                return role
    return None


def listed(names: Any, most: int = 5) -> str:
    """A short list for a message, however many and long the names are."""
    shown = [repr(str(name)[:80]) for name in list(names)[:most]]
    return ", ".join(shown) + (f" and {len(names) - most} more" if len(names) > most else "")
