"""Lists in a table's cells, which a CSV holds written out as JSON, Python or numpy prints them."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

_OPENING = re.compile(r"""\[\s*(\]|['"{0-9-])|\{\s*['"]""")
_LITERAL = re.compile(r"""('(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|(?<![\w.])-?[0-9][0-9.e+-]*+)(\s*+:)?|['"]""")


def list_in(cell: Any, key: str | None = None) -> list[Any] | None:
    """None for a cell that is no list. Of objects, in the list or around it, the values under `key` count."""
    if isinstance(cell, str):
        if not _OPENING.match(cell) or not cell.endswith(("]", "}")):
            return None
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            try:
                return list(_printed(cell, key))
            except (ValueError, SyntaxError):
                return None
    if isinstance(cell, dict):
        cell = cell[key] if isinstance(cell.get(key), list) else [cell]
    if not isinstance(cell, list) or any(isinstance(each, dict) and key not in each for each in cell):
        return None
    return [each[key] if isinstance(each, dict) else each for each in cell]


def _printed(text: str, key: str | None) -> Iterator[Any]:
    """One literal at a time: numpy leaves out the commas, and Python would join ['a' 'b'] into one word."""
    under = key
    for found in _LITERAL.finditer(text):
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(found[1] or found[0])
        if found[2]:
            under = value
        elif under == key:
            yield value
