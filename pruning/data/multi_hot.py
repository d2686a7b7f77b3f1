"""Several labels for a sample, as a column for each class or a list of classes, brought into one list of 0s and 1s."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from prunery.errors import InputError
from pruning.data.source import DecodeContext
from pruning.data.tables.cells import Row, Table, as_number, is_blank, normalise_name
from pruning.data.tables.columns import Columns
from pruning.data.text.lists import list_in

_SEPARATOR = re.compile("[,;|]")
_WHOLE_WITH_COMMA = re.compile("[0-9]++,0++")
"""A spreadsheet may save the class 1.0 like this."""


def with_multi_hot(table: Table, context: DecodeContext, has_features: bool = False) -> Table:
    """The table as it is, unless it has such labels. No column changes its place."""
    if context.class_count < 2 or context.options.ignores_labels:
        return table
    columns, classes = Columns(table, context), _Classes(context)
    inputs = [columns.named(name) for name in context.options.input_columns or ()]
    if (label := columns.named_label(inputs)) is not None:
        return _from_named_column(table, label, columns.samples[label], classes)
    free = columns.besides(*inputs)
    flags = [at for at in free if all(as_number(cell) in (0, 1) for cell in columns.samples[at])]
    candidates = (at for at in (flags if has_features else free) if not columns.names[at].isdigit())
    named = {classes.by_name[columns.names[at]]: at for at in candidates if columns.names[at] in classes.by_name}
    if sorted(named) == list(range(classes.count)):
        return _from_flags(table, [named[number] for number in sorted(named)], columns, context)
    # Features may be 0 or 1 too.
    if len(flags) == classes.count and not classes.by_name and (inputs or not has_features):
        return _from_flags(table, flags, columns, context)
    if classes.by_name and len(lists := [at for at in free if classes.are_listed(columns.samples[at])]) == 1:
        context.say(f"{table.title}: {columns.listed(lists)} lists each row's classes")
        return _with_labels(table, lists, lambda where, cells: classes.marks(cells[lists[0]], where))
    return table


class _Classes:
    """Reads a cell such as `["cat", "dog"]`, `cat|dog` or `3 7`."""

    def __init__(self, context: DecodeContext) -> None:
        self.count, self.knows = context.class_count, context.knows
        names = {name: number for number, name in enumerate(context.preprocessing.labels)} | context.options.label_map
        self.by_name = {normalise_name(name): number for name, number in names.items()}
        self.stated: list[str] = []
        """What the file says that its numbers stand for."""

    def are_listed(self, sample: list[Any]) -> bool:
        """Whether every cell names classes, and some cell several."""
        known = all(number < self.count for cell in sample for number in self._numbers(cell))
        return known and any(list_in(cell) or self._numbers(cell)[1:] for cell in sample)

    def marks(self, cell: Any, where: str) -> list[int]:
        if max(found := set(self._numbers(cell)), default=0) >= self.count:
            detail = f"The labels on {where}, {str(cell)[:80]}, are not a list of the model's classes."
            raise InputError("label_names", detail, "Correct them, or give label_map.")
        return [int(number in found) for number in range(self.count)]

    def _numbers(self, cell: Any) -> list[int]:
        """A part that is no class gets `count`."""
        if (parts := [] if is_blank(cell) else list_in(cell)) is None:
            is_one = self.knows([text := str(cell).strip()]) or _WHOLE_WITH_COMMA.fullmatch(text)
            parts = [text] if is_one else _SEPARATOR.split(text) if _SEPARATOR.search(text) else text.split()
        return [self._number(part) for part in parts if not is_blank(part)]

    def _number(self, part: Any) -> int:
        if (value := as_number(part)) is None:
            return self.by_name.get(normalise_name(str(part)), self.count)
        if value < 0 or value % 1:
            return self.count
        if int(value) < len(self.stated):
            return self.by_name.get(normalise_name(self.stated[int(value)]), self.count)
        return self.by_name.get(str(int(value)), int(value))


def _from_named_column(table: Table, label: int, sample: list[Any], classes: _Classes) -> Table:
    def with_label(read: Callable[[Any, str], Any]) -> Table:
        def rows() -> Iterator[Row]:
            for where, cells in table.rows():
                yield where, [*cells[:label], read(cells[label], where), *cells[label + 1 :]]

        return replace(table, rows=rows, class_names={})

    if classes.knows(stated := table.class_names.get(table.columns[label], [])):
        classes.stated = stated
    lists = [list_in(cell) or [] for cell in sample]
    # A number for each class is multi-hot already, or else soft labels or values to regress.
    if all(len(each) == classes.count and None not in map(as_number, each) for each in lists):
        return with_label(lambda cell, where: list_in(cell) or cell)
    return with_label(classes.marks) if any(lists) or classes.are_listed(sample) else table


def _from_flags(table: Table, flags: list[int], columns: Columns, context: DecodeContext) -> Table:
    context.say(f"{table.title}: the columns of the model's classes are, in order, {columns.listed(flags)}")

    def marks(where: str, cells: Sequence[Any]) -> list[Any]:
        if wrong := [at for at in flags if as_number(cells[at]) not in (0, 1)]:
            detail = f"{columns.listed(wrong[:1])} on {where} is {str(cells[wrong[0]])[:80]!r}, not 0 or 1."
            raise InputError("label_form", detail, "Write 1 for each class that the row has, and 0 for the others.")
        return [cells[at] for at in flags]

    return _with_labels(table, flags, marks)


def _with_labels(table: Table, places: list[int], read: Callable[[str, Sequence[Any]], list[Any]]) -> Table:
    """With the columns at `places` emptied, and one more."""
    emptied = set(places)

    def rows() -> Iterator[Row]:
        for where, cells in table.rows():
            yield where, [*(None if at in emptied else cell for at, cell in enumerate(cells)), read(where, cells)]

    return replace(table, columns=[*table.columns, "labels"], rows=rows)
