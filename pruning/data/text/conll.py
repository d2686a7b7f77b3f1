"""CoNLL files: a word first and its tag last on each line, and a blank line between sentences."""

import re
from collections.abc import Iterator
from itertools import groupby, islice

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.tables.cells import SAMPLE_ROWS, Row, Table
from pruning.data.text.lines import encoding_of, lines_of, text_encoding

CONLL_SUFFIXES = ("conll", "iob", "iob2", "bio")
_TAG = re.compile(r"O|[BIESLU]-\S+")
_Sentence = list[tuple[int, list[str]]]
"""The number and the fields of each word's line."""


def is_conll(files: Files, name: str) -> bool:
    """Whether the lines all end in a tag such as B-PER."""
    if not (encoding := encoding_of(files, name)):
        return False
    lines = map(str.split, lines_of(files, name, encoding, whole=False))
    tags = (fields[-1] if fields[1:] else "" for fields in lines if fields and not _is_comment(fields))
    # The first entity may come late.
    telling = list(islice((tag for tag in tags if tag != "O"), SAMPLE_ROWS))
    return bool(telling) and all(map(_TAG.fullmatch, telling))


def read_conll(files: Files, name: str) -> Table:
    title, encoding = files.title_of(name), text_encoding(files, name)

    def sentences() -> Iterator[_Sentence]:
        lines = islice(enumerate(map(str.split, lines_of(files, name, encoding)), 1), files.options.skip_rows, None)
        for _, group in groupby(lines, lambda line: bool(line[1])):
            if sentence := [(number, fields) for number, fields in group if fields and not _is_comment(fields)]:
                yield sentence

    word = int(all(map(_is_numbered, islice(sentences(), SAMPLE_ROWS))))

    def rows() -> Iterator[Row]:
        for sentence in sentences():
            if short := [number for number, fields in sentence if len(fields) < word + 2]:
                detail = f"Line {short[0]} of {title} is not a word and its tag."
                raise InputError("label_form", detail, "Write it like 'Paris B-LOC'.")
            yield f"line {sentence[0][0]} of {title}", [[fields[at] for _, fields in sentence] for at in (word, -1)]

    return Table(title, ["tokens", "tags"], rows)


def _is_comment(fields: list[str]) -> bool:
    return fields[0] == "-DOCSTART-" or (fields[0] == "#" and not _TAG.fullmatch(fields[-1]))


def _is_numbered(sentence: _Sentence) -> bool:
    """Whether a column that counts the words stands before them."""
    return all(len(fields) > 2 and fields[0] == str(place) for place, (_, fields) in enumerate(sentence, 1))
