"""A sheet of an .xlsx workbook."""

import warnings
from contextlib import ExitStack

import openpyxl

from prunery.errors import InputError
from pruning.data.files import Files, open_files, rejecting_corrupt
from pruning.data.source import listed
from pruning.data.tables.cells import MAX_COLUMNS, Table, too_wide
from pruning.data.tables.grid import table_of

MAX_CELLS = 20_000_000
"""A sheet is held in memory, because openpyxl is too slow to read it several times."""


def read_excel(files: Files, name: str) -> Table:
    title, wanted, top = files.title_of(name), files.options.sheet, (files.options.skip_rows or 0) + 1
    # openpyxl raises nearly every kind on a broken workbook.
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"), rejecting_corrupt(title, Exception):
        checked = open_files(files.on_disk(name), stack, title)
        book = openpyxl.load_workbook(stack.enter_context(checked.open(checked.names[0])), True, data_only=True)
        shown = [sheet for sheet in book if sheet.sheet_state == "visible" and next(sheet.values, None) is not None]
        if len(sheets := [sheet for sheet in book if sheet.title == wanted] if wanted else shown) != 1:
            detail = f"{title} has the sheets {listed(book.sheetnames, 20)}."
            raise InputError("data_ambiguous", detail, "Set sheet to the one that holds the table.")
        sheets[0].reset_dimensions()
        lines, width = [], 0
        for line, row in enumerate(sheets[0].iter_rows(top, values_only=True), top):
            if len(row) > MAX_COLUMNS:
                raise too_wide(title)
            if any(cells := ["" if cell is None else str(cell).strip() for cell in row]):
                lines.append((line, cells))
            if (width := max(width, len(cells), 1)) * len(lines) + line > MAX_CELLS:
                raise InputError("data_too_large", f"{title} has over {MAX_CELLS:,} cells.", "Save it as CSV.")
    return table_of(files, title, lambda: ((line, cells + [""] * (width - len(cells))) for line, cells in lines))
