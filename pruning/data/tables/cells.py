"""A table of any format, and the names and numbers in its cells."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from prunery.errors import InputError

SAMPLE_ROWS = 200
"""The rows that a table's layout is judged by. More would see rarer labels, and slow down wide tables."""
MAX_COLUMNS = 100_000
_NUMBER = re.compile(r"[-+]?([0-9]++([.,][0-9]*+)?|[.,][0-9]++)([eE][-+]?[0-9]++)?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,'\xa0\u202f])[0-9]{3}(?:\1[0-9]{3})*+(?!\1)([.,][0-9]++)?")
Row = tuple[str, Sequence[Any]]
"""The row's location, for messages, and a cell for each column."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: Callable[[], Iterator[Row]]
    semicolons: bool = False
    """Whether semicolons separate the cells, as they do where 1.200 means 1200."""
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """By column: what its numbers stand for, if the file says."""

    def samples(self, size: int = SAMPLE_ROWS) -> list[list[Any]]:
        """For each column its first `size` filled cells, and later ones that are new, up to `size` distinct values.

        The whole table counts, because it may be sorted by its labels, or have none in its first rows.
        """
        samples: list[list[Any]] = [[] for _ in self.columns]
        wanting = {place: set[int]() for place in range(len(self.columns))}
        for _, cells in self.rows():
            for place, seen in list(wanting.items()):
                if is_blank(cell := cells[place]):
                    continue
                if (key := hash(str(cell))) not in seen or len(samples[place]) < size:
                    samples[place].append(cell)
                    seen.add(key)
                if len(seen) == size:
                    del wanting[place]
            if not wanting:
                break
        return samples

    def first_cells(self) -> list[Any]:
        """Each column's first filled cell, or None."""
        return [next(iter(sample), None) for sample in self.samples(1)]


def too_wide(title: str) -> InputError:
    detail = f"{title} has more than {MAX_COLUMNS:,} columns."
    return InputError("data_too_large", detail, "Put one sample in each row, or save the arrays as an .npz.")


def normalise_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name[:1000]).casefold())


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def as_number(cell: Any, decimal: str | None = None) -> float | None:
    """Without `decimal`, a lone comma or point is the decimal mark; `Numbers` checks that it can be nothing else."""
    text = str(int(cell) if isinstance(cell, bool) else cell).strip().replace("\u2212", "-")
    if (grouped := _GROUPED.fullmatch(text)) and (grouped[1] != decimal if decimal else not _NUMBER.fullmatch(text)):
        text = text.replace(grouped[1], "")
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return number if abs(number) < 1e38 else None


def is_number(cell: Any) -> bool:
    return as_number(cell) is not None


class Numbers:
    """Reads a table's numbers. 1,250 is a fraction only if other cells, such as 1,5, prove a decimal comma."""

    def __init__(self, table: Table, decimal: str | None) -> None:
        self._table, self._decimal = table, decimal
        self._proven, self._doubts = set[str](), dict[str, str]()

    def read(self, cell: Any, place: int, where: str) -> float:
        if (number := as_number(cell, self._decimal)) is None:
            shown = "blank" if is_blank(cell) else repr(str(cell)[:80])
            detail = f"{self._table.columns[place][:80]!r} on {where} is {shown}, not a number."
            raise InputError("data_not_finite", detail, "Write a plain number there, or remove the row.")
        if isinstance(cell, str) and not self._decimal and (mark := max(".,", key=cell.rfind)) in cell:
            if not (grouped := _GROUPED.fullmatch(cell.strip())) or grouped[2]:
                self._proven.add(mark)
            elif cell.count(mark) == 1:
                self._doubts.setdefault(mark, f"{cell.strip()!r} on {where}")
        return number

    def check(self) -> None:
        marks = self._proven or (set() if self._table.semicolons else {"."})
        for mark, cell in self._doubts.items():
            if marks != {mark}:
                detail = f"In {cell}, the {'comma' if mark == ',' else 'point'} could mark decimals or thousands."
                raise InputError("number_ambiguous", detail, "Set decimal to the file's decimal mark, '.' or ','.")
