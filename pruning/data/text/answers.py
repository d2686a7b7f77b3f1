"""Questions about a passage, in a table with `question`, `context` and `answers`."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import tee
from typing import Any, Self

import numpy as np

from prunery.errors import InputError
from pruning.data.outputs import span_outputs
from pruning.data.source import DecodeContext, Decoded
from pruning.data.tables.cells import Table, is_blank
from pruning.data.tables.columns import Columns
from pruning.data.text.lists import list_in
from pruning.data.text.tokens import TextEncoder, Tokens, text_of

_ANSWER_NAMES = ("answers", "answer", "answerstext", "answertext")


@dataclass(frozen=True)
class Passage:
    """What it takes to score an answer. It is stored as the bytes of its JSON, in the place of a label."""

    text: str
    first: int
    """The passage's first token in the row, without the padding."""
    offsets: list[tuple[int, int]]
    """Where each of its tokens is in `text`."""
    answers: list[str]

    def as_row(self) -> np.ndarray:
        return np.frombuffer(json.dumps(vars(self), separators=(",", ":")).encode("ascii"), np.int8)

    @classmethod
    def from_row(cls, row: np.ndarray) -> Self:
        return cls(**json.loads(row[row >= 0].tobytes()))


def decode_questions(table: Table, columns: Columns, encoder: TextEncoder, context: DecodeContext) -> Decoded | None:
    """None unless the model points at a span, and the table has questions and contexts."""
    options = context.options
    names = options.input_columns or [name for name in ("question", "context", "passage") if name in columns.names]
    if len(names) != 2 or not span_outputs(context.output_shapes):
        return None
    inputs = [columns.named(name) for name in names]
    answers = options.label_column or next(filter(columns.names.__contains__, _ANSWER_NAMES), None)
    label = columns.named(answers) if answers else columns.leftover_label(inputs)
    if label is not None and (options.ignores_labels or not any(map(_has_answer, columns.samples[label]))):
        label = None
    columns.announce(inputs, label)
    # transformers trains a model that pads on the left, such as XLNet, with the passage before the question.
    inputs, passage = (inputs[::-1], 0) if encoder.pads_left else (inputs, 1)

    def texts(where: str, cells: Sequence[Any]) -> tuple[str, ...]:
        if any(is_blank(cells[place]) for place in inputs):
            raise InputError("data_empty", f"The question or context is missing on {where}.", "Remove the row.")
        return tuple(text_of(cells[place], where) for place in inputs)

    (ahead, behind), cut = tee(table.rows()), list[str]()
    with context.writer(np.int8) as labels, context.writer(np.uint32) as passages:

        def keep(row: Tokens) -> None:
            where, cells = next(behind)
            text, places = texts(where, cells)[passage], zip(row.encoding.sequence_ids, row.offsets, strict=True)
            tokens = {at: place for at, (part, place) in enumerate(places) if part == passage and place}
            passages.append(np.array(zlib.crc32(text.encode())))
            if row.encoding.overflowing:
                cut.append(where)
            if label is not None:
                offsets = list(tokens.values())
                seen = text[: offsets[-1][1]] if offsets else ""
                labels.append(Passage(seen, min(tokens, default=0), offsets, _answers(cells[label], where)).as_row())

        feeds = encoder.rows((texts(*row) for row in ahead), keep)
    if cut:
        context.warn(
            f"{len(cut):,} contexts were cut at max_length, the first on {cut[0]}. Answers in the rest are missed."
        )
    stored = None if label is None else labels.finish()
    return Decoded(title=table.title, feeds=feeds, labels=stored, label_kind="answers", groups=passages.finish())


def _has_answer(cell: Any) -> bool:
    return list_in(cell, "text") != []


def _answers(cell: Any, where: str) -> list[str]:
    """From SQuAD's list of objects, Hugging Face's object of lists, a list of texts, or one text."""
    # A plain answer may be a reference such as [12].
    listed = list_in(cell, "text")
    if listed is None or (isinstance(cell, str) and not all(isinstance(each, str) for each in listed)):
        listed = [cell]
    if any(isinstance(each, list | dict | bytes) for each in listed):
        remedy = 'Give the answer as text, or as {"text": ["an answer", "another"]}.'
        raise InputError("label_form", f"The answers on {where} cannot be read.", remedy)
    return [str(answer) for answer in listed if not is_blank(answer)]
