"""The decoder's input for each row: its reference text, or else what the dense model writes."""

from collections.abc import Container, Iterable, Iterator
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from prunery.errors import InputError
from pruning.data.dataset import Dataset
from pruning.data.preprocessing import DECODER_INPUT, Decoding
from pruning.data.source import DecodeContext, Decoded, Feed
from pruning.data.text.tokens import load_tokenizer
from pruning.graph.network import Dynamic
from pruning.origin.generating import generate, library_model
from pruning.origin.record import origin_of
from pruning.resources import yield_resources

_ROWS_AT_ONCE = 8
_WRITING_MACS, _LEAST_WRITTEN_ROWS = 1.5e12, 100
"""What writing one file's targets may take, which is about a minute on a CPU. More would come out of the search."""
_CHARACTERS_PER_TOKEN = 100


def rows_to_write(count: int, source_length: float, title: str, context: DecodeContext) -> Container[int]:
    """Of rows without references, those that the dense model will write one for."""
    most = max(_LEAST_WRITTEN_ROWS, int(_WRITING_MACS / (context.network.count_parameters() * source_length)))
    if count <= most:
        return range(count)
    context.warn(f"{most:,} of the {count:,} samples in {title} were used: without labels, each has to be generated.")
    return set(np.linspace(0, count - 1, most).round().astype(int).tolist())


def with_targets(title: str, feeds: list[Feed], references: list[str] | None, context: DecodeContext) -> Decoded:
    """`feeds` are the encoder's. The labels are the references in UTF-8, since a tokenizer may lose characters."""
    decoding, signature = _decoding(context), context.network.signature
    name, info = list(signature.inputs.items())[-1]
    if name != DECODER_INPUT or signature.fixed_batch or not isinstance(info.shape[1], Dynamic):
        detail = "The model could not be exported for every batch size and length of text, so it cannot generate."
        raise InputError("model_unsupported", detail, "Export its encoder alone with prunery.export, and prune that.")
    sources = Dataset(context.folder, Decoded(title=title, feeds=feeds), np.arange(feeds[0].column.rows), None)
    rows: Iterable[list[int]]
    if references is None:
        context.say(f"{title}: the dense model writes the targets of {len(sources):,} samples")
        rows = _written(sources, decoding, context)
    else:
        rows = _referenced(sources, references, title, decoding, context)
    column = context.write((np.array(row[: decoding.max_length - 1]) for row in rows), np.int32)
    # An export may take no fewer than two tokens.
    decoder = Feed(kind="tokens", column=column, dtype="int64", fill=decoding.end[0], least=2)
    decoded = Decoded(title=title, feeds=[*feeds, decoder])
    if references is not None:
        decoded.labels = context.write((np.frombuffer(text.encode(), np.uint8) for text in references), np.int16)
        decoded.label_kind = "text"
    return decoded


def _decoding(context: DecodeContext) -> Decoding:
    decoding, asked = context.preprocessing.decoding, context.options.max_length
    assert decoding is not None
    if asked:
        longest = max(min(asked, decoding.positions or asked), len(decoding.opening) + 1)
        decoding = decoding.model_copy(update={"max_length": longest})
        context.preprocessing = context.preprocessing.model_copy(update={"decoding": decoding})
    return decoding


def _referenced(
    sources: Dataset, references: list[str], title: str, decoding: Decoding, context: DecodeContext
) -> Iterator[list[int]]:
    tokenizer = load_tokenizer(context, title)
    # A speech model's opening names the language, which takes a pass to find. Most data has only one.
    spread = np.unique(np.linspace(0, len(sources) - 1, _ROWS_AT_ONCE).astype(int))
    usual = _openings(sources.batch(spread).inputs, decoding, context).unique(dim=0).tolist()
    for rows in _chunks(np.arange(len(sources))):
        inputs = None if len(usual) == 1 else sources.batch(rows).inputs
        openings = usual * len(rows) if inputs is None else _openings(inputs, decoding, context).tolist()
        for row, opening in zip(rows, openings, strict=True):
            # Inside a text, every word has a space before it. Speech models write the first word so too.
            text = " " * bool(context.preprocessing.sampling_rate) + references[row]
            ids = tokenizer.encode(text[: decoding.max_length * _CHARACTERS_PER_TOKEN], add_special_tokens=False).ids
            yield opening + [token for token in ids if token not in decoding.end]


def _written(sources: Dataset, decoding: Decoding, context: DecodeContext) -> list[list[int]]:
    """By the library, whose cache makes this many times quicker than the exported graph."""
    network = context.network
    if (origin := origin_of(network.extras)) is None:
        detail = "Without labels the dense model writes the targets, and a model.pt2 from a result cannot do that."
        raise InputError("label_missing", detail, "Give the result's pretrained/ folder as the model, or give labels.")
    model, written = library_model(origin, network), {}
    order = np.arange(len(sources)) if sources.lengths is None else np.argsort(sources.lengths, kind="stable")
    for rows in _chunks(order):
        inputs = sources.batch(rows).inputs
        named = dict(zip(network.signature.inputs, (*inputs, _openings(inputs, decoding, context)), strict=True))
        start = len(decoding.opening)
        for row, ids in zip(rows, generate(model, named, **decoding.generation_settings()).tolist(), strict=True):
            written[row] = [*ids[:start], *takewhile(lambda token: token not in decoding.end, ids[start:])]
    return [written[row] for row in range(len(sources))]


@torch.no_grad()
def _openings(inputs: tuple[Tensor, ...], decoding: Decoding, context: DecodeContext) -> Tensor:
    """Where the opening leaves a choice, the dense model makes it."""
    opening = torch.tensor([[choices[0] for choices in decoding.opening]] * len(inputs[0]))
    for place, choices in enumerate(decoding.opening):
        if place and len(choices) > 1:
            logits = context.network(*inputs, opening)[0][:, place - 1, choices]
            opening[:, place] = torch.tensor(choices)[logits.argmax(1)]
    return opening


def _chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield_resources()
        yield rows[start : start + _ROWS_AT_ONCE]
