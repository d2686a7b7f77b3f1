"""Which files are tables, and one table for each split."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.source import Role, role_of_file
from pruning.data.tables.cells import Table, normalise_name
from pruning.data.tables.columns import USUAL_NAMES
from pruning.data.tables.delimited import read_delimited
from pruning.data.tables.excel import read_excel
from pruning.data.tables.records import read_arrow, read_json, read_parquet
from pruning.data.text.conll import CONLL_SUFFIXES, is_conll, read_conll
from pruning.data.text.lines import encoding_of, lines_of
from pruning.data.text.squad import is_squad, read_squad

TableReader = Callable[[Files, str], Table]
BY_SUFFIX: dict[str, TableReader] = {"parquet": read_parquet, "arrow": read_arrow, "xlsx": read_excel}
BY_SUFFIX |= {"csv": read_delimited, "tsv": read_delimited, "jsonl": read_json, "ndjson": read_json}
_BY_MAGIC = {b"PAR1": read_parquet, b"PK\x03\x04": read_excel}
_NOT_ROWS = re.compile(r"(.*/)?(state\.json|dataset_info\.json|cache-\w+\.arrow|~\$.*)")
"""What Hugging Face's `save_to_disk` and Excel keep beside a table."""


def tables_by_split(files: Files) -> dict[Role | None, Table]:
    groups: dict[Role | None, list[Table]] = defaultdict(list)
    for name in files.names:
        role = None if files.single else role_of_file(name)
        if not _NOT_ROWS.fullmatch(name) and (read := _reader_of(files, name, files.single or bool(role))):
            groups[role].append(read(files, name))
    return {role: joined(tables) for role, tables in groups.items()}


def _reader_of(files: Files, name: str, is_data: bool) -> TableReader | None:
    """Excel saves tab-separated "Unicode text" as .txt, and uploads may have no suffix at all."""
    if not (read := BY_SUFFIX.get(suffix := name.lower().rpartition(".")[2])) and files.single:
        with files.open(name) as stream:
            read = _BY_MAGIC.get(stream.read(4))
    if suffix in CONLL_SUFFIXES or ((suffix == "tsv" or (is_data and not read)) and is_conll(files, name)):
        return read_conll
    if not read and (is_data or suffix == "json") and is_squad(files, name):
        return read_squad
    if read or not is_data:
        return read
    if (encoding := encoding_of(files, name)) is None:
        return None
    first = next(lines_of(files, name, encoding, whole=False), "")
    if name.lower().endswith(".json") or first.startswith('{"'):
        return read_json
    for delimiter in "\t;,":
        cells = [normalise_name(cell) for cell in first.split(delimiter)]
        if len(USUAL_NAMES.intersection(cells)) >= (1 if delimiter == "\t" and len(cells) > 1 else 2):
            return read_delimited
    return read_delimited if files.options.delimiter or _has_even_tabs(lines_of(files, name, encoding, False)) else None


def _has_even_tabs(lines: Iterable[str]) -> bool:
    """Whether there are several lines, all with as many tabs between their words: a text and its label, say."""
    tabs = (line.strip().count("\t") for line in lines if line.strip())
    first = next(tabs, 0)
    return first > 0 and next(tabs, 0) == first and all(count == first for count in tabs)


def joined(tables: list[Table]) -> Table:
    first = tables[0]
    for other in tables[1:]:
        if list(map(normalise_name, other.columns)) != list(map(normalise_name, first.columns)):
            detail = f"{first.title} and {other.title} have different columns."
            raise InputError("data_fields", detail, "Give one table, or name the files train, val and test.")
    title = first.title + (f" and {len(tables) - 1} more" if tables[1:] else "")
    return replace(first, title=title, rows=lambda: chain.from_iterable(table.rows() for table in tables))
