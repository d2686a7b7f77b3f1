"""Reading a file as text. chardet names the encoding."""

import io
import re
from collections.abc import Iterator

import chardet

from prunery.errors import InputError
from pruning.data.files import Files, rejecting_corrupt

WINDOWS_1252 = "cp1252"
MAX_LINE = 2**24
SAMPLE_BYTES = 64 * 2**20
"""How much of a streamed file chardet sees, which bounds the memory used. The rest must be in the same encoding."""
_GUESSED = {WINDOWS_1252: "Windows-1252", "utf-16-le": "UTF-16 LE", "utf-16-be": "UTF-16 BE"}
"""The encodings that neither a byte order mark nor valid UTF-8 proves."""
# Left to choose among every code page, a detector takes short Western text for another alphabet.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", *_GUESSED)
_OTHER_ALPHABET = re.compile(r"\b[À-ÿ]{4,}+\b")
"""No Western word is all accents, but Cyrillic, Greek, Hebrew and Arabic words are when read as Windows-1252."""


def encoding_of(files: Files, name: str) -> str | None:
    """None for a file that is not text."""
    with rejecting_corrupt(files.title_of(name)), files.open(name) as stream:
        return files.options.encoding or _detect(stream.read(SAMPLE_BYTES))


def text_encoding(files: Files, name: str) -> str:
    if (encoding := encoding_of(files, name)) is None:
        raise _not_text(files, name)
    warn_of_guess(files, name, encoding)
    return encoding


def warn_of_guess(files: Files, name: str, encoding: str) -> None:
    if encoding in _GUESSED and not files.options.encoding:
        guess = f"{files.title_of(name)} is not UTF-8 and was read as {_GUESSED[encoding]}."
        files.warn(f"{guess} If that is wrong, set encoding.")


def lines_of(files: Files, name: str, encoding: str, whole: bool = True) -> Iterator[str]:
    """Lines ending in a plain newline. Unless they must be `whole`, very long ones come in pieces."""
    title = files.title_of(name)
    with rejecting_corrupt(title), io.TextIOWrapper(files.open(name), encoding) as text:
        try:
            while line := text.readline(MAX_LINE if whole else 2**16):
                if len(line) == MAX_LINE:
                    detail = f"{title} has a line of more than {MAX_LINE:,} characters."
                    raise InputError("data_too_large", detail, "Put one sample on each line.")
                if encoding == WINDOWS_1252 and not files.options.encoding and (word := _OTHER_ALPHABET.search(line)):
                    detail = f"{title} is not UTF-8, and as Windows-1252 it has words such as {word[0][:40]!r}."
                    raise InputError("text_encoding", detail, "Save it as UTF-8, or set encoding, such as cp1251.")
                # Concatenated files keep each one's byte order mark, DOS ended files with Ctrl-Z, and fixed-width
                # exports leave NULs.
                yield line.removeprefix("\ufeff").removesuffix("\x1a").replace("\0", "")
        except UnicodeDecodeError as error:
            detail = f"{title} is not valid {encoding} throughout: {error.reason}."
            raise InputError("text_encoding", detail, "Save it as UTF-8 text, or set encoding.") from error


def read_text(files: Files, name: str, limit: int) -> str:
    with rejecting_corrupt(files.title_of(name)):
        content = files.read(name, limit)
    if (encoding := files.options.encoding or _detect(content)) is None:
        raise _not_text(files, name)
    return content.decode(encoding, errors="replace")


def _detect(content: bytes) -> str | None:
    # Lower case, because chardet takes text that starts with "BM" or "MZ", such as a BMI column, for a binary format.
    found = chardet.detect(
        content.lower(), max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    # A file whose sample is ASCII may go on in UTF-8.
    return "utf-8" if found["encoding"] == "ascii" else found["encoding"]


def _not_text(files: Files, name: str) -> InputError:
    return InputError("data_format", f"{files.title_of(name)} is not text.", "Save it as UTF-8 text.")
