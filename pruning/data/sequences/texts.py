"""Texts to translate, summarise or answer, with or without what should be written."""

from collections.abc import Callable, Iterator

from prunery.errors import InputError
from pruning.data.sequences.columns import (
    SOURCE_NAMES,
    TARGET_NAMES,
    first_named,
    flattened,
    target_column,
    text_columns,
    text_in,
)
from pruning.data.sequences.targets import rows_to_write, with_targets
from pruning.data.source import DecodeContext, Decoded
from pruning.data.tables.cells import Table
from pruning.data.tables.columns import Columns
from pruning.data.text.spacing import split_words
from pruning.data.text.tokens import TextEncoder


def decode_text_table(table: Table, context: DecodeContext) -> Decoded:
    if context.preprocessing.sampling_rate:
        remedy = "Give a folder that holds the table and the sound files, or a table with the sounds inside."
        raise InputError("data_format", f"{table.title} holds no sound, which the model takes.", remedy)
    table = flattened(table)
    columns = Columns(table, context)
    source = _source_column(table, columns, context)
    target = target_column(table, columns, source, TARGET_NAMES, context)
    columns.announce([source], target)
    # The other splits must go in the same direction, however their files arrange the columns.
    context.options = context.options.model_copy(update={"input_columns": [table.columns[source]]})

    labelled = target is not None and any(text_in(cells[target], where) for where, cells in table.rows())
    needed = [source, target] if labelled and target is not None else [source]
    incomplete = {where: None for where, cells in table.rows() if not all(text_in(cells[at], where) for at in needed)}
    if incomplete:
        context.warn(f"{len(incomplete):,} rows lack a text and were left out, the first on {next(iter(incomplete))}.")

    def texts(place: int) -> Iterator[str]:
        return (text_in(cells[place], where) for where, cells in table.rows() if where not in incomplete)

    return decode_texts(table.title, lambda: texts(source), list(texts(needed[1])) if labelled else None, context)


def decode_texts(
    title: str, sources: Callable[[], Iterator[str]], references: list[str] | None, context: DecodeContext
) -> Decoded:
    if not (count := sum(1 for _ in sources())):
        raise InputError("data_empty", f"{title} holds no text.", "Check input_columns, or save the file again.")
    # A prefix is a word of its own, though a shell or YAML may have stripped its space.
    prefix = f"{context.options.prefix.rstrip()} " if context.options.prefix else ""
    texts = sources()
    if references is None:
        tokens = sum(len(split_words(text)) for text in sources()) * 1.5 / count
        kept = rows_to_write(count, tokens, title, context)
        texts = (text for at, text in enumerate(texts) if at in kept)
    feeds = TextEncoder(context, title).rows((prefix + text,) for text in texts)
    return with_targets(title, feeds, references, context)


def _source_column(table: Table, columns: Columns, context: DecodeContext) -> int:
    options = context.options
    if options.input_columns:
        if len(options.input_columns) > 1:
            detail = f"The model reads one text, but input_columns names {len(options.input_columns)}."
            raise InputError("data_fields", detail, "Name the source there, and the text to write in label_column.")
        return columns.named(options.input_columns[0])
    texts = text_columns(columns, columns.named(options.label_column) if options.label_column else None)
    if (named := first_named(columns, SOURCE_NAMES, texts)) is not None:
        return named
    free = [place for place in texts if columns.names[place] not in TARGET_NAMES] or texts
    # The keys of a record, such as de and en, have no order.
    is_pair = len(texts) == 2 and "." not in table.columns[texts[0]]
    if len(free) != 1 and not is_pair:
        detail = f"There is no telling which column of {table.title} the model should read."
        remedy = f"Set input_columns to one of {columns.listed(texts or columns.besides())}, and label_column."
        raise InputError("data_ambiguous", detail, remedy)
    return free[0]
