"""The server behind `prunery.prune`. It prints one line of JSON, its address or a failure, and ends with its caller.

Standard output is a pipe to that caller, so nobody else sees the token.
"""

import json
import os
import signal
import sys
from contextlib import suppress

from prunery.errors import PruneryError
from service.failures import failure_of
from service.launch import running_server
from service.settings import Settings


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit


def _reply(message: dict[str, str]) -> None:
    with suppress(BrokenPipeError):
        print(json.dumps(message), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _stop)
    try:
        # Info lines would only repeat the caller's progress display.
        settings = Settings.load(log_level=os.environ.get("PRUNERY_LOG_LEVEL") or "warning")
        with running_server(settings, workers=None) as server:
            _reply({"url": server.url, "token": server.secrets.token})
            # Standard input closes when the caller dies, however it dies.
            os.read(sys.stdin.fileno(), 1)
    except PruneryError as error:
        _reply(failure_of(error))
