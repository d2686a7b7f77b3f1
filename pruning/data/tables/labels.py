"""A table's column of labels: class names, numbers, or lists of numbers."""

import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from prunery.errors import InputError
from pruning.data.source import DecodeContext
from pruning.data.tables.cells import Numbers, Row, Table, is_blank, is_number

_MAX_CLASS_NAMES = 100_000
Labels = tuple[Iterator[np.ndarray], list[str] | None]
"""Each row's label, and the names that the labels index, if they are names."""


def read_labels(
    table: Table, rows: Callable[[], Iterator[Row]], place: int, reader: Numbers, context: DecodeContext
) -> Labels | None:
    """None if all are blank, or -1 as in the test splits of Hugging Face's data sets."""
    words, numbers, codes = 0, 0, dict[str, int]()
    for _, cells in rows():
        if not is_blank(cell := cells[place]) and str(cell) != "-1":
            numeric = isinstance(cell, list) or is_number(cell)
            words, numbers = words + (not numeric), numbers + numeric
        if len(codes) <= _MAX_CLASS_NAMES:
            codes.setdefault(_class_name(cell), len(codes))
    if not words + numbers:
        context.warn(f"The column {table.columns[place][:80]!r} of {table.title} holds no labels.")
        return None
    # A few words among numbers are missing values such as "N/A", unless the user has mapped them.
    named = words > numbers or bool(words and context.options.label_map)
    if named and len(codes) > _MAX_CLASS_NAMES:
        detail = f"{table.columns[place][:80]!r} in {table.title} has too many values to be labels."
        raise InputError("label_form", detail, "Set label_column to the column of labels.")
    # The file's own numbering counts unless the model knows its classes by name.
    stated = table.class_names.get(table.columns[place], [])
    if stated and context.knows(stated) and codes.keys() <= set(map(str, range(len(stated)))):
        named, codes = True, {str(number): number for number in range(len(stated))}
    else:
        stated = list(codes)

    def values() -> Iterator[np.ndarray]:
        sizes = set[int]()
        for where, cells in rows():
            if is_blank(cell := cells[place]):
                detail = f"There is no label on {where}, though other rows have one."
                raise InputError("label_missing", detail, "Fill it in, or remove the row.")
            several = cell if isinstance(cell, list) and cell else [cell]
            if len(sizes := sizes | {len(several)}) > 1:
                raise InputError("label_form", f"The labels on {where} differ in length.", "Give every row as many.")
            yield np.array(codes[_class_name(cell)] if named else [reader.read(x, place, where) for x in several])

    return values(), stated if named else None


def _class_name(cell: Any) -> str:
    """An accent may be typed as part of its letter or after it."""
    return unicodedata.normalize("NFC", str(cell).strip()[:1000])
