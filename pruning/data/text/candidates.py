"""Queries with candidates to rank: a table in one of the usual layouts, or BEIR's folder."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from prunery.errors import InputError
from pruning.data.source import NO_LABEL, DecodeContext, Decoded
from pruning.data.tables.cells import Table, as_number, is_blank
from pruning.data.tables.columns import LABEL_NAMES, Columns
from pruning.data.text.pairs import embeds
from pruning.data.text.tokens import TextEncoder, text_of

HARD_CANDIDATES = 20
"""For a query that comes with relevant texts alone: so many others are taken from the rest of the table."""
_QUERIES = ("query", "question", "anchor")
_POSITIVES, _NEGATIVES = ("positive", "positives", "pos"), ("negative", "negatives", "neg")
_LISTS = ("candidates", "passages", "documents", "docs")
_TEXTS = ("passage", "document", "candidate", "context", "text", "answer")
_RELEVANCES = ("relevance", "relevances", "scores", *LABEL_NAMES)
_LEAST_CANDIDATES = 3
"""On average, for rows of a query and one text to be taken for a ranking unasked."""


def decode_candidates(table: Table, columns: Columns, encoder: TextEncoder, context: DecodeContext) -> Decoded | None:
    """A cross-encoder gets a row for each pair. An embedder gets one for the query, and one for each candidate."""
    is_asked, is_embedder = (context.options.task or "").startswith("ranking"), embeds(context)
    if not is_asked and (context.options.task or not (is_embedder or context.class_count == 1)):
        return None
    queries = _read(table, columns, context, is_asked, is_embedder)
    if not queries and is_asked:
        detail = f"{table.title} holds no queries with candidates."
        remedy = "Give the columns query and candidates, with labels if you have them; or query, positive and negative."
        raise InputError("data_fields", detail, remedy)
    if not queries:
        return None
    if all(min(own.values()) > 0 for own in queries.values()) and not _has_grades(queries):
        queries = with_hard_candidates(queries, sorted({text for own in queries.values() for text in own}))
    rows: list[tuple[tuple[str, ...], list[float]]] = []
    for number, (query, own) in enumerate(queries.items()):
        rows += [((query,), [number, 0, -1])] * is_embedder
        # Ties are broken by this order, which must say nothing about relevance.
        for place, text in enumerate(sorted(own, key=lambda text: hashlib.sha256(text.encode()).digest())):
            relevance = NO_LABEL if context.options.task == "ranking-agreement" else own[text]
            rows.append(((text,) if is_embedder else (query, text), [number, relevance, place]))
    context.say(f"{table.title}: {len(queries):,} queries with {sum(map(len, queries.values())):,} candidates")
    return Decoded(
        title=table.title,
        feeds=encoder.rows(texts for texts, _ in rows),
        labels=context.write((np.array(label) for _, label in rows), np.float32),
        label_kind="ranks",
        groups=context.write((np.array(label[0]) for _, label in rows), np.int64),
    )


def with_hard_candidates(queries: dict[str, dict[str, float]], corpus: list[str]) -> dict[str, dict[str, float]]:
    """The texts that share most words with each query, by TF-IDF, are added as irrelevant."""
    # Letters serve where words have no spaces between them.
    vectoriser = TfidfVectorizer(sublinear_tf=True, token_pattern=r"[\u0e00-\u0eff\u3040-\u9fff]|\w+")
    vectors, found = vectoriser.fit_transform(corpus).T.tocsr(), {}
    for (query, own), asked in zip(queries.items(), vectoriser.transform(queries), strict=True):
        nearest = np.argsort(-(asked @ vectors).toarray()[0], kind="stable")[: HARD_CANDIDATES + len(own)]
        others = [corpus[at] for at in nearest if corpus[at] not in own][:HARD_CANDIDATES]
        found[query] = own | dict.fromkeys(others, 0)
    return found


def _has_grades(queries: dict[str, dict[str, float]]) -> bool:
    return any(len(set(own.values())) > 1 for own in queries.values())


def _read(
    table: Table, columns: Columns, context: DecodeContext, is_asked: bool, is_embedder: bool
) -> dict[str, dict[str, float]]:
    """By query, each text's relevance. Empty unless the table is asked to be, or can only be, a ranking."""

    def column(names: tuple[str, ...]) -> int | None:
        return next((columns.names.index(name) for name in names if name in columns.names), None)

    given, options = [columns.named(name) for name in context.options.input_columns or ()], context.options
    query, listed = given[0] if given else column(_QUERIES), given[1] if given[1:] else column(_LISTS + _TEXTS)
    positive, negative = column(_POSITIVES), column(_NEGATIVES)
    label = columns.named(options.label_column) if options.label_column else column(_RELEVANCES)
    if query is None or (listed is None and positive is None):
        return {}
    has_lists = any(
        isinstance(cell, list) for at in (listed, positive, negative) if at is not None for cell in columns.samples[at]
    )
    if not (is_asked or has_lists) and (is_embedder or columns.names[query] != "query"):
        return {}

    def candidates(where: str, cells: Any) -> Iterator[tuple[Any, Any]]:
        if positive is not None and not given:
            yield from ((text, 1) for text in _as_list(cells[positive]))
            yield from ((text, 0) for text in _as_list(None if negative is None else cells[negative]))
            return
        # A lone text with no label is the query's answer, and a list with none is for the dense model to order.
        texts, usual = _as_list(cells[listed]), NO_LABEL if isinstance(cells[listed], list) or repeats else 1
        labels = [usual] * len(texts) if label is None else _as_list(cells[label])
        if len(labels) != len(texts):
            detail = f"There are {len(texts)} candidates and {len(labels)} labels on {where}."
            raise InputError("data_fields", detail, "Give a relevance for each candidate.")
        yield from zip(texts, labels, strict=True)

    asked = [cells[query] for _, cells in table.rows()]
    repeats, found = len(asked) >= _LEAST_CANDIDATES * len(set(map(str, asked))), dict[str, dict[str, float]]()
    if not (is_asked or has_lists or repeats or positive is not None):
        return {}
    for where, cells in table.rows():
        for text, relevance in candidates(where, cells):
            number = as_number(int(relevance) if isinstance(relevance, bool) else relevance)
            if number is None or (number < 0 and label is not None):
                detail = f"The relevance on {where} is {str(relevance)[:40]!r}."
                raise InputError("data_type", detail, "Give 0 for an irrelevant text, and more for a relevant one.")
            found.setdefault(text_of(cells[query], where), {})[text_of(text, where)] = number
    return found


def _as_list(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [] if is_blank(cell) else [cell]
