"""The copy of a model's folder that its library is shown."""

from base64 import b64encode
from dataclasses import dataclass
from pathlib import Path

VOCABULARY_SUFFIXES = (".model", ".spm")
"""SentencePiece vocabularies."""
_VOCABULARY_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Staged:
    """The files that a library may read."""

    folder: Path
    title: str
    texts: dict[str, str]
    """The settings among them, by path."""

    def vocabularies(self) -> dict[str, bytes]:
        """In base 64. Other files of such a name, as large as weights, are left behind."""
        paths = (path for path in sorted(self.folder.iterdir()) if path.suffix in VOCABULARY_SUFFIXES)
        return {path.name: b64encode(path.read_bytes()) for path in paths if path.stat().st_size < _VOCABULARY_BYTES}
