"""A result's pretrained/ folder travels as one zip file."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

PRETRAINED, PRETRAINED_ZIP = "pretrained", "pretrained.zip"


def unpack_pretrained(arrived: Path, destination: Path) -> None:
    """Unpack it among the files that have arrived, and remove the one of the result that they replace."""
    if (archive := arrived / PRETRAINED_ZIP).exists():
        shutil.unpack_archive(archive, arrived / PRETRAINED)
        archive.unlink()
    if (arrived / PRETRAINED).exists() or _has_own_folder(destination):
        shutil.rmtree(destination / PRETRAINED, ignore_errors=True)


def _has_own_folder(result: Path) -> bool:
    """A folder of that name that no result brought is the user's."""
    with suppress(OSError, ValueError, AttributeError):
        return bool(json.loads((result / "report.json").read_bytes()).get("pretrained"))
    return False
