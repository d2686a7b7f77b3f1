"""Sentences as lists of words with a tag each, in a table with `tokens` and `ner_tags`."""

from collections.abc import Iterator
from itertools import tee
from typing import Any

import numpy as np

from prunery.errors import InputError
from pruning.data.source import NO_LABEL, DecodeContext, Decoded
from pruning.data.tables.cells import Table, is_blank
from pruning.data.tables.columns import Columns
from pruning.data.text.lists import list_in
from pruning.data.text.tokens import TextEncoder, Tokens, text_of


def decode_words(table: Table, columns: Columns, encoder: TextEncoder, context: DecodeContext) -> Decoded | None:
    """None unless a column holds lists of words. A word's tag goes to its first token, and the others have none."""
    given = [columns.named(name) for name in context.options.input_columns or ()]
    named = given or [place for place, name in enumerate(columns.names) if name in ("tokens", "words")]
    sample = list(map(list_in, columns.samples[named[0]])) if named else []
    if not any(sample) or not all(words is not None and all(isinstance(x, str) for x in words) for words in sample):
        return None
    per_token = not encoder.predicts_tokens and any(len(shape) == 3 for shape in context.output_shapes.values())
    if not per_token and not given and columns.named_label(named) is not None:
        return None
    place, label = named[0], _tag_column(columns, named[0], context)
    if label is not None and not per_token:
        context.unread(f"{table.title} has a tag for each word, but the model does not tag tokens.", "Check the model.")
        label = None
    columns.announce([place], label)

    def sentences() -> Iterator[tuple[str, list[str], Any]]:
        for where, cells in table.rows():
            if (words := [] if is_blank(cells[place]) else list_in(cells[place])) is None:
                raise InputError("data_type", f"The input on {where} is not a list of words.", "Correct the row.")
            if words:
                yield where, [text_of(word, where) for word in words], None if label is None else cells[label]

    (ahead, behind), codes, cut = tee(sentences()), dict[str, int](), list[str]()
    stated = dict(enumerate([] if label is None else table.class_names.get(table.columns[label], [])))
    with context.writer(np.int32) as labels:

        def align(row: Tokens) -> None:
            where, words, cell = next(behind)
            if label is None:
                return
            if (tags := list_in(cell)) is None or len(tags) != len(words):
                raise InputError("label_form", f"The words and tags on {where} differ in number.", "Give one each.")
            names = (stated.get(tag, str(tag)) if isinstance(tag, int) else str(tag).strip()[:200] for tag in tags)
            labels.append(_aligned(row, words, [codes.setdefault(name, len(codes)) for name in names]))
            if row.encoding.overflowing:
                cut.append(where)

        feeds = encoder.rows(((" ".join(words),) for _, words, _ in ahead), align)
    if label is None:
        return Decoded(title=table.title, feeds=feeds)
    if cut:
        context.warn(f"{len(cut):,} sentences are scored only up to max_length, the first on {cut[0]}.")
    return Decoded(title=table.title, feeds=feeds, labels=labels.finish(), label_kind="tags", label_names=list(codes))


def _tag_column(columns: Columns, words: int, context: DecodeContext) -> int | None:
    if context.options.ignores_labels:
        return None
    if not context.options.label_column:
        for name in filter(columns.names.__contains__, ("nertags", "tags")):
            return columns.named(name)
    if (label := columns.named_label([words])) is not None:
        return label
    lists = [place for place in columns.besides(words) if list_in(columns.samples[place][0])]
    if lists[1:]:
        context.unread(f"The tags could be in any of {columns.listed(lists)}.", "Set label_column.")
    return lists[0] if len(lists) == 1 else None


def _aligned(tokens: Tokens, words: list[str], tags: list[int]) -> np.ndarray:
    """By characters, because tokenizers that mark spaces tokenise a list of words otherwise than running text."""
    row = np.full(len(tokens.encoding) or 1, NO_LABEL)
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    tagged = set[int]()
    for token, (start, end) in ((at, place) for at, place in enumerate(tokens.offsets) if place):
        word = int(np.searchsorted(ends, end))
        is_space = word > 0 and end == ends[word - 1] + 1
        if not is_space and word not in tagged:
            # Truncating on the left may have taken the word's first token.
            is_remainder = not tagged and start > ends[word] - len(words[word]) and tokens.encoding.overflowing
            row[token] = NO_LABEL if is_remainder else tags[word]
            tagged.add(word)
    return row
