"""Tables of text or of numbers, with or without a column of labels."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from prunery.errors import InputError
from pruning.data.audio.decoding import decode_embedded_sounds
from pruning.data.files import Files
from pruning.data.images.tables import decode_embedded, image_columns
from pruning.data.multi_hot import with_multi_hot
from pruning.data.registry import reader
from pruning.data.sequences.texts import decode_text_table
from pruning.data.shapes import channel_axis, describe_inputs, dtype_name
from pruning.data.source import DecodeContext, Decoded, Feed, SourcesBySplit, listed
from pruning.data.tables.cells import SAMPLE_ROWS, Numbers, Row, Table, as_number, is_blank
from pruning.data.tables.columns import Columns
from pruning.data.tables.labels import read_labels
from pruning.data.tables.opening import tables_by_split
from pruning.data.text.answers import decode_questions
from pruning.data.text.beir import beir_tables
from pruning.data.text.candidates import decode_candidates
from pruning.data.text.chat import decode_chat
from pruning.data.text.pairs import decode_pairs
from pruning.data.text.tokens import TextEncoder, takes_text, text_of
from pruning.data.text.words import decode_words


@reader("table", rank=30)
def read_tables(files: Files, stack: ExitStack) -> SourcesBySplit:
    return {role: TableSource(table) for role, table in (beir_tables(files) or tables_by_split(files)).items()}


@dataclass
class TableSource:
    table: Table

    @property
    def title(self) -> str:
        return self.table.title

    def describe(self) -> dict[str, Any]:
        sample = zip(*(cells[:100] for _, cells in islice(self.table.rows(), SAMPLE_ROWS)), strict=True)
        kinds = ("text" if None in map(as_number, column) else "number" for column in sample)
        fields = {name[:200]: kind for name, kind in zip(self.table.columns, kinds, strict=False)}
        return {"rows": sum(1 for _ in self.table.rows()), "fields": fields}

    def decode(self, context: DecodeContext) -> Decoded:
        if any(map(channel_axis, context.network.signature.inputs.values())) and (images := image_columns(self.table)):
            return decode_embedded(self.table, images, context)
        if decoded_sounds := decode_embedded_sounds(self.table, context):
            return decoded_sounds
        if context.preprocessing.decoding:
            return decode_text_table(self.table, context)
        encoder = TextEncoder(context, self.title) if takes_text(context.network.signature) else None
        if encoder:
            columns = Columns(self.table, context)
            for decode in (decode_candidates, decode_chat, decode_questions, decode_words, decode_pairs):
                if decoded := decode(self.table, columns, encoder, context):
                    return decoded
        return TableSource(with_multi_hot(self.table, context, not encoder))._decode_rows(encoder, context)

    def _decode_rows(self, encoder: TextEncoder | None, context: DecodeContext) -> Decoded:
        columns, empty = Columns(self.table, context), list[str]()
        inputs = [columns.named(name) for name in context.options.input_columns or ()]
        label = columns.named_label(inputs)
        inputs = inputs or (columns.texts(label) if encoder else columns.features(label))
        if encoder and encoder.predicts_tokens and not context.options.label_column:
            label = None
        elif label is None:
            label = columns.leftover_label(inputs)
        columns.announce(inputs, label)

        def rows() -> Iterator[Row]:
            empty.clear()
            for where, cells in self.table.rows():
                if all(is_blank(cells[place]) for place in inputs):
                    empty.append(where)
                else:
                    yield where, cells

        numbers = Numbers(self.table, context.options.decimal)
        feeds = _texts(rows(), inputs, encoder) if encoder else [self._features(rows(), inputs, numbers, context)]
        if not feeds[0].column.rows:
            raise InputError("data_empty", f"Every input in {self.title} is blank.", "Check input_columns.")
        decoded = Decoded(title=self.title, feeds=feeds)
        if label is not None and (labels := read_labels(self.table, rows, label, numbers, context)):
            values, decoded.label_names = labels
            decoded.labels = context.write(values, np.int64 if decoded.label_names else np.float32)
        numbers.check()
        if empty:
            context.warn(f"{len(empty):,} rows have no input and were left out, the first on {empty[0]}.")
        return decoded

    def _features(self, rows: Iterator[Row], inputs: list[int], numbers: Numbers, context: DecodeContext) -> Feed:
        signature, names = context.network.signature, [self.table.columns[place] for place in inputs]
        info = next(iter(signature.inputs.values()))
        if len(signature.inputs) > 1 or info.shape[1:] != (len(inputs),) or not info.dtype.is_floating_point:
            has = f"{self.title} has {len(inputs)} input columns ({listed(names)})"
            detail = f"{has}, but the model takes {describe_inputs(signature)}."
            raise InputError("data_shape", detail, "Set label_column and input_columns, or give an .npz.")
        # The other splits must give the same features in the same order, however their files arrange them.
        context.options = context.options.model_copy(update={"input_columns": names})
        values = (np.array([numbers.read(cells[place], place, where) for place in inputs]) for where, cells in rows)
        return Feed(kind="values", column=context.write(values, np.float32), dtype=dtype_name(info))


def _texts(rows: Iterator[Row], inputs: list[int], encoder: TextEncoder) -> list[Feed]:
    if len(inputs) > 2:
        detail = f"The model takes one text or a pair, but input_columns names {len(inputs)}."
        raise InputError("data_fields", detail, "Name one or two columns.")
    return encoder.rows(tuple(text_of(cells[place], where) for place in inputs) for where, cells in rows)
