"""A table of any format, and which of its columns are inputs and labels."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import islice
from typing import Any

from prunery.errors import InputError
from pruning.data.source import DecodeContext, listed

LABEL_NAMES = ("label", "labels", "target", "class", "y", "goldlabel", "category", "sentiment", "score", "rating")
TEXT_NAMES = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text",),
    ("sentence",),
    ("review",),
    ("content",),
    ("comment",),
    ("tweet",),
    ("message",),
    ("document",),
)
_ROW_NUMBER = re.compile(r"id|idx|index|row|unnamed\d*|indexlevel\d*|")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
Row = tuple[str, Sequence[Any]]
"""The row's location, for messages, and a cell for each column."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: Callable[[], Iterator[Row]]
    notes: list[str] = field(default_factory=list)


def normalise_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def as_number(cell: Any) -> float | None:
    """A comma counts as a decimal point; `DecimalCommaCheck` checks that it can be nothing else."""
    text = str(int(cell) if isinstance(cell, bool) else cell).strip().replace("\u2212", "-")
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return number if abs(number) < 1e38 else None


class DecimalCommaCheck:
    """Rejects ambiguous commas: 1,234 is a fraction only if other cells, such as 1,5, prove a decimal comma."""

    def __init__(self) -> None:
        self._doubt: tuple[str, str] | None = None
        self._commas = self._points = False

    def see(self, cell: Any, where: str) -> None:
        if isinstance(cell, str):
            self._points |= "." in cell
            if "," in cell:
                self._commas |= not _THOUSANDS.fullmatch(cell.strip())
                self._doubt = self._doubt or (cell.strip(), where)

    def check(self) -> None:
        if self._doubt and (self._points or not self._commas):
            detail = f"In {self._doubt[0]!r} on {self._doubt[1]}, the comma could mark decimals or thousands."
            raise InputError("number_ambiguous", detail, "Write numbers with a decimal point and no separators.")


def choose_columns(table: Table, context: DecodeContext, text: bool, labelled: bool) -> tuple[list[int], int | None]:
    """The indices of the input columns and of the label column."""
    options, names = context.options, [normalise_name(name) for name in table.columns]
    sample = [cells for _, cells in islice(table.rows(), 200)]
    if not sample:
        raise InputError("data_empty", f"{table.title} has no rows.", "Save it with one sample in each row.")
    inputs = [_column_index(name, table) for name in options.input_columns or ()]
    label: int | None
    if options.label_column:
        label = _column_index(options.label_column, table)
    else:
        known = (
            _column_index(name, table) for name in LABEL_NAMES if name in names and names.index(name) not in inputs
        )
        label = next(known, None)
    free = [
        place
        for place, name in enumerate(names)
        if place != label and not _ROW_NUMBER.fullmatch(name) and not all(is_blank(row[place]) for row in sample)
    ]
    inputs = inputs or (_text_columns(table, sample, free) if text else free)
    left = [place for place in free if place not in inputs]
    if not labelled and not options.label_column:
        return inputs, None
    if label is None and len(left) == 1 and options.task not in ("agreement", "output-agreement"):
        context.warn(f"The column {table.columns[left[0]][:80]!r} of {table.title} was taken for the labels.")
        return inputs, left[0]
    if label is None and left:
        unused = listed([table.columns[place] for place in left])
        context.warn(f"{table.title} was read without labels. If one of {unused} holds them, set label_column.")
    return inputs, label


def _text_columns(table: Table, sample: list[Sequence[Any]], free: list[int]) -> list[int]:
    names = {normalise_name(table.columns[place]) for place in free}
    for wanted in TEXT_NAMES:
        if names.issuperset(wanted):
            return [_column_index(name, table) for name in wanted]
    lengths = {
        place: sum(len(row[place]) for row in sample if isinstance(row[place], str) and as_number(row[place]) is None)
        for place in free
    }
    longest = [place for place, length in lengths.items() if length > max(lengths.values()) / 2]
    if len(longest) != 1:
        detail = f"The model takes text, and there is no telling which column of {table.title} holds it."
        raise InputError("data_fields", detail, f"Set input_columns to one or two of {listed(table.columns, 20)}.")
    return longest


def _column_index(name: str, table: Table) -> int:
    places = [place for place, column in enumerate(table.columns) if column == name]
    places = places or [
        place for place, column in enumerate(table.columns) if normalise_name(column) == normalise_name(name)
    ]
    if len(places) > 1:
        raise InputError("data_fields", f"{table.title} has {len(places)} columns named {name!r}.", "Rename them.")
    if not places:
        near = get_close_matches(name, table.columns, n=1)
        remedy = f"Did you mean {near[0]!r}?" if near else f"Its columns are {listed(table.columns, 20)}."
        raise InputError("data_fields", f"{table.title} has no column {name!r}.", remedy)
    return places[0]
