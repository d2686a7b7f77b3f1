"""A table of clips, as a speech model's features and targets, or as the waveforms that any other model takes."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from prunery.errors import InputError
from pruning.data.audio.sounds import Sound, embedded_sound, holds_sound
from pruning.data.preprocessing import DECODER_INPUT
from pruning.data.sequences.columns import TRANSCRIPT_NAMES, target_column, text_in
from pruning.data.sequences.targets import rows_to_write, with_targets
from pruning.data.shapes import describe_inputs, dtype_name
from pruning.data.source import DecodeContext, Decoded, Feed
from pruning.data.tables.cells import Numbers, Table
from pruning.data.tables.columns import Columns
from pruning.data.tables.labels import read_labels
from pruning.origin.features import FeatureExtractor
from pruning.origin.record import origin_of

Load = Callable[[Any, str, float], Sound]
"""From a cell, its place for messages, and the most seconds to read."""
_LONGEST_SECONDS = 30
"""For a model that takes any length."""
_POSITIONS_OF_A_CLIP = 300
"""About how many times a speech model uses each of its weights on one clip."""


def decode_embedded_sounds(table: Table, context: DecodeContext) -> Decoded | None:
    """None if the table holds no sounds."""
    if not (places := [at for at, cell in enumerate(table.first_cells()) if holds_sound(cell)]):
        return None
    named = [table.columns.index(name) for name in context.options.input_columns or () if name in table.columns]
    return decode_sounds(table, (named or places)[0], embedded_sound, context)


def decode_sounds(table: Table, column: int, load: Load, context: DecodeContext) -> Decoded:
    def without_sounds() -> Iterator[tuple[str, list[Any]]]:
        return ((where, ["clip" if holds_sound(cell) else cell for cell in cells]) for where, cells in table.rows())

    labels = replace(table, rows=without_sounds)
    decode = _speech if context.preprocessing.decoding and context.preprocessing.sampling_rate else _waveforms
    return decode(table, Columns(labels, context), column, load, context)


def _speech(table: Table, columns: Columns, column: int, load: Load, context: DecodeContext) -> Decoded:
    if (origin := origin_of(context.network.extras)) is None:
        detail = "This model.pt2 does not carry the feature extractor that its audio needs."
        raise InputError("data_format", detail, "Give the result's pretrained/ folder as the model.")
    extractor = FeatureExtractor.of(origin)
    seconds = extractor.window / extractor.sampling_rate if extractor.window else _LONGEST_SECONDS
    target = target_column(table, columns, column, TRANSCRIPT_NAMES, context)
    texts = [target is not None and text_in(cells[target], where) for where, cells in table.rows()]
    columns.announce([column], target if any(texts) else None)
    references: list[str] | None = [] if any(texts) else None
    wanted: Container[int] = {at for at, text in enumerate(texts) if text}
    if references is None:
        wanted = rows_to_write(len(texts), _POSITIONS_OF_A_CLIP, table.title, context)
    elif not all(texts):
        context.warn(f"{texts.count(''):,} clips in {table.title} have no transcript and were left out.")

    inputs = {name: info for name, info in context.network.signature.inputs.items() if name != DECODER_INPUT}
    # A clip that is padded to the model's window ends in frames that are all alike, and only the first is stored.
    padded, too_long = {name for name, info in inputs.items() if isinstance(info.shape[-1], int)}, 0
    with ExitStack() as stack:
        writers = {name: stack.enter_context(context.writer(np.dtype(dtype_name(inputs[name])))) for name in inputs}
        for at, (where, cells) in enumerate(table.rows()):
            if at not in wanted:
                continue
            sound = load(cells[column], where, seconds)
            too_long += not sound.is_whole
            if references is not None and not sound.is_whole:
                continue
            features = extractor(sound.at(extractor.sampling_rate))
            for name, writer in writers.items():
                writer.append(_without_repeats(features[name]) if name in padded else features[name])
            if references is not None:
                references.append(str(texts[at]))
    if too_long:
        fate = "were cut to that" if references is None else "were left out, since part of their text would be unheard"
        context.warn(f"{too_long:,} clips in {table.title} are longer than {seconds:g} s and {fate}.")
    if references == []:
        detail = f"Every clip in {table.title} is longer than the {seconds:g} s that the model hears at once."
        raise InputError("data_shape", detail, "Split the clips and their transcripts, or set the task to agreement.")
    feeds = [
        Feed(
            kind="frames" if name in padded else "values",
            column=writers[name].finish(),
            dtype=dtype_name(info),
            least=info.sizes[-1] if name in padded else 0,
        )
        for name, info in inputs.items()
    ]
    return with_targets(table.title, feeds, references, context)


def _without_repeats(frames: np.ndarray) -> np.ndarray:
    differs = (frames != frames[..., -1:]).reshape(-1, frames.shape[-1]).any(0)
    return frames[..., : np.flatnonzero(differs).max(initial=-1) + 2]


def _waveforms(table: Table, columns: Columns, column: int, load: Load, context: DecodeContext) -> Decoded:
    signature = context.network.signature
    info, *others = signature.inputs.values()
    if others or not info.dtype.is_floating_point or len(info.shape) < 2 or info.shape[1:-1] not in ((), (1,)):
        detail = f"{table.title} holds sound, but the model takes {describe_inputs(signature)}."
        remedy = "Export it with its feature extraction, so that it takes a mono waveform, or give features as an .npz."
        raise InputError("data_format", detail, remedy)
    label = None if context.options.ignores_labels else columns.named_label([column])
    if label is None and [columns.names[at] for at in columns.besides(column)] == ["folder"]:
        label = None if context.options.ignores_labels else columns.besides(column)[0]
    elif label is None:
        label = columns.leftover_label([column])
    if label is None and (texts := [at for at in columns.besides(column) if columns.names[at] in TRANSCRIPT_NAMES]):
        detail = f"{table.title} has transcripts in {columns.listed(texts)}, but the model carries no alphabet."
        context.unread(detail, "Give an .npz of the waveforms and their letters' class numbers.")
    columns.announce([column], label)
    if (rate := context.preprocessing.sampling_rate) is None:
        rate = _common_rate(table, column, load)
        context.preprocessing = context.preprocessing.model_copy(update={"sampling_rate": rate})
        context.warn(f"The model states no sampling rate, so that of the clips was taken: {rate:,} Hz.")
    length = info.shape[-1] if isinstance(info.shape[-1], int) else None
    # Half a sample more, so that rounding cannot make a clip of just the right length look too long.
    seconds, too_long = (length + 0.5) / rate if length else _LONGEST_SECONDS, 0
    with context.writer(np.float32) as writer:
        for where, cells in table.rows():
            sound = load(cells[column], where, seconds)
            samples, too_long = sound.at(rate)[:length], too_long + (not sound.is_whole)
            writer.append(np.pad(samples, (0, (length or len(samples)) - len(samples))).reshape(*info.sizes[1:-1], -1))
    if too_long:
        context.warn(f"{too_long:,} clips in {table.title} are longer than {seconds:.3g} s and were cut to that.")
    decoded = Decoded(title=table.title, feeds=[Feed(kind="values", column=writer.finish(), dtype=dtype_name(info))])
    numbers = Numbers(table, context.options.decimal)
    if label is not None and (labels := read_labels(table, table.rows, label, numbers, context)):
        values, decoded.label_names = labels
        decoded.labels = context.write(values, np.int64 if decoded.label_names else np.float32)
    numbers.check()
    return decoded


def _common_rate(table: Table, column: int, load: Load) -> int:
    rates = {load(cells[column], where, 0.01).rate for where, cells in table.rows()}
    if len(rates) > 1:
        detail = (
            f"The model states no sampling rate, and {table.title} has clips of {min(rates):,} to {max(rates):,} Hz."
        )
        remedy = "Export the model with its sampling_rate in preprocessing.json, or save every clip at that rate."
        raise InputError("data_ambiguous", detail, remedy)
    return rates.pop()
