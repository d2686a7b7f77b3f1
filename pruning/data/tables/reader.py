"""Tables of text or of numbers, with or without a column of labels."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.registry import reader
from pruning.data.shapes import describe_inputs, dtype_name
from pruning.data.source import DecodeContext, Decoded, Feed, Role, SourcesBySplit, listed, role_of_file
from pruning.data.store import Column
from pruning.data.tables.columns import (
    DecimalCommaCheck,
    Row,
    Table,
    as_number,
    choose_columns,
    is_blank,
    normalise_name,
)
from pruning.data.tables.delimited import KNOWN_NAMES, read_delimited
from pruning.data.tables.records import read_json, read_parquet
from pruning.data.text.lines import encoding_of, lines_of
from pruning.data.text.tokens import TextEncoder, takes_text

TableReader = Callable[[Files, str], Table]
_BY_SUFFIX: dict[str, TableReader] = {
    "csv": read_delimited,
    "tsv": read_delimited,
    "jsonl": read_json,
    "ndjson": read_json,
    "parquet": read_parquet,
}
_MAX_CLASS_NAMES = 100_000


@reader("table", rank=30)
def read_tables(files: Files, stack: ExitStack) -> SourcesBySplit:
    groups: dict[Role | None, list[Table]] = defaultdict(list)
    for name in files.names:
        role = None if files.single else role_of_file(name)
        read = _BY_SUFFIX.get(name.lower().rpartition(".")[2])
        if read := read or (_by_content(files, name) if files.single or role else None):
            groups[role].append(read(files, name))
    return {role: TableSource(_joined(tables)) for role, tables in groups.items()}


def _by_content(files: Files, name: str) -> TableReader | None:
    """Excel saves tab-separated "Unicode text" as .txt, and uploads may have no suffix at all."""
    with files.open(name) as stream:
        if stream.read(4) == b"PAR1":
            return read_parquet
    if (encoding := encoding_of(files, name)) is None:
        return None
    first = next(lines_of(files, name, encoding, whole=False), "")
    if name.lower().endswith(".json") or first.startswith('{"'):
        return read_json
    for delimiter in "\t;,":
        cells = [normalise_name(cell) for cell in first.split(delimiter)]
        if len(KNOWN_NAMES.intersection(cells)) >= (1 if delimiter == "\t" and len(cells) > 1 else 2):
            return read_delimited
    return None


def _joined(tables: list[Table]) -> Table:
    first = tables[0]
    for other in tables[1:]:
        if list(map(normalise_name, other.columns)) != list(map(normalise_name, first.columns)):
            detail = f"{first.title} and {other.title} have different columns."
            raise InputError("data_fields", detail, "Give one table, or name the files train, val and test.")
    title = first.title + (f" and {len(tables) - 1} more" if len(tables) > 1 else "")
    notes = [note for table in tables for note in table.notes]
    return Table(title, first.columns, lambda: chain.from_iterable(table.rows() for table in tables), notes)


@dataclass
class TableSource:
    table: Table

    @property
    def title(self) -> str:
        return self.table.title

    def describe(self) -> dict[str, Any]:
        numeric, count = [True] * len(self.table.columns), 0
        for _, cells in self.table.rows():
            count += 1
            if count <= 200:
                numeric = [so_far and as_number(cell) is not None for so_far, cell in zip(numeric, cells, strict=True)]
        kinds = zip(self.table.columns[:100], numeric, strict=False)
        return {"rows": count, "fields": {name[:200]: "number" if number else "text" for name, number in kinds}}

    def decode(self, context: DecodeContext) -> Decoded:
        encoder = TextEncoder(context, self.title) if takes_text(context.network.signature) else None
        labelled = not (encoder and encoder.predicts_tokens)
        inputs, label = choose_columns(self.table, context, encoder is not None, labelled)
        empty: list[str] = []

        def rows() -> Iterator[Row]:
            empty.clear()
            for where, cells in self.table.rows():
                if all(is_blank(cells[place]) for place in inputs):
                    empty.append(where)
                else:
                    yield where, cells

        feeds = self._texts(rows(), inputs, encoder) if encoder else [self._features(rows(), inputs, context)]
        if not feeds[0].column.rows:
            raise InputError("data_empty", f"Every input in {self.title} is blank.", "Check input_columns.")
        labels, names = (None, None) if label is None else self._labels(rows, label, context)
        for note in self.table.notes:
            context.warn(note)
        if empty:
            context.warn(f"{len(empty):,} rows have no input and were left out, the first on {empty[0]}.")
        return Decoded(title=self.title, feeds=feeds, labels=labels, label_names=names)

    def _texts(self, rows: Iterator[Row], inputs: list[int], encoder: TextEncoder) -> list[Feed]:
        if len(inputs) > 2:
            detail = f"The model takes one text or a pair, but input_columns names {len(inputs)}."
            raise InputError("data_fields", detail, "Name one or two columns.")

        def text(cell: Any, where: str) -> str:
            if isinstance(cell, list | dict | bytes):
                detail = f"The input on {where} is not text but {type(cell).__name__}."
                raise InputError("data_type", detail, "Give text, or save token ids as an .npz.")
            return "" if cell is None else str(cell).strip()

        return encoder.rows(tuple(text(cells[place], where) for place in inputs) for where, cells in rows)

    def _features(self, rows: Iterator[Row], inputs: list[int], context: DecodeContext) -> Feed:
        signature, decimals = context.network.signature, DecimalCommaCheck()
        info, names = next(iter(signature.inputs.values())), [self.table.columns[place] for place in inputs]
        if len(signature.inputs) > 1 or info.shape[1:] != (len(inputs),) or not info.dtype.is_floating_point:
            takes = describe_inputs(signature)
            detail = f"{self.title} has {len(inputs)} input columns ({listed(names)}), but the model takes {takes}."
            raise InputError("data_shape", detail, "Set label_column and input_columns, or give an .npz.")
        # The other splits must give the same features in the same order, however their files arrange them.
        context.options = context.options.model_copy(update={"input_columns": names})
        with context.writer(np.float32) as writer:
            for where, cells in rows:
                writer.append(np.array([self._number(cells[place], place, where, decimals) for place in inputs]))
        decimals.check()
        return Feed(kind="values", column=writer.finish(), dtype=dtype_name(info))

    def _labels(
        self, rows: Callable[[], Iterator[Row]], place: int, context: DecodeContext
    ) -> tuple[Column | None, list[str] | None]:
        words = numbers = 0
        for _, cells in rows():
            if not is_blank(cells[place]):
                numeric = isinstance(cells[place], list) or as_number(cells[place]) is not None
                words, numbers = words + (not numeric), numbers + numeric
        if not words + numbers:
            return None, None
        # A few words among numbers are missing values such as "N/A", unless the user has mapped them.
        named = words > numbers or bool(words and context.options.label_map)
        codes, decimals = dict[str, int](), DecimalCommaCheck()
        with context.writer(np.int64 if named else np.float32) as writer:
            for where, cells in rows():
                if is_blank(cell := cells[place]):
                    detail = f"There is no label on {where}, though other rows have one."
                    raise InputError("label_missing", detail, "Fill it in, or remove the row.")
                if named:
                    writer.append(np.array(codes.setdefault(str(cell).strip(), len(codes))))
                elif isinstance(cell, list) and cell:
                    writer.append(np.array([self._number(each, place, where, decimals) for each in cell]))
                else:
                    writer.append(np.array([self._number(cell, place, where, decimals)]))
                if len(codes) > _MAX_CLASS_NAMES:
                    detail = f"{self.table.columns[place][:80]!r} in {self.title} has too many values to be labels."
                    raise InputError("label_form", detail, "Set label_column to the column of labels.")
        decimals.check()
        if (column := writer.finish()).shape is None:
            raise InputError("label_form", f"The labels in {self.title} differ in length.", "Give every row as many.")
        return column, list(codes) if named else None

    def _number(self, cell: Any, place: int, where: str, decimals: DecimalCommaCheck) -> float:
        if (number := as_number(cell)) is None:
            shown = "blank" if is_blank(cell) else repr(str(cell)[:80])
            detail = f"{self.table.columns[place][:80]!r} on {where} is {shown}, not a number."
            raise InputError("data_not_finite", detail, "Write a plain number there, or remove the row.")
        decimals.see(cell, where)
        return number
