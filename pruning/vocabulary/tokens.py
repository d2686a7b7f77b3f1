"""A tokenizer.json of WordPiece, BPE or Unigram: which tokens it needs most, and the file with only some of them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from prunery.errors import InputError

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACES = "\N{LOWER ONE EIGHTH BLOCK}\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}\N{LATIN CAPITAL LETTER C WITH DOT ABOVE}"
"""How SentencePiece writes a space, and byte-level BPE a space and a line break."""


class Vocabulary:
    def __init__(self, text: str) -> None:
        self._file = json.loads(text)
        self._model = model = self._file["model"]
        # Early files leave the type out.
        guessed = "BPE" if "merges" in model else "Unigram" if isinstance(model.get("vocab"), list) else "WordPiece"
        self.kind: str = model.get("type", guessed)
        if self.kind not in ("WordPiece", "BPE", "Unigram"):
            detail = f"The model's tokenizer is {self.kind}, and only WordPiece, BPE and Unigram can be trimmed."
            raise InputError("cannot_trim", detail, "Leave out trim_vocabulary.")
        own = model["vocab"] if self.kind != "Unigram" else {piece: at for at, (piece, _) in enumerate(model["vocab"])}
        added = {token["content"]: token["id"] for token in self._file.get("added_tokens") or ()}
        self.ids: dict[str, int] = own | added
        self.pieces = {number: piece for piece, number in self.ids.items()}
        self._prefix = model.get("continuing_subword_prefix") or ""
        self._suffix = model.get("end_of_word_suffix") or ""
        unknown = {at for at in (model.get("unk_id"), self.ids.get(model.get("unk_token") or "")) if at is not None}
        self.fixed = {*added.values(), *(at for piece, at in own.items() if _BYTE.fullmatch(piece))} | unknown
        """The tokens that do not stand for their own letters."""
        # Looking each id up in this notes it: a template may add tokens that are not marked as special.
        _renumbered([self._file.get("post_processor"), self._file.get("padding")], named := defaultdict[int, int](int))
        self.special = {*named, *added.values()} - unknown
        """Those that mark where a text starts or ends."""
        self.fixed |= named.keys()

    def letters(self, piece: str) -> str:
        return piece.removeprefix(self._prefix).removesuffix(self._suffix) or piece

    def starts_word(self, before: str, piece: str) -> bool:
        """No token spans such a place."""
        if self._prefix:
            return not piece.startswith(self._prefix)
        return before.endswith(self._suffix) if self._suffix else piece[0] in _SPACES and before[-1] not in _SPACES

    def by_need(self, used: Iterable[int]) -> tuple[list[int], int, int]:
        """Every id, with the most needed first; how many of them must stay; and how many are in the data's alphabet.

        What must stay is the tokens that are `used`, and what it takes to spell any text. The likeliest others follow.
        Each token comes after those that BPE builds it from, so the list may be cut anywhere.
        """
        used = sorted(self.pieces.keys() & set(used))
        alphabet = {letter for number in set(used) - self.fixed for letter in self.letters(self.pieces[number])}
        ordered = self._with_parts([*sorted(self.fixed), *filter(self._is_needed_to_spell, self.pieces), *used], {})
        least = len(ordered)
        self._with_parts(
            (at for at in self._by_likelihood if alphabet.issuperset(self.letters(self.pieces[at]))), ordered
        )
        in_alphabet = len(ordered)
        return list(self._with_parts(self._by_likelihood, ordered)), least, in_alphabet

    def trimmed(self, kept: Sequence[int]) -> str:
        """The file with only these ids, which ascend, numbered again from 0."""
        new = {old: number for number, old in enumerate(kept)}
        model = dict(self._model)
        if self.kind == "Unigram":
            model["vocab"] = [entry for at, entry in enumerate(model["vocab"]) if at in new]
            model["unk_id"] = new.get(model.get("unk_id"))  # type: ignore[arg-type]
        else:
            model["vocab"] = {piece: new[at] for piece, at in model["vocab"].items() if at in new}
        if self.kind == "BPE":
            pairs = zip(model["merges"], self._merges, strict=True)
            model["merges"] = [entry for entry, numbers in pairs if all(number in new for number in numbers)]
        others = {
            name: _renumbered(self._file.get(name), new) for name in ("added_tokens", "post_processor", "padding")
        }
        return json.dumps(self._file | others | {"model": model}, ensure_ascii=False, separators=(",", ":"))

    def _is_needed_to_spell(self, number: int) -> bool:
        piece = self.pieces[number]
        letters = self.letters(piece)
        if self.kind == "BPE" or len(letters) == 1 or not letters.strip(_SPACES):
            return number not in self._parts or not letters.strip(_SPACES)
        first = piece[: len(piece) - len(letters) + 1]
        return first not in self.ids or any(self._prefix + letter not in self.ids for letter in letters[1:])

    def _with_parts(self, numbers: Iterable[int], ordered: dict[int, None]) -> dict[int, None]:
        for number in numbers:
            if number not in ordered:
                self._with_parts(self._parts.get(number, ()), ordered)[number] = None
        return ordered

    @cached_property
    def _by_likelihood(self) -> list[int]:
        """The other two kinds number their tokens about in the order of their frequency."""
        scores = dict(enumerate(score for _, score in self._model["vocab"])) if self.kind == "Unigram" else {}
        return sorted(self.pieces, key=lambda number: (-scores.get(number, 0), number))

    @cached_property
    def _merges(self) -> list[tuple[int, int, int]]:
        """The two parts of each, and what they make."""
        pairs = (entry.split(" ") if isinstance(entry, str) else entry for entry in self._model.get("merges", ()))
        return [(self.ids[a], self.ids[b], self.ids[a + b.removeprefix(self._prefix)]) for a, b in pairs]

    @cached_property
    def _parts(self) -> Mapping[int, list[int]]:
        found = defaultdict[int, list[int]](list)
        for first, second, whole in self._merges:
            found[whole] += [first, second]
        return dict(found)


def _renumbered(value: Any, new: Mapping[int, int]) -> Any:
    """Ids stand under a few known names, as the type ids of a template do not."""
    if isinstance(value, list):
        return [_renumbered(item, new) for item in value]
    return dict(_entries(value, new)) if isinstance(value, dict) else value


def _entries(settings: dict[str, Any], new: Mapping[int, int]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if name in ("id", "pad_id") and isinstance(value, int):
            yield name, new[value]
        elif name == "ids" and isinstance(value, list):
            yield name, [new[number] for number in value]
        elif name in ("cls", "sep") and isinstance(value, list):
            yield name, [value[0], new[value[1]]]
        else:
            yield name, _renumbered(value, new)
