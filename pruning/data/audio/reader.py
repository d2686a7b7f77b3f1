"""Folders of sound files: listed in a table, with transcripts in text files, in class folders, or unlabelled."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from prunery.errors import InputError
from pruning.data.audio.decoding import decode_sounds
from pruning.data.audio.sounds import SUFFIXES, Sound, read_sound
from pruning.data.files import Files
from pruning.data.images.folders import PathInfo, class_folders, parse_paths
from pruning.data.images.tables import listed_in_tables
from pruning.data.images.transforms import SUFFIXES as IMAGE_SUFFIXES
from pruning.data.registry import reader
from pruning.data.source import DecodeContext, Decoded, Role, SourcesBySplit, listed
from pruning.data.tables.cells import Row, Table
from pruning.data.text.lines import lines_of, read_text, text_encoding

_MAX_TRANSCRIPT_BYTES = 2**20
_LIST_OF_TRANSCRIPTS = re.compile(r"(.*[/._-])?(trans\.txt|transcripts?\.txt|text)", re.IGNORECASE)
"""Lines of a clip's name and its text, as in LibriSpeech and Kaldi."""
_MAY_HOLD_LABELS = (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet", ".srt", ".vtt", ".textgrid", ".lab")


@reader("audio", rank=5)
def read_audio(files: Files, stack: ExitStack) -> SourcesBySplit:
    names = files.with_suffix(*SUFFIXES)
    if len(names) <= len(files.with_suffix(*IMAGE_SUFFIXES, ".npy", ".npz", ".safetensors")):
        return {}
    clips = parse_paths(names)
    if sources := listed_in_tables(files, clips, SoundFiles):
        return sources
    transcripts, by_role = _transcripts(files, clips), defaultdict[Role | None, dict[str, PathInfo]](dict)
    for name, place in clips.items():
        by_role[place.role][name] = place
    for role, members in by_role.items():
        title = f"{files.title} ({role})" if role else files.title
        labels = transcripts or class_folders(members)
        rows = [(files.title_of(name), [name, labels.get(name)]) for name in members]
        table = Table(title, ["file", "transcript" if transcripts else "folder"], partial(iter, rows))
        unread = [] if transcripts else files.with_suffix(*_MAY_HOLD_LABELS)
        sources[role] = SoundFiles(files, table, 0, lambda name: [name], unread, by_folder=not transcripts)
    return sources


def _transcripts(files: Files, clips: dict[str, PathInfo]) -> dict[str, str]:
    """From a text file of the same name as the clip, or from a list."""
    beside = {place.key: name for name, place in parse_paths(files.with_suffix(".txt")).items()}
    lists = filter(_LIST_OF_TRANSCRIPTS.fullmatch, files.names)
    lines = (line.split(maxsplit=1) for name in lists for line in lines_of(files, name, text_encoding(files, name)))
    by_stem = {PurePosixPath(parts[0]).stem.lower(): parts[1] for parts in lines if len(parts) == 2}
    found = {name: by_stem[place.stem] for name, place in clips.items() if place.stem in by_stem}
    for name, place in clips.items():
        if place.key in beside:
            found[name] = read_text(files, beside[place.key], _MAX_TRANSCRIPT_BYTES)
    return {name: " ".join(text.split()) for name, text in found.items()}


@dataclass
class SoundFiles:
    files: Files
    table: Table
    column: int
    """Names each row's file."""
    find: Callable[[Any], list[str]]
    unread: list[str] | None = None
    """Files that may hold labels."""
    by_folder: bool = False
    """Whether the table's other column is only each clip's folder."""

    @property
    def title(self) -> str:
        return self.table.title

    def describe(self) -> dict[str, Any]:
        fields = {name[:200]: "label" for name in self.table.columns[:100]}
        return {
            "rows": sum(1 for _ in self.table.rows()),
            "fields": fields | {self.table.columns[self.column]: "audio"},
        }

    def decode(self, context: DecodeContext) -> Decoded:
        rows, missing = list[Row](), []
        for where, cells in self.table.rows():
            if len(found := self.find(cells[self.column])) > 1:
                detail = f"The clip on {where} could be any of {listed(found)}."
                raise InputError("label_form", detail, "Give each clip's folder and suffix in the table.")
            rows += [(where, cells)] * len(found)
            missing += [] if found else [cells[self.column]]
        if missing:
            context.warn(f"{len(missing):,} clips that {self.title} lists are missing: {listed(missing, 3)}.")
        # Folders are speakers or sessions to a model that writes text, and a lone one is no class.
        if self.by_folder and (context.preprocessing.decoding or len({cells[1] for _, cells in rows}) < 2):
            rows = [(where, [cells[0], None]) for where, cells in rows]
            if self.unread:
                detail = f"{listed(self.unread, 3)} in {self.files.title} may hold labels, in a form that is not read."
                context.unread(detail, "Give a table with each clip's file name and its label or transcript.")
        table = Table(self.title, self.table.columns, partial(iter, rows), self.table.semicolons)
        return decode_sounds(table, self.column, self._load, context)

    def _load(self, cell: Any, where: str, seconds: float) -> Sound:
        with self.files.open(name := self.find(cell)[0]) as stream:
            return read_sound(stream, self.files.title_of(name), seconds)
