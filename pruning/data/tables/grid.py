"""Lines of cells, from a CSV or a spreadsheet, as a table: where it starts, its header, and its rows of totals."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import filterfalse, islice, zip_longest
from statistics import median

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.tables.cells import SAMPLE_ROWS, Row, Table, is_number, normalise_name
from pruning.data.tables.columns import TEXT_WORDS, USUAL_NAMES

TITLE_ROWS = 20
_SUMMARY = re.compile(r"(grand|sub)?total[es]?|sum(me|a)?|gesamt(summe)?|average|avg|mean|median|count|итого|合计|合計")
_FILE_NAME = re.compile(r"\w\.[A-Za-z]{3,4}$")
Lines = Iterator[tuple[int, list[str]]]
"""The line on which each row starts, and its stripped cells. Blank rows are left out."""


def table_of(files: Files, title: str, lines: Callable[[], Lines], semicolons: bool = False) -> Table:
    if not (sample := [cells for _, cells in islice(lines(), SAMPLE_ROWS)]):
        raise InputError("data_empty", f"{title} has no rows.", "Save it with one sample in each row.")
    usual = max(Counter(sum(map(bool, cells)) for cells in sample).items(), key=lambda entry: entry[::-1])[0]
    start, header = 0, files.options.header
    if files.options.skip_rows is None:
        start = _first_row(sample, usual, files.class_names)
    (top, first), below = next(islice(lines(), start, None)), sample[start + 1 :]
    if header is None and (header := _is_header(first, below, files.class_names)) is None:
        detail = f"Line {top} of {title} could name the columns, or be the first row of data."
        raise InputError("data_ambiguous", detail, "Set header to true or false (--header, --no-header).")
    if start or (not header and files.options.header is None):
        found = "its header" if header else "and seems to have no header"
        files.warn(f"{title} was read from line {top}, {found}. If that is wrong, set skip_rows and header.")
    width, last = max(_width(first), 0 if header else usual), dict(deque(lines(), 3))
    numeric = [_mostly(is_number, [*filterfalse(_names_summary, column)]) for column in _columns([""] * width, below)]

    def is_summary(line: int, cells: list[str]) -> bool:
        """A word such as "Total", then numbers: in a column of numbers, or at the end and like no other row."""
        word, *values = filter(None, cells)
        if not _names_summary(word) or not all(map(is_number, values)) or width == 1:
            return False
        if line not in last or any(numeric[cells.index(word) :][:1]):
            return any(numeric[cells.index(word) :][:1])
        others = zip(cells, _columns(cells, [*below, *last.values()]), strict=True)
        new = [cell for cell, column in others if cell and cell not in column]
        return word in new and (len(new) > 1 or not values)

    def rows() -> Iterator[Row]:
        for line, cells in islice(lines(), start + header, None):
            where = f"line {line} of {title}"
            if is_summary(line, cells):
                files.warn(f"The row {next(filter(None, cells))!r} of {title} is a summary, and was skipped.")
            elif _width(cells) > width or (len(cells) < width and not header):
                detail = f"There are {_width(cells)} cells on {where}, but the table has {width} columns."
                raise InputError("table_shape", detail, "Quote the cells that hold the delimiter, or set delimiter.")
            elif not header or cells[:width] != first[:width]:
                yield where, cells[:width] + [""] * (width - len(cells))

    return Table(title, first[:width] if header else [str(n + 1) for n in range(width)], rows, semicolons)


def has_usual_name(cells: list[str]) -> bool:
    return not USUAL_NAMES.isdisjoint(map(normalise_name, cells)) and not any(map(is_number, cells))


def _names_summary(cell: str) -> bool:
    return bool(_SUMMARY.fullmatch(normalise_name(cell[:30])))


def _width(cells: list[str]) -> int:
    return next(place for place in range(len(cells), 0, -1) if cells[place - 1])


def _columns(row: list[str], rows: list[list[str]]) -> list[list[str]]:
    """For each cell of `row`, the filled cells that other rows have in its column."""
    columns = zip_longest(row, *(other for other in rows if other != row))
    return [list(filter(None, column[1:])) for column in islice(columns, len(row))]


def _mostly(test: Callable[[str], bool], column: list[str]) -> bool:
    return 2 * sum(map(test, column)) > len(column)


def _first_row(sample: list[list[str]], width: int, class_names: set[str]) -> int:
    """Titles are narrower than the table, or stand above a row of usual names. An index column may have no name."""
    sizes = [sum(map(bool, cells)) + (not cells[0]) for cells in sample[:TITLE_ROWS]]
    full = [at for at, size in enumerate(sizes) if size >= max(width - 1, min(width, 2))] or [0]
    for at in filter(lambda at: has_usual_name(sample[at]), full):
        columns = zip(sample[at], _columns(sample[at], sample), strict=True)
        if at == full[0] or not any(cell in column or cell.casefold() in class_names for cell, column in columns):
            return at
    return 0 if normalise_name("".join(sample[0])) in TEXT_WORDS else full[0]


def _is_header(first: list[str], below: list[list[str]], class_names: set[str]) -> bool | None:
    """None if the row has signs of both a header and data."""

    def is_value(cell: str) -> bool:
        return is_number(cell) or cell.casefold() in class_names or bool(_FILE_NAME.search(cell[-6:]))

    pairs = [(cell, column) for cell, column in zip(first, _columns(first, below), strict=True) if cell]
    # A text may happen to be the word "text", but a label such as "y" recurs.
    names = [(normalise_name(cell), column.count(cell)) for cell, column in pairs]
    named = any(name in USUAL_NAMES and count <= (name in TEXT_WORDS) for name, count in names)
    named |= any(not is_value(cell) and _mostly(is_value, column) for cell, column in pairs)
    recurs = any(not is_number(cell) and (cell in column or is_value(cell)) for cell, column in pairs)
    numbers = list(filter(is_number, first))
    # pandas numbers an array's columns from 0. A short row of whole numbers may do the same by chance.
    if numbers == list(map(str, range(len(numbers)))) and len(numbers) >= (2 if named or len(pairs) == 2 else 3):
        sure = len(numbers) > 4 or not all(cell.isdigit() for _, column in pairs for cell in column)
        return named or (not recurs and (sure or None))
    if numbers or named:
        return None if numbers and named else named
    words = [(len(cell.split()), [len(text.split()) for text in column]) for cell, column in pairs if column]
    if recurs:
        return None if any(own == 1 and len(others) > 20 and min(others) > 2 for own, others in words) else False
    return not any(own > (3 if pairs[1:] else 2) or own > max(1, median(others) / 2) for own, others in words)
