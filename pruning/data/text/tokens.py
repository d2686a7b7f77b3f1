"""Text to token ids, with the tokenizer that the model carries."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from prunery.errors import InputError
from pruning.data.preprocessing import DECODER_INPUT, TOKENIZER_FILE
from pruning.data.shapes import dtype_name, size_range
from pruning.data.source import DecodeContext, Feed
from pruning.data.store import Column
from pruning.data.text.inputs import input_roles, is_causal
from pruning.data.text.vocabulary import check_token_ids
from pruning.graph.network import Signature

USUAL_MAX_LENGTH = 512
USUAL_PACKED_LENGTH = 128
_ROWS_AT_ONCE = 512
_CHARACTERS_AT_ONCE = 2**17
_CHARACTERS_PER_TOKEN = 100
"""A text is cut to this many characters for each token kept. A tokenizer takes over 100 bytes for each character."""
_FEED_KINDS: dict[str, Any] = {
    "ids": "tokens",
    "types": "tokens",
    "positions": "positions",
    "mask": "token_mask",
    "padding": "padding_mask",
}


def takes_text(signature: Signature) -> bool:
    inputs = signature.inputs.values()
    return all(len(info.shape) == 2 for info in inputs) and not all(info.dtype.is_floating_point for info in inputs)


def text_of(cell: Any, where: str) -> str:
    """JSON can spell half a surrogate pair, which tokenizers refuse."""
    if isinstance(cell, list | dict | bytes):
        detail = f"The input on {where} is not text but {type(cell).__name__}."
        raise InputError("data_type", detail, "Give text, or save token ids as an .npz.")
    return "" if cell is None else str(cell).strip().encode(errors="replace").decode()


@dataclass(frozen=True)
class Tokens:
    """One row, as the tokenizer made it."""

    encoding: Encoding
    shifts: tuple[int, ...]
    """For each text of the row: the characters cut from its start, less those of the prompt before it."""

    @property
    def offsets(self) -> list[tuple[int, int] | None]:
        """Where each token is in its text as that was given. None for special tokens and for the prompt's."""
        places: list[tuple[int, int] | None] = []
        for (start, end), text in zip(self.encoding.offsets, self.encoding.sequence_ids, strict=True):
            shift = 0 if text is None else self.shifts[text]
            is_added = text is None or (shift < 0 and end + shift <= 0)
            places.append(None if is_added else (max(start + shift, 0), end + shift))
        return places


