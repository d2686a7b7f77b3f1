"""Pairs of texts for a model that embeds each text on its own."""

import numpy as np

from prunery.errors import InputError
from pruning.data.outputs import is_embedding_width, named_embedding, row_width
from pruning.data.source import DecodeContext, Decoded
from pruning.data.tables.cells import Numbers, Table, is_blank, is_number
from pruning.data.tables.columns import Columns
from pruning.data.text.tokens import TextEncoder, text_of


def decode_pairs(table: Table, columns: Columns, encoder: TextEncoder, context: DecodeContext) -> Decoded | None:
    """None unless the model embeds and a row has several texts. Each becomes a row, with its pair and score."""
    options = context.options
    if not embeds(context):
        return None
    inputs = [columns.named(name) for name in options.input_columns or ()]
    label = columns.named_label(inputs)
    if len(inputs := inputs or columns.texts(label, most=3)) < 2:
        return None
    if options.ignores_labels:
        label = None
    elif label is None:
        label = columns.leftover_label(inputs)
    if label is not None and (len(inputs) > 2 or not any(map(is_number, columns.samples[label]))):
        if columns.samples[label]:
            detail = f"The labels {columns.listed([label])} of {table.title} are not scores of a pair of texts."
            context.unread(detail, "Give two texts and a number that grows with their similarity.")
        label = None
    columns.announce(inputs, label)
    for where, cells in table.rows():
        if any(is_blank(cells[place]) for place in inputs):
            raise InputError("data_empty", f"A text is missing on {where}.", "Fill it in, or remove the row.")
    feeds = encoder.rows((text_of(cells[place], where),) for where, cells in table.rows() for place in inputs)
    if label is None:
        return Decoded(title=table.title, feeds=feeds)
    numbers = Numbers(table, options.decimal)
    scores = (numbers.read(cells[label], label, where) for where, cells in table.rows())
    labels = context.write((np.array([pair, score]) for pair, score in enumerate(scores) for _ in inputs), np.float32)
    numbers.check()
    return Decoded(title=table.title, feeds=feeds, labels=labels, label_kind="pairs", rows_per_sample=2)


def embeds(context: DecodeContext) -> bool:
    """Any other model takes a pair as one sequence."""
    shapes, options = context.output_shapes, context.options
    if options.task and not options.ignores_labels and not options.task.startswith("ranking"):
        return options.task in ("embedding", "similarity", "old-index")
    if "logits" in shapes or context.preprocessing.labels:
        return False
    width = row_width(next(iter(shapes.values())))
    return bool(named_embedding(shapes) or (len(shapes) == 1 and width and is_embedding_width(width)))
