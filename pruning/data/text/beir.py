"""BEIR's layout: corpus.jsonl, queries.jsonl, and a file of judgements for each split in qrels/."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import PurePosixPath
from typing import Any

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.source import Role, role_of_file
from pruning.data.tables.cells import Row, Table, as_number
from pruning.data.tables.delimited import read_delimited
from pruning.data.tables.records import read_json
from pruning.data.text.candidates import with_hard_candidates


def beir_tables(files: Files) -> dict[Role | None, Table]:
    """Empty for any other files. Each table has a row for each query, with its candidates and their labels."""
    paths = {PurePosixPath(name).name: name for name in files.names}
    judgements = [name for name in files.with_suffix(".tsv") if PurePosixPath(name).parent.name == "qrels"]
    if not judgements or not {"corpus.jsonl", "queries.jsonl"} <= paths.keys():
        return {}
    texts = cache(lambda name: _texts(read_json(files, paths[name])))

    @cache
    def queries(name: str) -> dict[str, dict[str, float]]:
        corpus, asked, found = texts("corpus.jsonl"), texts("queries.jsonl"), defaultdict[str, dict[str, float]](dict)
        for where, (query, document, *_, score) in read_delimited(files, name).rows():
            if str(query) not in asked or str(document) not in corpus:
                detail = f"The query {query!r} or the document {document!r} on {where} is not in the folder."
                raise InputError("data_fields", detail, "Give the corpus and the queries that the judgements are for.")
            found[asked[str(query)]][corpus[str(document)]] = max(as_number(score) or 0, 0)
        return with_hard_candidates(found, list(dict.fromkeys(corpus.values())))

    def rows(name: str) -> Iterator[Row]:
        for number, (query, own) in enumerate(queries(name).items(), 1):
            yield f"query {number} of {files.title_of(name)}", [query, list(own), list(own.values())]

    columns = ["query", "candidates", "labels"]
    return {
        role_of_file(PurePosixPath(name).name): Table(files.title_of(name), columns, partial(rows, name))
        for name in judgements
    }


def _texts(table: Table) -> dict[str, str]:
    if not {"_id", "text"} <= set(table.columns):
        raise InputError("data_fields", f"{table.title} lacks the key _id or text.", "Save it in BEIR's layout.")
    records: Iterator[dict[str, Any]] = (dict(zip(table.columns, cells, strict=True)) for _, cells in table.rows())
    return {str(each["_id"]): f"{each.get('title') or ''} {each['text']}".strip() for each in records}
