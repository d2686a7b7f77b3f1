"""Tables whose rows are typed records: JSON Lines, a JSON list, Parquet and Arrow."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from prunery.errors import InputError
from pruning.data.files import ALWAYS_ALLOWED_BYTES, MAX_EXPANSION, Files, rejecting_corrupt
from pruning.data.tables.cells import MAX_COLUMNS, Row, Table, too_wide
from pruning.data.text.lines import lines_of, read_text, text_encoding

_MAX_JSON_BYTES = 256 * 2**20
_MAX_CELLS = 10**9
_MAX_BLANK_CELLS = 10**7
"""Or a hundred for each filled one. Records with keys of their own make a table that grows with their square."""
_ONE_OBJECT_A_LINE = 'Write one object on each line, such as {"text": "...", "label": 1}.'


def read_json(files: Files, name: str) -> Table:
    title, encoding = files.title_of(name), text_encoding(files, name)
    opening = next((line.strip() for line in lines_of(files, name, encoding, whole=False) if line.strip()), "")

    def parse(text: str, where: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(
                "data_unreadable", f"The JSON in {where} is not valid: {error}.", _ONE_OBJECT_A_LINE
            ) from error

    def values() -> Iterator[tuple[str, Any]]:
        if opening.startswith("["):
            listed = parse(read_text(files, name, _MAX_JSON_BYTES), title)
            yield from ((f"item {number} of {title}", value) for number, value in enumerate(listed, 1))
            return
        for number, line in enumerate(lines_of(files, name, encoding), 1):
            if line.strip():
                yield (where := f"line {number} of {title}"), parse(line, where)

    def objects() -> Iterator[tuple[str, dict[str, Any]]]:
        for where, value in values():
            if not isinstance(value, dict | str):
                raise InputError("table_shape", f"There is no JSON object in {where}.", _ONE_OBJECT_A_LINE)
            yield where, value if isinstance(value, dict) else {"text": value}

    keys = _keys_of((record for _, record in objects()), title)

    def rows() -> Iterator[Row]:
        return ((where, [_encodable(record.get(key)) for key in keys]) for where, record in objects())

    return Table(title, list(map(_encodable, keys)), rows)


def _keys_of(records: Iterable[dict[str, Any]], title: str) -> list[str]:
    keys, filled = dict[str, None](), 0
    for count, record in enumerate(records, 1):
        if len(record) > MAX_COLUMNS:
            raise too_wide(title)
        keys |= dict.fromkeys(record)
        filled += len(record)
        if len(keys) > MAX_COLUMNS or count * len(keys) - filled > max(_MAX_BLANK_CELLS, 100 * filled):
            detail = f"The first {count:,} records of {title} have {len(keys):,} different keys."
            raise InputError("data_too_large", detail, "Give every record the same keys.")
    return list(keys)


def read_parquet(files: Files, name: str) -> Table:
    title, path = files.title_of(name), files.on_disk(name)
    with rejecting_corrupt(title, pyarrow.ArrowException), _open_parquet(path, title) as file:
        schema, metadata = file.schema_arrow, file.metadata
        size = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
    allowed = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * path.stat().st_size)
    if size > allowed or metadata.num_rows * len(schema) > _MAX_CELLS:
        detail = f"{title} expands to {metadata.num_rows:,} rows and {size / 1e9:.1f} GB."
        raise InputError("data_too_large", detail, "Give fewer samples: a few thousand are enough.")
    return _arrow_table(title, schema, lambda: pyarrow.parquet.ParquetFile(path).iter_batches(256))


def _open_parquet(path: Path, title: str) -> pyarrow.parquet.ParquetFile:
    try:
        # The schema is a list of the columns and their root, whose length is checked before it is read.
        return pyarrow.parquet.ParquetFile(path, thrift_container_size_limit=MAX_COLUMNS + 1)
    except OSError as error:
        if "Exceeded size limit" in str(error):
            raise too_wide(title) from error
        raise


def read_arrow(files: Files, name: str) -> Table:
    """An Arrow stream, as Hugging Face's `save_to_disk` writes it."""
    title, path = files.title_of(name), files.on_disk(name)
    with rejecting_corrupt(title, pyarrow.ArrowException):
        return _arrow_table(title, pyarrow.ipc.open_stream(path).schema, lambda: pyarrow.ipc.open_stream(path))


def _arrow_table(title: str, schema: pyarrow.Schema, blocks: Callable[[], Iterable[pyarrow.RecordBatch]]) -> Table:
    def cells(block: pyarrow.RecordBatch) -> Iterator[tuple[Any, ...]]:
        block.validate(full=True)
        return zip(*(column.to_pylist() for column in block.columns), strict=True)

    def rows() -> Iterator[Row]:
        with rejecting_corrupt(title, pyarrow.ArrowException, OverflowError):
            for number, row in enumerate(chain.from_iterable(map(cells, blocks())), 1):
                yield f"row {number} of {title}", row

    if len(schema) > MAX_COLUMNS:
        raise too_wide(title)
    names = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            names[column] = [_encodable(str(name)) for name in feature.get("feature", feature).get("names", ())]
    return Table(title, schema.names, rows, class_names=names)


def _encodable(value: Any) -> Any:
    """JSON can spell half a surrogate pair, which tokenizers and databases refuse."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
