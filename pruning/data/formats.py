"""Detecting a file's format and finding the splits in it."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pruning.data.arrays.reader
import pruning.data.audio.reader
import pruning.data.images.reader
import pruning.data.tables.reader
import pruning.data.text.reader  # noqa: F401 (importing a reader registers it)
from prunery.errors import InputError
from pruning.data.files import Files, open_files, rejecting_corrupt
from pruning.data.outputs import image_axis
from pruning.data.registry import READERS
from pruning.data.source import DecodeContext, SourcesBySplit, listed

__all__ = ["describe", "open_sources"]

_FORMATS = (
    "Give an .npz or .safetensors file with x and y; a folder, zip or tar of images or sound; "
    "a CSV, TSV, .xlsx, JSON Lines, Parquet or Arrow table; a CoNLL or SQuAD file; or a .txt file."
)
_SETTLED_BY_OPTIONS = ("data_ambiguous", "table_shape", "table_quotes", "text_encoding")


def open_sources(path: Path, stack: ExitStack, context: DecodeContext | None = None) -> tuple[str, SourcesBySplit]:
    """The name of the format, and its sources, which can be read until `stack` closes."""
    files = open_files(path, stack)
    if context:
        files.options, files.class_names, files.warn = context.options, context.class_names, context.warn
        files.for_detector = any(len(shape) == 3 for shape in context.output_shapes.values())
        files.returns_images = any(map(image_axis, context.output_shapes.values()))
    with rejecting_corrupt(files.title):
        _reject_pickles_and_non_data(files)
        for name, (_, read) in sorted(READERS.items(), key=lambda entry: entry[1][0]):
            if sources := read(files, stack):
                return name, sources
    if not files.names:
        raise InputError("data_empty", f"{files.title} holds no files.", _FORMATS)
    found = "" if files.single else f": it holds {listed(files.names, 3)}"
    raise InputError("data_format", f"{files.title} is in no format that Prunery reads{found}.", _FORMATS)


def describe(path: Path) -> dict[str, Any]:
    """Summarise the data without a model: its format, rows and fields, and the rows of any named splits."""
    try:
        with ExitStack() as stack:
            name, sources = open_sources(path, stack)
            described = {role: source.describe() for role, source in sources.items()}
    except InputError as error:
        # Options come with the job, so an upload that they could make readable must not be refused.
        if error.code not in _SETTLED_BY_OPTIONS:
            raise
        return {"format": "table", "rows": None, "fields": {}, "splits": {}, "question": str(error)}
    return {
        **next(iter(described.values())),
        "format": name,
        "rows": sum(part["rows"] for part in described.values()),
        "splits": {role: part["rows"] for role, part in described.items() if role},
    }


def _reject_pickles_and_non_data(files: Files) -> None:
    head = b""
    if files.single:
        with files.open(files.names[0]) as stream:
            head = stream.read(8)
    named = files.single and files.with_suffix(".pkl", ".pickle", ".joblib", ".pt", ".pth")
    pickled = head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05" and head[2:4] != b"\x00\x00"
    if named or (pickled and not files.with_suffix(".safetensors")) or "data.pkl" in files.names:
        detail = f"{files.title} is a pickle, as torch.save writes. Prunery never opens one, because it can run code."
        raise InputError("data_pickle", detail, "Save the arrays with numpy.savez('data.npz', x=x, y=y).")
    if "archive_format" in files.names:
        raise InputError("data_format", f"{files.title} is an exported model, not data.", _FORMATS)
    if "[Content_Types].xml" in files.names or "content.xml" in files.names or head.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            "data_format", f"{files.title} is an office file other than .xlsx.", "Save it as .xlsx or CSV."
        )
