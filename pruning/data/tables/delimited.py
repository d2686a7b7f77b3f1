"""CSV and TSV files: their delimiter and quoting."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import dropwhile, islice
from statistics import fmean

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.source import listed
from pruning.data.tables.cells import MAX_COLUMNS, SAMPLE_ROWS, Table, is_number, normalise_name, too_wide
from pruning.data.tables.columns import USUAL_NAMES
from pruning.data.tables.grid import TITLE_ROWS, Lines, has_usual_name, table_of
from pruning.data.text.lines import MAX_LINE, lines_of, text_encoding

_SAMPLE_CHARACTERS = 2**22
"""The delimiter is judged by whole lines, and by no more of them once they have this length together."""
_DECLARATION = re.compile(r'"?sep=([\t;,|])"?\s*')
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')


def read_delimited(files: Files, name: str) -> Table:
    title, encoding = files.title_of(name), text_encoding(files, name)
    csv.field_size_limit(MAX_LINE)
    declared = _DECLARATION.fullmatch(next(lines_of(files, name, encoding), ""))

    def text() -> Iterator[str]:
        skipped = max(files.options.skip_rows or 0, bool(declared))
        return ("\n" if number < skipped else line for number, line in enumerate(lines_of(files, name, encoding)))

    delimiter = files.options.delimiter or (declared[1] if declared else _delimiter(text(), name, title))
    quoted = delimiter != "\t" or not _quotes_are_text(text, title, files.warn)
    return table_of(files, title, lambda: _parse(text(), delimiter, quoted, title), delimiter == ";")


def _parse(text: Iterable[str], delimiter: str, quoted: bool, title: str = "", strict: bool = True) -> Lines:
    quote, start = '"' if quoted else None, 1
    reader = csv.reader(text, delimiter=delimiter, quotechar=quote, strict=strict, skipinitialspace=delimiter != "\t")
    try:
        for cells in reader:
            if strict and len(cells) > MAX_COLUMNS:
                raise too_wide(title)
            if any(stripped := [cell.strip() for cell in cells]):
                yield start, stripped
            start = reader.line_num + 1
    except csv.Error as error:
        detail = f"The row that starts on line {start} of {title} has a stray or unclosed quote ({error})."
        remedy = 'Put the cell in double quotes and write quotes inside it as "", or set delimiter.'
        raise InputError("table_quotes", detail, remedy) from error


def _delimiter(text: Iterator[str], name: str, title: str) -> str:
    """The one that gives a header of usual names, else the most rows of one width, else the most numbers."""
    lines, length, usual = [], 0, "\t" if name.lower().endswith(".tsv") else ","
    for line in islice(text, SAMPLE_ROWS):
        lines.append(line)
        if (length := length + len(line)) > _SAMPLE_CHARACTERS:
            break

    def score(delimiter: str) -> tuple[bool, float, bool, float]:
        rows = [cells for _, cells in _parse(lines, delimiter, delimiter != "\t", title, strict=False)] or [[""]]
        width, count = Counter(map(len, rows)).most_common(1)[0]
        named = any(1 < len(cells) <= MAX_COLUMNS and has_usual_name(cells) for cells in rows[:TITLE_ROWS])
        if not named and (width == 1 or count <= 0.7 * len(rows)):
            return False, 0, delimiter == usual, 0
        numbers = fmean(map(is_number, rows[-1][:1000]))
        return named, count / len(rows) * (width > 1), delimiter == "\t", numbers

    if usual == "\t" and lines and normalise_name(lines[0]) in USUAL_NAMES:
        return usual
    (best_score, best), (next_score, other), *_ = sorted(((score(each), each) for each in "\t;,|"), reverse=True)
    if best_score == next_score:
        raise InputError("data_ambiguous", f"Any of {listed([best, other])} could delimit {title}.", "Set delimiter.")
    return best


def _quotes_are_text(text: Callable[[], Iterator[str]], title: str, warn: Callable[[str], None]) -> bool:
    """In a TSV whose lines all have as many tabs, a stray quote is text. As quoting, it would swallow the next rows."""
    plain = partial(_parse, delimiter="\t", quoted=False)
    sample = [cells for _, cells in islice(plain(text()), SAMPLE_ROWS)] or [[]]
    width, stray = max(map(len, sample[:TITLE_ROWS])), 0
    for line, cells in dropwhile(lambda row: len(row[1]) < width, plain(text())):
        if len(cells) < width or any(cells[width:]):
            return False
        stray = stray or line * any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
    with suppress(InputError):
        if stray and sum(1 for _ in _parse(text(), "\t", True)) < sum(1 for _ in plain(text())):
            note = f"The quotes in {title} (first on line {stray}) were read as text, one row a line."
            warn(f"{note} If they enclose cells of several lines, save it as CSV.")
    return bool(stray) and not all(map(_QUOTED.fullmatch, sample[0]))
