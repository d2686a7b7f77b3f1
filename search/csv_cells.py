"""Users' text in a CSV file."""

import re
from collections.abc import Iterable

_FORMULA = re.compile(r" *(?!-[0-9][0-9.e+, …-]*\Z)[=+\-@\t\r\n]")
"""Negative numbers start like a formula, but do no harm."""


def as_text(row: Iterable[object]) -> list[object]:
    """A leading apostrophe stops a spreadsheet from running a cell as a formula."""
    return [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
