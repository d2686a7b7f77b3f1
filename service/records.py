"""The few types that both the tables and the HTTP schemas use, so that neither imports the other."""

from typing import Literal

from search.record import Record

UploadStatus = Literal["analysing", "ready", "failed"]
Stage = Literal["waiting", "preparing", "searching", "verifying", "done"]


class File(Record):
    name: str
    size: int
    sha256: str