class TextEncoder:
    def __init__(self, context: DecodeContext, title: str) -> None:
        self._context, self._title, signature = context, title, context.network.signature
        self._settings = settings = context.preprocessing
        self._tokenizer = _stored_tokenizer(context, title)
        padding, truncation = self._tokenizer.padding or {}, self._tokenizer.truncation or {}
        self._tokenizer.no_padding()
        self._roles = input_roles(context.network, title, [DECODER_INPUT] if settings.decoding else [])
        self._typed = "types" in self._roles.values()
        self._ids = next(name for name, part in self._roles.items() if part == "ids")
        self._least, greatest = size_range(signature.inputs[self._ids].shape[1], signature)
        asked = context.options.max_length
        if asked and greatest and asked > greatest:
            detail = f"max_length is {asked}, but the model was exported for at most {greatest} tokens."
            raise InputError("data_shape", detail, f"Set it to {greatest} or less.")
        usual = greatest if self._least == greatest else USUAL_MAX_LENGTH
        self.max_length = min(settings.max_length or usual, greatest or 2**31)
        self._fixed_length = min(padding.get("length") or 0, self.max_length)
        multiple = padding.get("pad_to_multiple_of") or 1
        self._multiple = multiple if math.ceil(self.max_length / multiple) * multiple <= (greatest or 2**20) else 1
        self._strategy = truncation.get("strategy", "longest_first")
        vocabulary = self._tokenizer.get_vocab_size(with_added_tokens=False)
        # A vocabulary of bytes or amino acids is smaller than the hidden state.
        self.predicts_tokens = any(
            len(info.shape) == 3 and info.sizes[2] >= vocabulary and not re.search("hidden|embedding", name)
            for name, info in signature.outputs.items()
        )

    @cached_property
    def is_causal(self) -> bool:
        """Whether it is a language model that continues text."""
        return self.predicts_tokens and not self._settings.decoding and is_causal(self._context.network, self._roles)

    @property
    def pads_left(self) -> bool:
        """A language model's tokenizer pads on the left for `generate`. In one plain call that shifts the positions."""
        return self._settings.padding_side == "left" and not self.is_causal

    def rows(self, texts: Iterator[tuple[str, ...]], also: Callable[[Tokens], None] | None = None) -> list[Feed]:
        """One row for each text, or pair of texts. `also` sees each in turn."""

        def encodings() -> Iterator[Encoding]:
            for tokens in self.tokenize(texts, self._settings.prompt or ""):
                if also:
                    also(tokens)
                yield tokens.encoding

        return self.store(encodings())

    def tokenize(self, texts: Iterable[tuple[str, ...]], prompt: str = "", special: bool = True) -> Iterator[Tokens]:
        """Each row is cut to `max_length`. Without `special`, the tokenizer adds no tokens of its own."""
        if self.max_length <= self._tokenizer.num_special_tokens_to_add(is_pair=True):
            raise InputError("data_shape", f"{self.max_length} tokens leave no room for text.", "Raise max_length.")
        side, longest = self._settings.truncation_side, self.max_length * _CHARACTERS_PER_TOKEN
        self._tokenizer.enable_truncation(self.max_length, strategy=self._strategy, direction=side)
        for group in _groups((prompt + first, *others) for first, *others in texts):
            starts = [[max(0, len(text) - longest) if side == "left" else 0 for text in row] for row in group]
            kept = [tuple(text[-longest:] if side == "left" else text[:longest] for text in row) for row in group]
            encodings = self._encode([row if len(row) > 1 else row[0] for row in kept], special)
            for encoding, (first, *others) in zip(encodings, starts, strict=True):
                yield Tokens(encoding, (first - len(prompt), *others))

    def store(self, encodings: Iterable[Encoding]) -> list[Feed]:
        with self._context.writer(np.int32) as ids, self._context.writer(np.int8) as types:
            for encoding in encodings:
                ids.append(np.array(encoding.ids or [self._settings.pad_id]))
                if self._typed:
                    types.append(np.array(encoding.type_ids or [0]))
        column, is_masked = ids.finish(), not {"mask", "padding"}.isdisjoint(self._roles.values())
        if not is_masked and not self.predicts_tokens and column.shape is None and not self._fixed_length:
            self._context.warn("The model takes no attention mask, so padding may change its answers.")
        return self._feeds(column, types.finish())

    def packed(self, lines: Iterable[str]) -> list[Feed]:
        """Running text, cut into rows of equal length."""
        self._tokenizer.no_truncation()
        length = self.max_length if self._context.options.max_length else min(self.max_length, USUAL_PACKED_LENGTH)
        length = max(length, self._least)
        (marked,) = self._encode(["a"], special=True)
        opening = marked.ids[: len(list(takewhile(bool, marked.special_tokens_mask)))]
        closing = marked.ids[len(marked.ids) - (sum(marked.special_tokens_mask) - len(opening)) :]
        room, waiting = max(1, length - len(opening) - len(closing)), list[int]()
        with self._context.writer(np.int32) as ids, self._context.writer(np.int8) as types:

            def write(tokens: list[int]) -> None:
                ids.append(row := np.array(opening + tokens + closing))
                if self._typed:
                    types.append(np.zeros_like(row))

            for piece in _chunks(lines):
                waiting += self._encode([piece], special=False)[0].ids
                whole = len(waiting) - len(waiting) % room
                for start in range(0, whole, room):
                    write(waiting[start : start + room])
                del waiting[:whole]
            if len(waiting) > 1:
                write(waiting)
        return self._feeds(ids.finish(), types.finish(), is_packed=True)

    def _encode(self, texts: list, special: bool) -> list:
        try:
            encodings = self._tokenizer.encode_batch(texts, add_special_tokens=special)
        except Exception as error:  # tokenizers raises plain Exception.
            detail = f"The model's tokenizer fails on {self._title}: {str(error)[:200]}."
            raise InputError("bad_tokenizer", detail, "Export the model again with its own tokenizer.") from error
        highest = max((max(encoding.ids, default=0) for encoding in encodings), default=0)
        ids = np.array([highest, self._settings.pad_id])
        check_token_ids(self._context.network, self._ids, ids, self._title)
        return encodings

    def _feeds(self, ids: Column, types: Column, is_packed: bool = False) -> list[Feed]:
        fills = {"ids": self._settings.pad_id, "types": self._settings.pad_type_id}
        return [
            Feed(
                kind=_FEED_KINDS[role],
                column=types if role == "types" else ids,
                dtype=dtype_name(self._context.network.signature.inputs[name]),
                fill=fills.get(role, 0),
                least=self._least if is_packed else max(self._least, self._fixed_length),
                multiple=1 if is_packed else self._multiple,
                pads_left=self.pads_left,
                is_packed=is_packed and role == "ids",
            )
            for name, role in self._roles.items()
        ]


def load_tokenizer(context: DecodeContext, title: str) -> Tokenizer:
    """It neither pads nor truncates."""
    tokenizer = _stored_tokenizer(context, title)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _stored_tokenizer(context: DecodeContext, title: str) -> Tokenizer:
    remedy = (
        f"Use an hf: name, or export it with prunery.export(..., extras={{'{TOKENIZER_FILE}': "
        "tokenizer.backend_tokenizer.to_str()}), or give token ids as an .npz."
    )
    if TOKENIZER_FILE not in context.network.extras:
        raise InputError("no_tokenizer", f"{title} holds text, but the model carries no tokenizer.", remedy)
    try:
        return Tokenizer.from_str(context.network.extras[TOKENIZER_FILE])
    except Exception as error:
        detail = f"The {TOKENIZER_FILE} inside the model is not valid: {str(error)[:200]}."
        raise InputError("bad_tokenizer", detail, remedy) from error


def _groups(rows: Iterable[tuple[str, ...]]) -> Iterator[list[tuple[str, ...]]]:
    """As many texts or pairs as the tokenizer is given at once."""
    group, size = list[tuple[str, ...]](), 0
    for row in rows:
        group.append(row)
        size += sum(map(len, row))
        if len(group) == _ROWS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    yield group


def _chunks(lines: Iterable[str]) -> Iterator[str]:
    """Chunks of the text that end before a space, so that chunking changes no token."""
    waiting, size = list[str](), 0
    for line in lines:
        waiting.append(line)
        size += len(line)
        if size >= _CHARACTERS_AT_ONCE:
            text = "".join(waiting)
            cut = len(text[: max(text.rfind(" "), 0)].rstrip()) or len(text)
            yield text[:cut]
            waiting, size = [text[cut:]], len(text) - cut
    yield "".join(waiting)
