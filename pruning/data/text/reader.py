"""Plain text: packed into rows of tokens for a language model, and one sample a line for any other."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.registry import reader
from pruning.data.sequences.texts import decode_texts
from pruning.data.shapes import describe_inputs
from pruning.data.source import DecodeContext, Decoded, Role, SourcesBySplit, role_of_file
from pruning.data.text.lines import encoding_of, lines_of
from pruning.data.text.tokens import TextEncoder, takes_text


@reader("text", rank=40)
def read_plain_text(files: Files, stack: ExitStack) -> SourcesBySplit:
    groups: dict[Role | None, dict[str, str]] = defaultdict(dict)
    names = files.with_suffix(".txt", ".text", ".md", ".raw", ".tokens")
    names = [name for name in names if PurePosixPath(name).stem.lower() not in ("readme", "license", "licence")]
    for name in files.names if files.single else names:
        if encoding := encoding_of(files, name):
            groups[None if files.single else role_of_file(name)][name] = encoding
    return {
        role: TextSource(files, f"{files.title} ({role})" if role else files.title, encodings)
        for role, encodings in groups.items()
    }


@dataclass
class TextSource:
    files: Files
    title: str
    encodings: dict[str, str]
    """By member."""

    def describe(self) -> dict[str, Any]:
        return {"rows": sum(bool(line.strip()) for line in self._lines(whole=False)), "fields": {"text": "text"}}

    def decode(self, context: DecodeContext) -> Decoded:
        if not takes_text(signature := context.network.signature):
            detail = f"{self.title} is plain text, but the model takes {describe_inputs(signature)}."
            raise InputError("data_format", detail, "Give an .npz, a table or a folder of images that suits the model.")
        if context.preprocessing.decoding:
            return decode_texts(self.title, lambda: filter(None, map(str.strip, self._lines(True))), None, context)
        encoder = TextEncoder(context, self.title)
        if encoder.predicts_tokens:
            feeds = encoder.packed(self._lines(whole=False))
        else:
            feeds = encoder.rows((line.strip(),) for line in self._lines(whole=True) if line.strip())
        if not feeds[0].column.rows:
            raise InputError("data_empty", f"{self.title} holds no text.", "Save or upload the file again.")
        return Decoded(title=self.title, feeds=feeds)

    def _lines(self, whole: bool) -> Iterator[str]:
        for place, (name, encoding) in enumerate(self.encodings.items()):
            if place:
                yield "\n"
            yield from lines_of(self.files, name, encoding, whole)
