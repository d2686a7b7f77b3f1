"""Text to token ids, with the tokenizer that the model carries."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from prunery.errors import InputError
from pruning.data.preprocessing import DECODER_INPUT, TOKENIZER_FILE
from pruning.data.shapes import describe_inputs, dtype_name, size_range
from pruning.data.source import DecodeContext, Feed
from pruning.data.store import Column
from pruning.data.text.vocabulary import check_token_ids
from pruning.graph.network import Signature

USUAL_MAX_LENGTH = 512
USUAL_PACKED_LENGTH = 128
_ROWS_AT_ONCE = 512
_CHARACTERS_AT_ONCE = 2**17
_CHARACTERS_PER_TOKEN = 100
"""A text is cut to this many characters for each token kept. A tokenizer takes over 100 bytes for each character."""


def takes_text(signature: Signature) -> bool:
    inputs = signature.inputs.values()
    return all(len(info.shape) == 2 for info in inputs) and not all(info.dtype.is_floating_point for info in inputs)


def text_of(cell: Any, where: str) -> str:
    """JSON can spell half a surrogate pair, which tokenizers refuse."""
    if isinstance(cell, list | dict | bytes):
        detail = f"The input on {where} is not text but {type(cell).__name__}."
        raise InputError("data_type", detail, "Give text, or save token ids as an .npz.")
    return "" if cell is None else str(cell).strip().encode(errors="replace").decode()


class TextEncoder:
    def __init__(self, context: DecodeContext, title: str) -> None:
        self._context, self._title, signature = context, title, context.network.signature
        self._tokenizer = load_tokenizer(context, title)
        self._roles = _input_roles(signature, title, [DECODER_INPUT] if context.preprocessing.decoding else [])
        self._typed = "types" in self._roles.values()
        self._ids = next(name for name, part in self._roles.items() if part == "ids")
        self._least, greatest = size_range(signature.inputs[self._ids].shape[1], signature)
        asked = context.options.max_length
        if asked and greatest and asked > greatest:
            detail = f"max_length is {asked}, but the model was exported for at most {greatest} tokens."
            raise InputError("data_shape", detail, f"Set it to {greatest} or less.")
        usual = greatest if self._least == greatest else USUAL_MAX_LENGTH
        self._length = min(context.preprocessing.max_length or usual, greatest or 2**31)
        vocabulary = self._tokenizer.get_vocab_size(with_added_tokens=False)
        self.predicts_tokens = any(
            len(info.shape) == 3 and info.sizes[2] >= vocabulary for info in signature.outputs.values()
        )

    def rows(self, texts: Iterator[tuple[str, ...]], also: Callable[[Encoding], None] | None = None) -> list[Feed]:
        """One row for each text, or pair of texts. `also` sees each encoding in turn."""
        if self._length <= self._tokenizer.num_special_tokens_to_add(is_pair=True):
            raise InputError("data_shape", f"{self._length} tokens leave no room for text.", "Raise max_length.")
        self._tokenizer.enable_truncation(self._length)
        with self._context.writer(np.int32) as ids, self._context.writer(np.int8) as types:
            for chunk in _groups(texts, self._length * _CHARACTERS_PER_TOKEN):
                for encoding in self._encode(chunk, special=True):
                    ids.append(np.array(encoding.ids or [self._context.preprocessing.pad_id]))
                    if self._typed:
                        types.append(np.array(encoding.type_ids or [0]))
                    if also:
                        also(encoding)
        column = ids.finish()
        if "mask" not in self._roles.values() and not self.predicts_tokens and column.shape is None:
            self._context.warn("The model takes no attention mask, so padding may change its answers.")
        return self._feeds(column, types.finish())

    def packed(self, lines: Iterable[str]) -> list[Feed]:
        """Running text, cut into rows of equal length."""
        length = self._length if self._context.options.max_length else min(self._length, USUAL_PACKED_LENGTH)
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
        ids = np.array([highest, self._context.preprocessing.pad_id])
        check_token_ids(self._context.network, self._ids, ids, self._title)
        return encodings

    def _feeds(self, ids: Column, types: Column, is_packed: bool = False) -> list[Feed]:
        return [
            Feed(
                kind="token_mask" if self._roles[name] == "mask" else "tokens",
                column=types if self._roles[name] == "types" else ids,
                dtype=dtype_name(info),
                fill=self._context.preprocessing.pad_id if self._roles[name] == "ids" else 0,
                least=self._least,
                is_packed=is_packed and self._roles[name] == "ids",
            )
            for name, info in self._context.network.signature.inputs.items()
            if name in self._roles
        ]


def load_tokenizer(context: DecodeContext, title: str) -> Tokenizer:
    remedy = (
        f"Use an hf: name, or export it with prunery.export(..., extras={{'{TOKENIZER_FILE}': "
        "tokenizer.backend_tokenizer.to_str()}), or give token ids as an .npz."
    )
    if TOKENIZER_FILE not in context.network.extras:
        raise InputError("no_tokenizer", f"{title} holds text, but the model carries no tokenizer.", remedy)
    try:
        tokenizer = Tokenizer.from_str(context.network.extras[TOKENIZER_FILE])
    except Exception as error:
        detail = f"The {TOKENIZER_FILE} inside the model is not valid: {str(error)[:200]}."
        raise InputError("bad_tokenizer", detail, remedy) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _input_roles(signature: Signature, title: str, others: list[str]) -> dict[str, str]:
    parts = {
        name: "mask" if "mask" in name else "types" if "type" in name or "segment" in name else "ids"
        for name in signature.inputs
        if name not in others
    }
    if list(parts.values()).count("ids") != 1:
        detail = f"{title} holds text, but the model takes {describe_inputs(signature)}."
        remedy = "Name the inputs input_ids, attention_mask and token_type_ids, or give an .npz with an array for each."
        raise InputError("data_fields", detail, remedy)
    return parts


def _groups(texts: Iterator[tuple[str, ...]], longest: int) -> Iterator[list[str | tuple[str, ...]]]:
    """As many texts or pairs as the tokenizer is given at once."""
    group, size = list[str | tuple[str, ...]](), 0
    for parts in texts:
        group.append(tuple(part[:longest] for part in parts) if len(parts) > 1 else parts[0][:longest])
        size += sum(map(len, parts))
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
