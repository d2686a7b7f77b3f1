"""Streaming the multipart field `file` to disk, with a limit and a checksum, in one pass."""

import hashlib
import re
from pathlib import Path
from typing import BinaryIO

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from service.records import File
from service.refusals import Refusal
from service.state.store import store_errors

BATCH_BYTES = 2**20
FRAMING_BYTES = 2**16
MAX_NAME_BYTES = 200
HOW_TO_UPLOAD = "Send one file as the multipart field `file`, as `curl -F file=@PATH` does."


async def receive_file(request: Request, path: Path, max_bytes: int) -> File:
    """The result's name is the user's, cut down to a harmless file name."""
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes + FRAMING_BYTES:
        raise _too_large(max_bytes)
    boundary = parse_options_header(request.headers.get("content-type"))[1].get(b"boundary")
    if not boundary:
        raise _malformed("The request is not a multipart form.")
    with store_errors():
        file = path.open("wb")
    try:
        form = await run_in_threadpool(_Form, boundary, file, max_bytes)
        batch = bytearray()
        async for chunk in request.stream():
            batch += chunk
            if len(batch) >= BATCH_BYTES:
                await run_in_threadpool(form.feed, bytes(batch))
                batch.clear()
        await run_in_threadpool(form.feed, bytes(batch))
    except FormParserError as error:
        raise _malformed(f"The multipart form is broken: {error}.") from None
    finally:
        with store_errors():
            file.close()
    return form.result()


class _Form:
    def __init__(self, boundary: bytes, file: BinaryIO, max_bytes: int) -> None:
        self._file, self._max_bytes = file, max_bytes
        self._checksum = hashlib.sha256()
        self._received = self._size = 0
        self._header = self._value = self._disposition = b""
        self._name: str | None = None
        self._in_file = self._complete = False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_field,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_part_data,
                "on_end": self._on_end,
            },
        )

    def feed(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > self._max_bytes + FRAMING_BYTES:
            raise _too_large(self._max_bytes)
        self._parser.write(data)

    def result(self) -> File:
        if not self._complete:
            raise _malformed("The upload broke off before its end.")
        if self._name is None:
            raise _malformed("The form has no field `file`.")
        if not self._size:
            raise Refusal(422, "empty_file", f"{self._name} is empty.", "Check the file, and upload it again.", "file")
        return File(name=self._name, size=self._size, sha256=self._checksum.hexdigest())

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header = (self._header + data[start:end])[:FRAMING_BYTES]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value = (self._value + data[start:end])[:FRAMING_BYTES]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = self._value
        self._header = self._value = b""

    def _on_headers_finished(self) -> None:
        options = parse_options_header(self._disposition)[1]
        self._disposition, self._in_file = b"", options.get(b"name") == b"file"
        if self._in_file:
            if self._name is not None:
                raise _malformed("The form has more than one field `file`.")
            if b"filename" not in options:
                raise _malformed("The field `file` holds text, not a file.")
            self._name = file_name(options[b"filename"].decode(errors="replace"))

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._in_file:
            self._size += end - start
            if self._size > self._max_bytes:
                raise _too_large(self._max_bytes)
            self._checksum.update(data[start:end])
            with store_errors():
                self._file.write(data[start:end])

    def _on_end(self) -> None:
        self._complete = True


def file_name(given: str) -> str:
    """A safe file name. It keeps the end of `given`, because the data readers choose a format by the suffix."""
    last = re.split(r"[/\\]", re.sub(r"[\x00-\x1f\x7f]", "", given))[-1]
    short = last.encode()[-MAX_NAME_BYTES:].decode(errors="ignore")
    return short if short.strip(". ") else "upload"


def _malformed(detail: str) -> Refusal:
    return Refusal(422, "invalid_upload", detail, HOW_TO_UPLOAD, "file")


def _too_large(max_bytes: int) -> Refusal:
    remedy = "Upload a sample of the data, or raise PRUNERY_MAX_UPLOAD_BYTES on the server."
    return Refusal(413, "upload_too_large", f"An upload may be {max_bytes:,} bytes at most.", remedy, "file")
