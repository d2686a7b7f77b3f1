"""Structured logs on standard error: a message and its fields, as text or as one JSON object a line."""

import json
import logging
from datetime import UTC, datetime

from service.settings import Settings

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD and value is not None}
        traceback = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            head = {"time": time, "level": level, "logger": record.name, "message": message}
            return json.dumps(head | fields | ({"traceback": traceback} if traceback else {}), default=str)
        line = " ".join([time, level, message, *(f"{name}={value!r}" for name, value in fields.items())])
        return f"{line}\n{traceback}" if traceback else line


def configure_logs(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(as_json=settings.log_format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("service").setLevel(settings.log_level.upper())
    quieten_dbos()


def quieten_dbos() -> None:
    """DBOS prints its progress in its own format unless its logger already has a handler."""
    logger = logging.getLogger("dbos")
    logger.handlers, logger.propagate = [logging.NullHandler()], True
    logger.setLevel(logging.WARNING)
