"""CSV and TSV as people save them: the delimiter, quoting and header row are detected."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.tables.columns import LABEL_NAMES, TEXT_NAMES, Row, Table, as_number, normalise_name
from pruning.data.text.lines import MAX_LINE, encoding_notes, lines_of, text_encoding

KNOWN_NAMES = {*LABEL_NAMES, *(name for names in TEXT_NAMES for name in names)}
_DELIMITERS = "\t;,|"
_SAMPLE_ROWS = 200
_TITLE_ROWS = 20
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
Record = tuple[int, list[str]]
"""The line on which a row starts, and its stripped cells. Blank rows are left out."""


def read_delimited(files: Files, name: str) -> Table:
    title, encoding = files.title_of(name), text_encoding(files, name)
    lines = partial(lines_of, files, name, encoding)
    csv.field_size_limit(MAX_LINE)
    delimiter = _delimiter(list(islice(lines(), _SAMPLE_ROWS)), "\t" if name.lower().endswith(".tsv") else ",")
    notes = encoding_notes(title, encoding)
    unquoted = delimiter == "\t" and _quotes_are_text(lines, title, notes)

    def records() -> Iterator[Record]:
        return _unquoted(lines()) if unquoted else _quoted(lines(), delimiter, title)

    sample = list(islice(records(), _SAMPLE_ROWS))
    if not sample:
        raise InputError("data_empty", f"{title} has no rows.", "Save it with one sample in each row.")
    start, named = _find_header(sample)
    first = sample[start][1]
    width = _filled_width(first) if named else max(_filled_width(first), _usual_width(sample))
    columns = first[:width] if named else [str(number) for number in range(1, width + 1)]

    def rows() -> Iterator[Row]:
        for number, cells in islice(records(), start + named, None):
            where = f"line {number} of {title}"
            if _filled_width(cells) > width or (len(cells) < width and not named):
                detail = f"There are {_filled_width(cells)} cells on {where}, but the table has {width} columns."
                raise InputError("table_shape", detail, f"Put text that holds {delimiter!r} in double quotes.")
            if cells[:width] != columns or not named:
                yield where, cells[:width] + [""] * (width - len(cells))

    if not named:
        notes.append(f"{title} seems to have no header; its rows were read from line {sample[start][0]}.")
    return Table(title, columns, rows, notes)


def _delimiter(lines: list[str], usual: str) -> str:
    """Prefer a delimiter that yields a header of known names, then the one with the most rows of equal width."""
    if lines and (declared := re.fullmatch(r'"?sep=([\t;,|])"?\s*', lines[0])):
        return declared[1]

    def score(delimiter: str) -> tuple[bool, float]:
        records: list[Record] = []
        with suppress(csv.Error):
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            records.extend(_unquoted(lines) if delimiter == "\t" else _tidy(enumerate(rows)))
        width, count = Counter(len(cells) for _, cells in records).most_common(1)[0] if records else (0, 0)
        header = any(len(cells) > 1 and _is_known(cells) for _, cells in records[:_TITLE_ROWS])
        return header, count / len(records) if width > 1 and (header or count > 0.7 * len(records)) else 0

    if lines and normalise_name(lines[0]) in KNOWN_NAMES and usual == "\t":
        return usual
    best = max(_DELIMITERS, key=score)
    return best if score(best) > (False, 0) else usual


def _quoted(lines: Iterable[str], delimiter: str, title: str) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    start = 1

    def numbered() -> Iterator[Record]:
        nonlocal start
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1

    try:
        yield from _tidy(numbered())
    except csv.Error as error:
        detail = f"The row that starts on line {start} of {title} has a stray or unclosed quote ({error})."
        raise InputError(
            "table_quotes", detail, 'Put the cell in double quotes and write quotes inside it as "".'
        ) from error


def _unquoted(lines: Iterable[str]) -> Iterator[Record]:
    return _tidy((number, line.split("\t")) for number, line in enumerate(lines, 1))


def _quotes_are_text(lines: Callable[[], Iterator[str]], title: str, notes: list[str]) -> bool:
    """Whether a TSV's quotes are literal. Parsed as quoting, a stray one would swallow the following rows."""
    sample = list(islice(_unquoted(lines()), _SAMPLE_ROWS))
    start = _find_header(sample)[0] if sample else 0
    if not sample or all(_QUOTED.fullmatch(cell) for cell in sample[start][1]):
        return False
    width, first_stray = _filled_width(sample[start][1]), 0
    for number, cells in islice(_unquoted(lines()), start, None):
        if not _filled_width(cells) <= width <= len(cells):
            return False
        if not first_stray and any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells):
            first_stray = number
    if first_stray:
        with suppress(InputError):
            if sum(1 for _ in _quoted(lines(), "\t", title)) < sum(1 for _ in _unquoted(lines())):
                notes.append(
                    f"The quotes in {title} (first on line {first_stray}) were read as text, one row a line. "
                    "If they enclose cells of several lines, save it as CSV."
                )
    return bool(first_stray)


def _tidy(records: Iterable[Record]) -> Iterator[Record]:
    for number, cells in records:
        stripped = [cell.strip() for cell in cells]
        if any(stripped) and not (number <= 1 and re.fullmatch("sep=.?", "".join(stripped))):
            yield number, stripped


def _filled_width(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells, 1) if cell)


def _usual_width(sample: list[Record]) -> int:
    counts = Counter(sum(map(bool, cells)) for _, cells in sample)
    return max(counts, key=lambda width: (counts[width], width))


def _is_known(cells: list[str]) -> bool:
    return any(normalise_name(cell) in KNOWN_NAMES for cell in cells) and all(as_number(cell) is None for cell in cells)


def _find_header(sample: list[Record]) -> tuple[int, bool]:
    """The index of the table's first row, below any title, and whether that row names the columns."""
    width = _usual_width(sample)
    least = max(width - 1, min(width, 2))
    full = [place for place, (_, cells) in enumerate(sample[:_TITLE_ROWS]) if sum(map(bool, cells)) >= least] or [0]
    if (normalise_name("".join(sample[0][1])),) in TEXT_NAMES and not any(
        _is_known(sample[place][1]) for place in full
    ):
        return 0, True

    def is_data(place: int) -> bool:
        """A header holds no value that recurs below it, and no number except pandas' default 0, 1, 2..."""
        cells, below = sample[place][1], [cells for _, cells in sample[place + 1 :] if cells != sample[place][1]]
        if width > 2 and cells == [str(number) for number in range(width)]:
            return False
        recurs = any(cell and row[column : column + 1] == [cell] for column, cell in enumerate(cells) for row in below)
        return recurs or any(as_number(cell) is not None for cell in cells)

    for place in full:
        if _is_known(sample[place][1]) and not is_data(place):
            return place, True
    start = full[0]
    sentence = width == 1 and len(sample[start][1][0].split()) > 2
    return start, not is_data(start) and not sentence
