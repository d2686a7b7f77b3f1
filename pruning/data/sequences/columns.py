"""Which column of a table holds the text that a model should write."""

from collections.abc import Iterator
from dataclasses import replace

from prunery.errors import InputError
from pruning.data.source import DecodeContext
from pruning.data.tables.cells import Row, Table, is_blank, is_number
from pruning.data.tables.columns import Columns

SOURCE_NAMES: tuple[str, ...] = (
    "source",
    "src",
    "sourcetext",
    "input",
    "inputs",
    "inputtext",
    "article",
    "document",
    "dialogue",
)
SOURCE_NAMES += ("prompt",)
TARGET_NAMES: tuple[str, ...] = (
    "target",
    "tgt",
    "targets",
    "targettext",
    "output",
    "summary",
    "highlights",
    "translation",
    "reference",
)
TARGET_NAMES += ("completion", "response")
TRANSCRIPT_NAMES = ("transcript", "transcription", "text", "sentence", "normalizedtext", *TARGET_NAMES)


def flattened(table: Table) -> Table:
    """Hugging Face's translation sets keep both texts in one column, which becomes translation.en and so on."""
    first = table.first_cells()
    parts = [(at, key) for at, cell in enumerate(first) for key in (cell if isinstance(cell, dict) else [None])]

    def rows() -> Iterator[Row]:
        for where, cells in table.rows():
            yield where, [cells[at].get(key) if key and isinstance(cells[at], dict) else cells[at] for at, key in parts]

    names = [f"{table.columns[at]}.{key}" if key else table.columns[at] for at, key in parts]
    return replace(table, columns=names, rows=rows) if first else table


def text_columns(columns: Columns, *taken: int | None) -> list[int]:
    def is_text(place: int) -> bool:
        return any(isinstance(cell, str) and not is_number(cell) for cell in columns.samples[place])

    return list(filter(is_text, columns.besides(*taken)))


def first_named(columns: Columns, names: tuple[str, ...], among: list[int]) -> int | None:
    return next((place for name in names for place in among if columns.names[place] == name), None)


def target_column(
    table: Table, columns: Columns, source: int, names: tuple[str, ...], context: DecodeContext
) -> int | None:
    """The one that the user names, or one with a usual name, or the only other text."""
    if context.options.ignores_labels:
        return None
    if context.options.label_column:
        return columns.named(context.options.label_column)
    left = text_columns(columns, source)
    if (named := first_named(columns, names, left)) is not None or not left:
        return named
    if len(left) > 1:
        detail = f"The text to write could be in any of {columns.listed(left)} of {table.title}."
        raise InputError("data_ambiguous", detail, "Set label_column, or set the task to agreement.")
    context.warn(f"The column {columns.listed(left)} of {table.title} was taken for the text to write.")
    return left[0]


def text_in(cell: object, where: str) -> str:
    if isinstance(cell, list | dict | bytes):
        detail = f"A cell on {where} is not text but {type(cell).__name__}."
        raise InputError("data_type", detail, "Set input_columns and label_column to columns of text.")
    return "" if is_blank(cell) else str(cell).strip()
