"""Reading text in whichever encoding it was saved."""

import codecs
import io
from collections.abc import Iterator

from prunery.errors import InputError
from pruning.data.files import Files, refusing_damage

FALLBACK = "cp1252"
MAX_LINE = 2**24
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def encoding_of(files: Files, name: str) -> str | None:
    """None for a file that is not text."""
    with refusing_damage(files.title_of(name)), files.open(name) as stream:
        block = stream.read(2**20)
        for mark, encoding in _MARKS:
            if block.startswith(mark):
                return encoding
        # Fixed-width exports leave the odd NUL in text.
        if block[:4096].count(0) > max(1, len(block[:4096]) / 100):
            even, odd = block[0:4096:2].count(0), block[1:4096:2].count(0)
            wide = max(even, odd) > len(block[:4096]) / 5 and min(even, odd) < max(even, odd) / 10
            return ("utf-16-le" if odd > even else "utf-16-be") if wide else None
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while block:
                decoder.decode(block)
                block = stream.read(2**20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return FALLBACK
    return "utf-8"


def encoding_notes(title: str, encoding: str) -> list[str]:
    note = f"{title} is not UTF-8 and was read as Windows-1252. If it is not Western European text, save it as UTF-8."
    return [note] if encoding == FALLBACK else []


def text_encoding(files: Files, name: str) -> str:
    if (encoding := encoding_of(files, name)) is None:
        raise InputError("data_format", f"{files.title_of(name)} is not text.", "Save it as UTF-8 text.")
    return encoding


def lines_of(files: Files, name: str, encoding: str, whole: bool = True) -> Iterator[str]:
    """Lines ending in a plain newline. Unless they must be `whole`, very long ones come in pieces."""
    with refusing_damage(files.title_of(name)), io.TextIOWrapper(files.open(name), encoding) as text:
        while line := text.readline(MAX_LINE if whole else 2**16):
            if len(line) == MAX_LINE:
                detail = f"{files.title_of(name)} has a line of more than {MAX_LINE:,} characters."
                raise InputError("data_too_large", detail, "Put one sample on each line.")
            # Files that were joined keep each one's byte order mark, and DOS ended files with Ctrl-Z.
            yield line.removeprefix("\ufeff").removesuffix("\x1a").replace("\0", "")


def read_text(files: Files, name: str, limit: int) -> str:
    with refusing_damage(files.title_of(name)):
        return files.read(name, limit).decode(text_encoding(files, name), errors="replace")
