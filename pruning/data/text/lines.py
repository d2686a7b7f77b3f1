"""Reading a file as text: in Unicode, or in the encoding that the user names."""

import codecs
import io
from collections.abc import Iterator
from typing import IO

import chardet

from prunery.errors import InputError
from pruning.data.files import Files, rejecting_corrupt

MAX_LINE = 2**24
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
"""Code pages are left out: nearly any bytes are valid in each of them, so a wrong guess would go unseen."""
_UNDECODABLE = "\udcff"
"""Stands for invalid bytes, so that their line can be named. No valid text holds a lone surrogate."""
codecs.register_error("prunery", lambda error: (_UNDECODABLE, error.end))


def encoding_of(files: Files, name: str) -> str | None:
    """None for a file that is not text."""
    with rejecting_corrupt(files.title_of(name)), files.open(name) as stream:
        found = chardet.detect(stream.read(2**16), include_encodings=_UNICODE, no_match_encoding="utf-8")
    return files.options.encoding or found["encoding"]


def text_encoding(files: Files, name: str) -> str:
    if (encoding := encoding_of(files, name)) is None:
        raise InputError("data_format", f"{files.title_of(name)} is not text.", "Save it as UTF-8 text.")
    return encoding


def lines_of(files: Files, name: str, encoding: str, whole: bool = True) -> Iterator[str]:
    """Lines ending in a plain newline. Unless they must be `whole`, very long ones come in pieces."""
    for line in _decoded(files.open(name), encoding, files.title_of(name), MAX_LINE if whole else 2**16):
        if len(line) == MAX_LINE:
            detail = f"{files.title_of(name)} has a line of more than {MAX_LINE:,} characters."
            raise InputError("data_too_large", detail, "Put one sample on each line.")
        yield line


def read_text(files: Files, name: str, limit: int) -> str:
    with rejecting_corrupt(title := files.title_of(name)):
        return "".join(_decoded(io.BytesIO(files.read(name, limit)), text_encoding(files, name), title, limit))


def _decoded(stream: IO[bytes], encoding: str, title: str, longest: int) -> Iterator[str]:
    with rejecting_corrupt(title), io.TextIOWrapper(stream, encoding, "prunery") as text:
        number = 1
        while line := text.readline(longest):
            if (at := line.find(_UNDECODABLE)) >= 0:
                near = line[max(at - 20, 0) : at + 20].strip().replace(_UNDECODABLE, "\ufffd")
                detail = f"Line {number} of {title} is not valid {encoding.upper()}: {near!r}."
                remedy = "Correct the line. If the whole file is in another encoding, set encoding (--encoding), "
                raise InputError("text_encoding", detail, remedy + "such as cp1252 (Western Excel), gbk or shift_jis.")
            number += line.endswith("\n")
            # Concatenated files keep each one's byte order mark, DOS ended files with Ctrl-Z, and fixed-width
            # exports leave NULs.
            yield line.removeprefix("\ufeff").removesuffix("\x1a").replace("\0", "")
